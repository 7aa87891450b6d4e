"""The manual names only pages, files and flags that exist."""

import re
from contextlib import suppress
from pathlib import Path

import pytest

from captioning.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, *sorted((ROOT / "notebooks").glob("*.md")), ROOT / "captioning/demo/README.md"]
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
COMMAND = re.compile(rf"(?:(?<!import )\bcaptioning ({'|'.join(COMMANDS)})|make (train)-)([^`\n]*)")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read(page):
    return page.read_text("utf-8").replace("\\\n", "")


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page, text):
    broken = []
    for label, link in re.findall(r"\[([^]]*)\]\((?!https://)([^)\s]+)\)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
        elif target.suffix == ".py" and re.fullmatch(r"`[A-Z][\w.]*`", label):  # a class or method
            defined = re.findall(r"(?:class|def) (\w+)", read(target))
            broken += [name for name in label.strip("`").split(".") if name not in defined]
    return broken


@pytest.fixture
def flags(capsys):
    """Each command's flags, from its help."""
    found = {}
    for command in COMMANDS:
        with suppress(SystemExit):
            main([command, "--help-all" if command == "train" else "--help"])
        found[command] = set(FLAG.findall(capsys.readouterr().out))
    found["train"] |= {"--help", "--help-all"}
    found["compare"] |= found["train"]
    return found


def test_the_readme_links_to_every_page():
    assert all(f"(docs/{page.name})" in read(MANUAL[0]) for page in MANUAL[1:])


@each_page
def test_links_lead_somewhere(page):
    assert not broken_links(page, read(page))


def test_a_broken_link_is_noticed():
    text = (
        "[a](gone.md) [b](data.md#gone) [c](data.md#splits) [`Xu.gone`](../captioning/model/xu.py)"
    )
    assert broken_links(ROOT / "docs/paper.md", text) == ["gone.md", "data.md#gone", "gone"]


def test_flags_exist(flags):
    scripts = [
        path
        for folder in ("benchmarks", "experiments", "tools")
        for path in ROOT.glob(f"{folder}/*.py")
    ]
    fields = {name for path in scripts for name in re.findall(r"(\w+): \w", read(path))}
    known = {"--" + name.replace("_", "-") for name in fields}.union(*flags.values())
    known |= {"--sentence", "--nproc-per-node", "--no-deps"}  # of an export's script, torchrun, pip
    for page in PAGES:
        text = read(page)
        assert not set(FLAG.findall(text)) - known, page.name
        for command, target, arguments in COMMAND.findall(text):
            given = set(FLAG.findall(arguments.partition(" # ")[0]))
            assert not given - flags[command or target], (page.name, command or target)


@each_page
def test_scripts_exist(page):
    for module in re.findall(
        r"python -m ((?:benchmarks|experiments|tests|tools)[.\w]+)", read(page)
    ):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), module
