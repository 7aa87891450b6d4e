"""`Config`, which holds what the user typed and nothing else, and the presets."""

import dataclasses
import typing
from dataclasses import dataclass
from typing import Any, Literal

from tyro.conf import DisallowNone

from captioning.config.settings import TABLE, Attention, checked, setting

PresetName = Literal["default", "paper", "best", "faithful"]

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "best": {"encoder": "siglip-base"},
    "faithful": {
        "attention": "hard",
        "encoder": "convnext-tiny",
        "image_size": 128,
        "tiles": (0.6, 0.35),
        "blind_start": True,
        "embedding_size": 256,
        "epochs": 8,
        "cell_dropout": 0.3,
    },
    "paper": {
        "encoder": "vgg19",
        "decoder": "xu",
        "hidden_size": 1800,
        "embedding_size": 512,
        "attention_size": 512,
        "project_cells": False,
        "project_word": False,
        "min_count": 1,
        "max_words": 100,
        "epochs": 100,
        "patience": 10,
        "batch_size": 64,
        "captions_per_image": 1,
        "optimizer": "adamw",
        "lr": 2e-4,
        "schedule": "constant",
        "weight_decay": 0.0,
        "dropout": 0.5,
        "cell_dropout": 0.0,
        "label_smoothing": 0.0,
        "no_repeat": 0,
        # The authors average the likelihood over a batch of 64, and sum these three terms over it.
        "soft": {"doubly_stochastic": 0.33},  # 1, as a mean over 196 cells
        "hard": {
            "estimator": "paper",
            "reinforce_weight": 0.56,  # a tenth, of the reward's mean over 11.4 tokens
            "entropy_weight": 0.128,  # 0.002
            "entropy_decay": False,
            "expected_share": 0.5,
            "anneal": 0.0,
        },
    },
}


def _left_open(field: dataclasses.Field[Any]) -> tuple[str, Any, Any]:
    kind: Any = field.type
    kind = kind | None
    if isinstance(field.default, bool | tuple):
        kind = DisallowNone[kind]  # type: ignore[misc]
    options: dict[str, Any] = {"metadata": field.metadata, "kw_only": field.name != "attention"}
    return field.name, kind, dataclasses.field(default=None, **options)


_Open: Any = dataclasses.make_dataclass("_Open", map(_left_open, TABLE.values()), frozen=True)


@dataclass(frozen=True, kw_only=True)
class Config(_Open):
    """One training run: `Config("hard", data="coco-5k")`, with any of the table's settings.

    A setting that is left at None is chosen when the run starts.
    """

    if typing.TYPE_CHECKING:

        def __init__(self, attention: str | None = None, **settings: Any) -> None: ...

    preset: PresetName = setting(
        "default",
        "paper: the set-up of Xu et al. best: the strongest known. faithful: hard attention on "
        "tiles, where a word depends on its cell's box alone. Other flags go on top.",
    )
    recipe_images: int | None = setting(
        None, "Choose the recipe as for this many training images.", 1
    )
    trust: bool = setting(False, "Let the model of --init import the plug-ins that it names.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None:
                object.__setattr__(self, field.name, checked(TABLE.get(field.name, field), value))
        if self.attention is None:
            attention = PRESETS[self.preset].get("attention", TABLE["attention"].default)
            object.__setattr__(self, "attention", attention)

    @classmethod
    def from_preset(
        cls, name: PresetName, attention: Attention | None = None, **settings: Any
    ) -> "Config":
        """A named set-up, with any `settings` on top. All but faithful are soft by default."""
        return cls(attention, preset=name, **settings)

    @property
    def typed(self) -> dict[str, Any]:
        """The table's settings that were given."""
        return {name: value for name in TABLE if (value := getattr(self, name)) is not None}

    @property
    def preset_settings(self) -> dict[str, Any]:
        """A preset may have more settings for one kind of attention, under its name."""
        preset = PRESETS[self.preset]
        return {k: x for k, x in preset.items() if k in TABLE} | preset.get(self.attention, {})

    def replace(self, **settings: Any) -> "Config":
        return dataclasses.replace(self, **settings)

    def without(self, *names: str) -> "Config":
        """With those settings left open."""
        return self.replace(**dict.fromkeys(names))
