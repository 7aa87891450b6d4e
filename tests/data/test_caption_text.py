"""Formatting, line breaks and word numbers inside a caption's field."""

import json

import pytest

from captioning import CaptioningError
from tests.data.test_readers import load, table

TRUTH = {
    "a.jpg": ["A brown dog runs on the sand.", "The dog is chasing a ball"],
    "b.jpg": ["Two boats lie in a harbour.", "Small boats at low tide"],
    "c.jpg": ["A child flies a kite."],
}


def captions(tmp_path, fields, **settings):
    """Reads a table with one row for each of the `fields`, which maps names to their text."""
    (tmp_path / "data.csv").write_text(table(fields.items()), "utf-8")
    return {e.name: e.captions for e in load(tmp_path / "data.csv", **settings).examples}


@pytest.mark.parametrize(
    "text",
    [
        "<p>Tom &amp; Ann's <b>red</b> car</p>",
        '<DIV class="x">Tom&nbsp;&amp; Ann&#39;s <a href="/a?b=1">r</a>ed car</DIV>',
        "<p>Tom & Ann's<br/>red car<img src=a.png>",
        "&lt;p&gt;Tom &#x26; Ann's red car&lt;/p&gt;",
        "Tom & Ann's **red** [i]car[/i]",
        "\x1b[32mTom & Ann's red car\x1b[0m",
    ],
)
def test_formatting_is_removed(tmp_path, text):
    assert captions(tmp_path, {"a.jpg": text}) == {"a.jpg": ["Tom & Ann's red car"]}


@pytest.mark.parametrize(
    "text", ["a sign says a<b and c>d", "an <unk> by R&D to cut&copy", "the <b> key", "2**3 I <3"]
)
def test_what_only_looks_like_formatting_stays(tmp_path, text):
    assert captions(tmp_path, {"a.jpg": text}) == {"a.jpg": [text]}


@pytest.mark.parametrize("joint", ["\n", "\r\n", "\n\n", "<br>", "</p><p>"])
def test_captions_joined_by_line_breaks_are_split(tmp_path, joint):
    assert captions(tmp_path, {name: joint.join(x) for name, x in TRUTH.items()}) == TRUTH


def test_they_are_split_where_most_images_have_only_one(tmp_path):
    truth = TRUTH | {f"{n}.jpg": ["A cat on a mat."] for n in range(10)}
    assert captions(tmp_path, {name: "\n".join(x) for name, x in truth.items()}) == truth


@pytest.mark.parametrize(
    "text", ["A brown dog runs\nalong the wet sand", "a dog runs on\nthe wet sand", "A dog ran\n."]
)
def test_a_caption_that_is_wrapped_stays_whole(tmp_path, text):
    assert captions(tmp_path, {"a.jpg": text}) == {"a.jpg": [" ".join(text.split())]}


def test_a_stray_line_break_does_not_make_two_captions(tmp_path):
    fields = {f"{n}.jpg": "A cat on a mat.\n" for n in range(30)}
    found = captions(tmp_path, fields | {"a.jpg": "\n".join(TRUTH["a.jpg"])})
    assert found["a.jpg"] == [" ".join(TRUTH["a.jpg"])]


def test_lines_that_may_be_one_report_are_asked_about(tmp_path):
    lines = ["The heart is normal.", "Both lungs are clear."]
    fields = {"a.jpg": "\n".join(lines)}
    with pytest.raises(CaptioningError, match=r"separator newline.*separator none"):
        captions(tmp_path, fields)
    assert captions(tmp_path, fields, caption_separator="newline") == {"a.jpg": lines}
    assert captions(tmp_path, fields, caption_separator="none") == {"a.jpg": [" ".join(lines)]}


@pytest.mark.parametrize("numbers", [[9, 4, 17, 0], [[9, 4, 17], [9, 5]], "9 4 17", "[9, 4, 17]"])
def test_word_numbers_are_refused(write_json, numbers):
    with pytest.raises(CaptioningError, match=r"a\.json: the captions are word numbers"):
        load(write_json("a.json", [{"image": "a.jpg", "captions": numbers}]))


def test_numbers_that_are_the_captions_are_read(tmp_path):
    assert captions(tmp_path, {"a.jpg": "48213"}) == {"a.jpg": ["48213"]}
    assert captions(tmp_path, {"a.jpg": "4 8 2"}, caption_column="caption") == {"a.jpg": ["4 8 2"]}


def test_padding_with_nul_is_removed(write_json):
    assert list(load(write_json("a.json", {"a.jpg": "a dog\0\0"})).captions()) == ["a dog"]


def test_a_list_of_words_is_one_caption(tmp_path):
    rows = [{"image": name, "captions": [x.split() for x in own]} for name, own in TRUTH.items()]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert {e.name: e.captions for e in load(tmp_path / "a.json").examples} == TRUTH
