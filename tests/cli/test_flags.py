"""Words such as "false" are switch values only after a switch."""

import pytest

from captioning.cli.caption import CaptionFlags
from captioning.cli.figure import FigureFlags
from captioning.cli.flags import parse
from captioning.cli.train import config_from


@pytest.mark.parametrize("word", ["false", "True", "None"])
def test_text_stays_text(word):
    assert parse(CaptionFlags, "caption", ["m", "p", f"--prefix={word}"]).prefix == word
    line = ["m", "--photo=p", "--out=o", f"--text={word}", f"--words={word}"]
    figure = parse(FigureFlags, "figure", line)
    assert (figure.text, figure.words) == (word, [word])


def test_a_setting_may_be_called_true_or_false():
    config = config_from(["--caption_column=true", "--out=false", "--keep_copies=False"])
    assert (config.caption_column, config.out, config.keep_copies) == ("true", "false", False)


@pytest.mark.parametrize(
    ("flag", "value"), [("--gif=false", False), ("--no-gif=true", False), ("--no_gif=False", True)]
)
def test_a_switch_takes_true_or_false(flag, value):
    assert parse(CaptionFlags, "caption", ["m", "p", flag]).gif is value


def test_what_follows_two_dashes_is_left_alone():
    assert parse(CaptionFlags, "caption", ["--", "--gif=false", "p"]).model == "--gif=false"
