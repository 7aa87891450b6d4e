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


def _optional(field: dataclasses.Field[Any]) -> tuple[str, Any, Any]:
    """A setting's field, with None as its default to stand for "not given"."""
    kind: Any = field.type
    kind = kind | None
    if isinstance(field.default, bool | tuple):
        kind = DisallowNone[kind]  # type: ignore[misc]
    options: dict[str, Any] = {"metadata": field.metadata, "kw_only": field.name != "attention"}
    return field.name, kind, dataclasses.field(default=None, **options)


_Optional: Any = dataclasses.make_dataclass(
    "_Optional", map(_optional, TABLE.values()), frozen=True
)


@dataclass(frozen=True, kw_only=True)
class Config(_Optional):
    """One training run: `Config("hard", data="coco-5k")`, with any of the table's settings.

    A setting that is left at None is chosen when the run starts.
    """

    if typing.TYPE_CHECKING:

        def __init__(self, attention: str | None = None, **settings: Any) -> None: ...

    preset: PresetName = setting(
        "default",
        "A named group of settings; your flags go on top. paper is the set-up of Xu et al., and "
        "best the strongest known. faithful is hard attention in which a word sees only its "
        "cell's box.",
    )
    config: str | None = setting(
        None,
        "Repeat a run: take all settings but --out from its config.json. Your flags go on top.",
    )
    arm: str | None = setting(
        None, "A name for the run and its other seeds, in W&B and reports. By default, your flags."
    )
    recipe_images: int | None = setting(
        None, "Choose the default hyperparameters as if there were this many training images.", 1
    )
    trust: bool = setting(
        False, "Import the plug-ins that --init or --config names, which runs their code."
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None:
                object.__setattr__(self, field.name, checked(TABLE.get(field.name, field), value))
        if self.attention is None:
            default = None if self.config else TABLE["attention"].default  # the file has its own
            object.__setattr__(self, "attention", PRESETS[self.preset].get("attention", default))

    @classmethod
    def from_preset(
        cls, name: PresetName, attention: Attention | None = None, **settings: Any
    ) -> "Config":
        """A named set-up, with any `settings` on top. All but faithful are soft by default."""
        return cls(attention, preset=name, **settings)

    @property
    def typed(self) -> dict[str, Any]:
        """The settings that the user gave."""
        return {name: getattr(self, name) for name in TABLE if getattr(self, name) is not None}

    @property
    def preset_settings(self) -> dict[str, Any]:
        """The preset's settings, with those that it lists for this kind of attention alone."""
        preset = PRESETS[self.preset]
        return {k: x for k, x in preset.items() if k in TABLE} | preset.get(self.attention, {})

    def replace(self, **settings: Any) -> "Config":
        return dataclasses.replace(self, **settings)

    def without(self, *names: str) -> "Config":
        """A copy in which the named settings are not given, and so take their defaults."""
        return self.replace(**dict.fromkeys(names))
