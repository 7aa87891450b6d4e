"""The help of `captioning train`, generated from the definitions of the settings."""

import argparse
import dataclasses
import typing
from typing import Any

from captioning.config.options import Config
from captioning.config.settings import TABLE, Settings, flag

FIELDS = {field.name: field for field in dataclasses.fields(Config)} | TABLE
ESSENTIAL = ["data", "images", "preset", "encoder", "decoder", "estimator"]
ESSENTIAL += ["epochs", "train_images", "seed", "init", "out", "wandb"]
DESCRIPTION = (
    "Train a captioner, score it on the test split, and draw its attention. If the run is "
    "stopped, give the same command again to continue it."
)
MORE = "`captioning train --help-all` lists every flag, in groups."
DEFAULTS = (
    "Defaults are in [brackets]. Some of them change with the size of your data, the preset, or "
    "the decoder and estimator that you choose. A run prints the values that it chose from the "
    "data, and saves all of its settings in config.json."
)


def train_help(everything: bool) -> str:
    """Returns the help text for the common flags, or with `everything` for all of them."""
    parser = argparse.ArgumentParser(
        "captioning train",
        "%(prog)s [soft|hard|none|random] [FLAG ...]",
        DESCRIPTION,
        DEFAULTS if everything else f"{DEFAULTS} {MORE}",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, 2, 26, 100),
        add_help=False,
    )
    parser.add_argument("soft|hard|none|random", help=TABLE["attention"].metadata["help"])
    groups = _groups() if everything else {"Common flags": ESSENTIAL}
    for title, names in groups.items():
        group = parser.add_argument_group(title)
        for name in names:
            group.add_argument(flag(name), **_described(FIELDS[name]))
    return parser.format_help()


def _groups() -> dict[str, list[str]]:
    """Returns the names of the settings under each heading of the full help."""
    groups = {"Where the settings come from": [name for name in FIELDS if name not in TABLE]}
    for group in reversed(Settings.__bases__):
        names = [field.name for field in dataclasses.fields(group) if field.name != "attention"]
        groups[str(group.__doc__)] = names
    return groups


def _described(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Returns the arguments with which argparse shows this setting's flag."""
    text = field.metadata["help"].replace("%", "%%")
    if field.type is bool:
        switch = argparse.BooleanOptionalAction if field.default else "store_true"
        return {"help": text, "action": switch}
    if field.default not in (None, ()):
        text += f" [{field.default}]"
    if typing.get_origin(field.type) is typing.Literal:
        return {"help": text, "choices": typing.get_args(field.type)}
    numeric = {int, float} & {field.type, *typing.get_args(field.type)}
    return {
        "help": text,
        "metavar": "N" if numeric else "TEXT",
        "nargs": "*" if field.default == () else None,
    }
