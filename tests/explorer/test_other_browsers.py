"""The explorer's main job, in Firefox and in WebKit."""

from captioning.explorer import server
from captioning.explorer.session import Session
from tests.browser import LIT
from tests.explorer.serving import serving
from tests.other_browsers import browser_tab, each_browser, until

DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "mine.png"));
    const input = document.querySelector("#file");
    input.files = dataTransfer.files;
    input.dispatchEvent(new Event("change"));
}"""


@each_browser
def test_a_photograph_is_captioned_mapped_steered_and_kept(name, models, photo, tmp_path):
    def captions():
        tab.wait_for("#models[aria-busy=false]")
        return tab.on(".words", "x => x.textContent.trim()")

    def expected(photo, **steering):
        return [model.caption(photo, **steering) for model in models.values()]

    session = Session(models)
    with serving(session) as address, browser_tab(name, tmp_path / "browser") as tab:
        tab.open(address)
        first = next(path for path in server.PHOTOS if path.stem == "photographer")
        assert captions() == [caption.text for caption in expected(first)]
        tab.run(DROP, list(photo.read_bytes()))
        soft, hard = expected(photo)
        assert captions() == [soft.text, hard.text]

        tab.click("article:last-child .words button:nth-child(2)")
        tab.wait_for(".words .chosen")
        soft_lit, hard_lit = tab.on(".attention canvas", LIT)
        assert hard_lit == (hard.attention[1] > 0).tolist() and not any(map(any, soft_lit))

        tab.point(".attention .photo", at=(0.05, 0.05), to=(0.3, 0.95))
        until(lambda: "Steered to 3 of 9" in tab.on(".doubts", "x => x.textContent")[0])
        session.__init__(models)  # all that a restart loses
        tab.reload()
        steered = expected(photo, region=(0, 0, 0.3, 1))
        assert captions() == [caption.text for caption in steered]
        assert tab.on("#photos .error", "x => x.textContent") == [""]
