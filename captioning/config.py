"""Every setting of a run. The docstrings here are the command's help."""

import dataclasses
import math
import typing
from dataclasses import dataclass, replace
from typing import Any, Literal

from captioning.errors import CaptioningError

Attention = Literal["soft", "hard", "none", "random"]
ScoreName = Literal["additive", "dot", "scaled-dot", "general", "cosine", "location"]
WindowName = Literal["global", "local-m", "local-p"]
ReadoutName = Literal["expected", "argmax", "sample"]
EstimatorName = Literal["leave-one-out", "soft-baseline", "paper", "reinforce", "gumbel"]
EncoderName = Literal["resnet18", "resnet50", "vgg19"]
PresetName = Literal["default", "paper"]
WandbMode = Literal["auto", "online", "offline", "off"]
Split = Literal["train", "val", "test"]

MAX_WORDS = 200


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where the photographs and captions are, and how to read them."""

    data: str = "scenes"
    """scenes, coco-<n> (such as coco-5k), coco, a folder, or an annotation file."""
    images: str | None = None
    """The folder of photographs, when they are not near the annotation file."""
    image_column: str | None = None
    """In a table, the column of file names: its name, or its number from 1."""
    caption_column: str | None = None
    """In a table, the column of captions: its name, or its number from 1."""
    delimiter: str | None = None
    """In a table, the character between cells, or the word tab."""
    encoding: str | None = None
    """The encoding of a text file that is neither Unicode nor Windows-1252, such as gbk."""
    cache: str | None = None
    """The folder for features and downloads; else $CAPTIONING_CACHE, else the user's cache."""


@dataclass(frozen=True)
class Config(Source):
    """One training run. A setting left at None is chosen to suit the data."""

    attention: Attention = "soft"
    """soft: a weighted mean. hard: one cell. none and random: the two controls."""
    _: dataclasses.KW_ONLY
    out: str | None = None
    """The run folder; else runs/<data>-<attention>-<settings that are not defaults>."""
    seed: int = 0
    """Seeds the weights, batches and sampled cells. Splits and subsets stay the same."""
    train_images: int | None = None
    """Train on this many images. A smaller subset lies inside every larger one."""
    init: str | None = None
    """Fine-tune this model (a run folder or model file), whose architecture is kept."""

    encoder: EncoderName | None = None
    """The frozen CNN: resnet18 on scenes, resnet50 on photographs."""
    encoder_weights: str | None = None
    """A local .safetensors or .pth file, in place of the published weights."""
    image_size: int = 224
    """Pixels a side. A ResNet has a cell for every 32, and VGG for every 16."""

    score: ScoreName = "additive"
    """How the decoder's state is compared with each cell."""
    window: WindowName = "global"
    """Which cells may be looked at."""
    window_radius: float = 0.4
    """A local window's reach, as a share of the grid's side."""
    intra: bool = False
    """Let the cells attend to each other first."""
    intra_score: ScoreName = "scaled-dot"
    """The score between cells."""
    intra_heads: int = 4
    """Heads of the attention between cells."""
    hidden_size: int | None = None
    """Width of the LSTM: 128 on scenes, 256, or 512 from 20,000 training images."""
    embedding_size: int | None = None
    """Width of the word vectors; else the hidden size."""
    attention_size: int | None = None
    """Inner width of the additive score; else half the hidden size."""
    project_cells: bool = True
    """Normalise the CNN's cells and project them to the hidden size. The paper does not."""
    project_word: bool = True
    """Project the previous word into the query and the output layer. The paper does not."""

    min_count: int | None = None
    """Words seen less often in training are unknown: 4, or 1 below 1,000 captions."""
    max_vocabulary: int = 10_000
    """Keep at most this many of the commonest words."""
    max_words: int = 20
    """Cut training captions here, and stop decoding here. References stay whole."""

    epochs: int | None = None
    """Passes over the training images: 8, or more when they are few."""
    patience: int = 5
    """Stop after this many epochs without a better validation CIDEr."""
    batch_size: int = 16
    """Images in a step, over all processes together."""
    captions_per_image: int | None = None
    """At most this many of an image's captions are drawn for a step: 5, or 2 on scenes."""
    optimizer: Literal["adamw", "rmsprop"] = "adamw"
    """The paper has RMSProp for Flickr8k and Adam for the larger data."""
    lr: float = 3e-3
    """The highest learning rate."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """cosine warms up for a tenth of the steps, then falls to zero."""
    weight_decay: float | None = None
    """Decoupled: 80 / an epoch's steps, kept from 0.05 to 1. 0.05 on scenes, or with --init."""
    clip: float = 2.0
    """The gradient's greatest norm."""
    dropout: float | None = None
    """On the word vectors and in the output layer: 0.3, or 0.1 on scenes."""
    cell_dropout: float | None = None
    """On the CNN's features: 0.4, or 0.1 on scenes."""
    label_smoothing: float = 0.1
    """The share of each target that is spread over the vocabulary."""
    doubly_stochastic: float = 0.0
    """Weight of the paper's penalty on cells that are read too much or too little."""
    focus: float = 0.0
    """Soft: weight of a penalty on the attention's entropy, which sharpens the maps."""

    estimator: EstimatorName = "leave-one-out"
    """Hard: how the gradient reaches the choice of cell."""
    samples: int | None = None
    """Hard: sampled passes per caption: 2 for leave-one-out, else 1."""
    reinforce_weight: float | None = None
    """Hard: weight of the REINFORCE term: 0.1 for the paper's estimator, else 1."""
    entropy_weight: float | None = None
    """Hard: reward for the attention's entropy: 0.002 for the paper's estimator, else 0.02."""
    entropy_decay: bool = True
    """Hard: let the entropy's weight fall to zero over the run."""
    discount: float = 0.5
    """Hard: how much each later word counts in a cell's reward. Only 1 is unbiased."""
    expected_share: float | None = None
    """Hard: share of the steps that read the expected context: 0.5 for the paper's, else 0."""
    anneal: float | None = None
    """Hard: share of the run spent turning from soft to hard: 0.5 for leave-one-out, else 0."""
    temperature: float = 1.0
    """Hard: temperature of the gumbel estimator's relaxed sample."""

    beam: int = 3
    """Beam width for validation and test, and the model's default afterwards."""
    length_penalty: float = 0.5
    """Captions are ranked by log-probability / length ** this."""

    device: str = "auto"
    """auto, cpu, cuda, cuda:<n> or mps."""
    wandb: WandbMode = "auto"
    """auto is online with a key, and offline without one."""
    checkpoint_seconds: float = 120
    """Save this often inside a long epoch."""

    def __post_init__(self) -> None:
        for name, hint in _HINTS.items():
            if (value := getattr(self, name)) is not None:
                _check_choice(name, value, hint)
                check_range(name, value)
        if self.estimator == "leave-one-out" and self.samples == 1:
            raise CaptioningError(
                "leave-one-out compares a caption's samples with each other, so --samples 1 is "
                "too few. Give 2 or more, or choose another --estimator."
            )
        if self.intra and not self.project_cells:
            raise CaptioningError("--intra works on projected cells. Add --project-cells.")
        if self.score in ("dot", "scaled-dot", "cosine") and not self.project_cells:
            raise CaptioningError(
                f"--score {self.score} needs cells as wide as the state. Add --project-cells."
            )
        if self.intra and self.hidden_size and self.hidden_size % self.intra_heads:
            raise CaptioningError(
                f"--intra-heads {self.intra_heads} does not divide the hidden size, "
                f"{self.hidden_size}. Change one of them."
            )

    @classmethod
    def from_preset(
        cls, name: PresetName, attention: Attention = "soft", **settings: Any
    ) -> "Config":
        """A named set-up, with any `settings` on top."""
        _check_choice("preset", name, PresetName)
        chosen = dict(PRESETS[name])
        if attention != "soft":
            chosen.pop("doubly_stochastic", None)
        return cls(attention, **(chosen | settings))

    @property
    def readout(self) -> ReadoutName:
        """How a model trained this way is decoded, unless the caller says otherwise."""
        readouts: dict[Attention, ReadoutName] = {"hard": "argmax", "random": "sample"}
        return readouts.get(self.attention, "expected")

    def resolved(self, images: int, captions: int) -> "Config":
        """This config with the open choices made, for a training split of the given size."""
        toy, paper = self.data == "scenes", self.estimator == "paper"
        hidden = self.hidden_size or (128 if toy else 256 if images < 20_000 else 512)
        steps = math.ceil(images / self.batch_size)
        chosen: dict[str, Any] = {
            "encoder": "resnet18" if toy else "resnet50",
            "hidden_size": hidden,
            "embedding_size": hidden,
            "attention_size": max(hidden // 2, 1),
            "min_count": 4 if captions >= 1000 else 1,
            "epochs": 8 if toy else min(max(8, math.ceil(200 / steps)), 50),
            # At the default rate, the weights then forget in about four epochs at any size.
            "weight_decay": 0.05 if toy or self.init else round(min(max(80 / steps, 0.05), 1), 2),
            "captions_per_image": 2 if toy else 5,
            "dropout": 0.1 if toy else 0.3,
            "cell_dropout": 0.1 if toy else 0.4,
            "samples": 2 if self.estimator == "leave-one-out" else 1,
            "reinforce_weight": 0.1 if paper else 1.0,
            "entropy_weight": 0.002 if paper else 0.02,
            "expected_share": 0.5 if paper else 0.0,
            "anneal": 0.5 if self.estimator == "leave-one-out" else 0.0,
        }
        return replace(self, **{k: v for k, v in chosen.items() if getattr(self, k) is None})

    def differences(self, other: "Config") -> dict[str, tuple[Any, Any]]:
        """The settings that would make two runs learn differently: name -> (ours, theirs)."""
        ignored = OPERATIONAL | (set() if self.attention == "hard" else HARD_ONLY)
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _HINTS}
        return {k: pair for k, pair in pairs.items() if k not in ignored and pair[0] != pair[1]}


_HINTS = {field.name: field.type for field in dataclasses.fields(Config)}

OPERATIONAL = {"out", "cache", "device", "wandb", "checkpoint_seconds"}
HARD_ONLY = {
    *("estimator", "samples", "reinforce_weight", "entropy_weight", "entropy_decay"),
    *("discount", "expected_share", "anneal", "temperature"),
}
ARCHITECTURE = (
    *("encoder", "image_size", "score", "window", "window_radius", "intra", "intra_score"),
    *("intra_heads", "hidden_size", "embedding_size", "attention_size"),
    *("project_cells", "project_word"),
)

PRESETS: dict[PresetName, dict[str, Any]] = {
    "default": {},
    "paper": {
        "encoder": "vgg19",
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
        "lr": 2e-4,
        "schedule": "constant",
        "weight_decay": 0.0,
        "dropout": 0.5,
        "cell_dropout": 0.0,
        "label_smoothing": 0.0,
        "doubly_stochastic": 1.0,
        "focus": 0.0,
        "estimator": "paper",
        "entropy_decay": False,
    },
}

_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("train_images", "min_count", "max_vocabulary", "epochs"), (1, math.inf)),
    **dict.fromkeys(("patience", "batch_size", "captions_per_image"), (1, math.inf)),
    **dict.fromkeys(("hidden_size", "embedding_size", "attention_size"), (1, 8192)),
    **dict.fromkeys(("beam", "top", "samples", "intra_heads"), (1, 1000)),
    **dict.fromkeys(("dropout", "cell_dropout", "label_smoothing"), (0, 0.95)),
    **dict.fromkeys(("discount", "expected_share", "anneal"), (0, 1)),
    **dict.fromkeys(("weight_decay", "doubly_stochastic", "focus"), (0, math.inf)),
    **dict.fromkeys(("reinforce_weight", "entropy_weight", "checkpoint_seconds"), (0, math.inf)),
    **dict.fromkeys(("lr", "clip", "temperature"), (1e-12, math.inf)),
    "window_radius": (0.01, 2),
    "length_penalty": (0, 10),
    "seed": (0, 2**32 - 1),
    "image_size": (32, 1024),
    "max_words": (1, MAX_WORDS),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_range(name: str, value: Any) -> None:
    if name in _RANGES:
        low, high = _RANGES[name]
        if not (math.isfinite(value) and low <= value <= high):
            allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise CaptioningError(f"{flag(name)} cannot be {value}. Give a number {allowed}.")


def _check_choice(name: str, value: Any, hint: Any) -> None:
    for option in (hint, *typing.get_args(hint)):
        if typing.get_origin(option) is Literal and value not in typing.get_args(option):
            choices = ", ".join(typing.get_args(option))
            raise CaptioningError(f"{flag(name)} cannot be {value!r}. Choose from: {choices}.")


def known(value: Any) -> Any:
    """A setting that `Config.resolved` has filled in."""
    assert value is not None, "this needs a resolved config"
    return value
