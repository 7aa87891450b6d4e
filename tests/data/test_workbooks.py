"""Every sheet that holds captions is read, and no other."""

import openpyxl
import pytest

from captioning import CaptioningError
from tests.data.test_readers import PAIRS, TRUTH, load, read

HEADER = ("image", "caption")


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "data.xlsx")
    return folder / "data.xlsx"


@pytest.mark.parametrize(
    "rest",
    [
        [HEADER, *PAIRS[1:]],
        PAIRS[1:],
        [("Part two",), ("Caption", "Image"), *(pair[::-1] for pair in PAIRS[1:])],
    ],
    ids=["same header", "no header", "other order"],
)
def test_one_table_over_several_sheets(folder, rest):
    notes = [("Made by", "the archive in May"), ("Version", 2)]
    index = [("image", "photographer"), *((name, "the night shift") for name in TRUTH)]
    path = workbook(folder, notes=notes, May=[HEADER, PAIRS[0]], index=index, June=rest)
    assert read(path) == TRUTH


def test_a_split_may_take_several_sheets(folder):
    rows = {"train_1": PAIRS[:2], "train_2": PAIRS[2:3], "test": PAIRS[3:]}
    path = workbook(folder, **{title: [HEADER, *own] for title, own in rows.items()})
    assert read(path) == TRUTH and [e.name for e in load(path).split("test")] == ["c.jpg"]


def test_two_versions_of_a_table_are_refused(folder):
    with pytest.raises(CaptioningError, match="'final' and 'draft' describe the same images"):
        load(workbook(folder, final=[HEADER, *PAIRS], draft=[HEADER, *PAIRS]))


def test_sheets_with_other_columns_are_refused_until_one_is_chosen(folder):
    other = [("file", "text"), ("z.jpg", "a red bus")]
    path = workbook(folder, first=[HEADER, *PAIRS], second=other)
    with pytest.raises(CaptioningError, match=r"columns differ.*--caption-column"):
        load(path)
    assert read(path, caption_column="caption") == TRUTH
