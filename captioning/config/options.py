"""What the user may set. The docstrings here are the command's help.

None leaves a setting open. `training.defaults` closes them all, into `settings.Settings`.
"""

import dataclasses
import math
import numbers
import os
import typing
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tyro.conf import DisallowNone

from captioning.system.errors import CaptioningError

Attention = Literal["soft", "hard", "none", "random"]
PresetName = Literal["default", "paper", "best", "faithful"]
PrecisionName = Literal["auto", "fp32", "bf16"]
WandbMode = Literal["auto", "online", "offline", "off"]
Tokenizer = Literal["characters", "segmented", "spaces", "v1"]
OptimizerName = Literal["muon", "adamw", "rmsprop"]
Schedule = Literal["linear", "cosine", "constant"]
Split = Literal["train", "val", "test"]
Switch = DisallowNone[bool | None]  # --name and --no-name; open if neither is given

MAX_WORDS = 1000


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where the photographs and captions are, and how to read them."""

    data: str = "scenes"
    """scenes, coco-<n> (such as coco-5k), coco, a folder, an annotation file, or
    hf://datasets/owner/name."""
    more_data: tuple[str, ...] = ()
    """More data sets, added to --data. Each keeps its splits and finds its own photographs."""
    val_images: int | None = None
    """The size of the validation split, if --data has none of its own; else a tenth."""
    test_images: int | None = None
    """The size of the test split, if --data has none of its own; else a tenth."""
    images: str | None = None
    """The folder or zip of photographs, when they are not near the annotation file."""
    image_column: str | None = None
    """The column of file names: its name, its number from 1, or a path such as data.image."""
    caption_column: str | None = None
    """The column of captions: its name, its number, or a path such as annotations.text."""
    split_column: str | None = None
    """The column that says train, val or test; or none, to ignore it and split folders."""
    caption_separator: str | None = None
    """What joins several captions in one field, such as ";", or tab, newline or none."""
    delimiter: str | None = None
    """In a table, the character between fields, or the word tab or space."""
    encoding: str | None = None
    """The encoding of the text files, such as gbk or cp1251; else it is detected."""
    keep_copies: bool = False
    """Take look-alike files for different photographs, though copies may then cross the splits."""
    cache: str | None = None
    """The folder for features and downloads; else $CAPTIONING_CACHE, else the user's cache."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None:
                object.__setattr__(self, field.name, _checked(field.name, value, field.type))

    @staticmethod
    def reading(caller: str, **settings: Any) -> "Source":
        """From the keyword arguments of a public function."""
        if unknown := settings.keys() - vars(Source()).keys():
            raise CaptioningError(f"{caller} has no setting {min(unknown)!r}. Leave it out.")
        return Source(**settings)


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
    """Fine-tune this model (a run, a file, demo-soft, ...), whose architecture is kept."""
    trust: bool = False
    """Let the model of --init import the plug-ins that it names."""
    credit: str | None = None
    """Who made the data, and its terms. The model's card shows this, as do the cards of models
    that are fine-tuned from it."""

    encoder: str | None = None
    """convnext-tiny (resnet18 on scenes), resnet50, resnet50-detr, vgg19, dinov2-small,
    dinov2-base, siglip-base, a timm name, or module:callable."""
    encoder_weights: str | None = None
    """A local .safetensors or .pth file, in place of the published weights. With no --encoder,
    it is taken for resnet50's (resnet18's on scenes)."""
    image_size: int | None = None
    """Pixels a side: 256 for resnet50, else the encoder's own. A CNN has a cell for every 32."""
    grid: int | None = None
    """Pool the cells to this many a side: 8 for dinov2-small, else as the encoder gives them."""
    tiles: tuple[float, ...] = ()
    """Encode each cell from its own tile alone. These are the tiles' sides, as shares of the
    picture's; several take turns. --grid (4) tiles a side are each resized to --image-size."""

    decoder: str | None = None
    """votes (the default): each cell votes on the next word. xu: the paper's. Or module:Class."""
    sentinel: Switch = None
    """Let the model look nowhere for a word (Lu et al. 2017). Off unless given."""
    blind_start: Switch = None
    """Make the decoder's first state without the picture. Off unless given."""
    score: str | None = None
    """additive (the default), dot, scaled-dot, general, cosine, location, or module:Class."""
    window: str | None = None
    """Which cells may be looked at: global (the default), local-m, local-p, or module:Class."""
    window_radius: float | None = None
    """A local window's reach, as a share of the grid's side: 0.4."""
    readout: str | None = None
    """What is read: expected for soft; argmax or sample when hard decodes; or module:Class."""
    intra: Switch = None
    """Let the cells attend to each other first. Off unless given."""
    intra_score: str | None = None
    """The score between cells: scaled-dot, or any other."""
    intra_heads: int | None = None
    """Heads of the attention between cells: 4."""
    hidden_size: int | None = None
    """Width of the LSTM: 128 on scenes, 256, or 512 from 20,000 training images."""
    embedding_size: int | None = None
    """Width of the word vectors: the hidden size, or half of it under muon without --tiles."""
    attention_size: int | None = None
    """Inner width of the additive score; else half the hidden size."""
    project_cells: Switch = None
    """Normalise the cells and project them to the hidden size. On, except in the paper."""
    project_word: Switch = None
    """Project the previous word into the query and the output layer. On, except in the paper."""

    tokenizer: Tokenizer | None = None
    """For Chinese and the like, characters, or segmented where the words are spaced apart. spaces
    takes any text as it is given, punctuation included."""
    min_count: int | None = None
    """Words seen less often in training are unknown: 4, or 1 below 1,000 captions."""
    max_vocabulary: int = 10_000
    """Keep at most this many of the commonest words."""
    max_words: int | None = None
    """Cut training captions here, and stop decoding here: 20, or more if the captions are long."""

    epochs: int | None = None
    """Passes over the training images: 6 under muon without --tiles and else 8, or more when they
    are few. 6 with --init on free text."""
    patience: int = 5
    """Stop after this many epochs without a better validation CIDEr."""
    batch_size: int | None = None
    """Images in a step, over all processes together: 32 under muon, else 16."""
    captions_per_image: int | None = None
    """At most this many of an image's captions are drawn for a step: 5, or 2 on scenes."""
    optimizer: OptimizerName | None = None
    """muon from 500 training photographs, unless --init or --reward is given; else adamw. Each
    has a recipe of its own. The paper has RMSProp for Flickr8k and Adam for the larger data."""
    lr: float | None = None
    """The highest learning rate: 0.006 under muon, else 0.003, or less with --init."""
    schedule: Schedule | None = None
    """After a warm-up, the rate falls to zero: linear under muon, else cosine."""
    weight_decay: float | None = None
    """Decoupled: 80 / an epoch's steps (65 under muon), kept from 0.05 to 1. 0.05 on scenes, or
    with --init."""
    clip: float = 2.0
    """The gradient's greatest norm."""
    dropout: float | None = None
    """On the word vectors and in the output layer: 0.3, or 0.1 on scenes and with --init on
    formulaic captions."""
    cell_dropout: float | None = None
    """On the CNN's features: 0.2 under muon (0.3 with --tiles) and else 0.4, or 0.1 where
    --dropout is."""
    label_smoothing: float = 0.1
    """The share of each target that is spread over the vocabulary."""
    doubly_stochastic: float | None = None
    """Weight of the paper's penalty on cells that are read too much or too little: 0."""
    focus: float | None = None
    """Soft: weight of a penalty on the attention's entropy, which sharpens the maps: 0."""

    estimator: str | None = None
    """Hard: vimco (the default), exact, leave-one-out (xu's default), soft-baseline, paper,
    reinforce, gumbel, or module:Class."""
    samples: int | None = None
    """Hard: cells drawn for each word: 16 for vimco, 2 for leave-one-out, else 1."""
    shared_draws: Switch = None
    """Hard, vimco: an image's words share their random numbers, so that fewer cells need be
    scored. It adds no bias. On from 5,000 training captions, except on scenes."""
    reinforce_weight: float | None = None
    """Hard: weight of the REINFORCE term: 0.1 for the paper's estimator, else 1."""
    entropy_weight: float | None = None
    """Hard: reward for the attention's entropy: 0 for vimco and exact, 0.002 for paper, or 0.02."""
    entropy_decay: Switch = None
    """Hard: let the entropy's weight fall to zero over the run. On, except in the paper."""
    discount: float | None = None
    """Hard: how much each later word counts in a cell's reward: 0.5 under xu, 0 under votes."""
    expected_share: float | None = None
    """Hard: share of the steps that read the expected context: 0.5 for the paper's, else 0."""
    anneal: float | None = None
    """Hard: share of the run spent turning from soft to hard: 0.5 for vimco and leave-one-out."""
    temperature: float | None = None
    """Hard: temperature of the gumbel estimator's relaxed sample: 1."""

    reward: Literal["cider"] | None = None
    """Add a self-critical stage, which trains on CIDEr itself. With --init it is the only stage."""
    reward_epochs: int | None = None
    """The self-critical stage's passes over the training images: 3."""
    reward_lr: float | None = None
    """The self-critical stage's highest learning rate: 0.0003."""

    beam: int = 3
    """Beam width for validation and test, and the model's default afterwards."""
    length_penalty: float = 0.5
    """Captions are ranked by log-probability / length ** this."""
    no_repeat: int | None = None
    """Decoding lets no phrase of this many words come twice; 0 allows any. It is 2, or more if
    over a tenth of the training captions repeat such a phrase."""

    device: str = "auto"
    """auto, cpu, cuda, cuda:<n> or mps."""
    precision: PrecisionName = "auto"
    """auto is bf16 where the device has it natively, and else fp32."""
    wandb: WandbMode = "auto"
    """auto is online with a key, and offline without one."""
    wandb_images: bool = False
    """Send overlays, which show your photographs, to W&B. Scenes' and COCO's are sent anyway."""
    checkpoint_seconds: float = 120
    """Save this often inside a long epoch."""

    def opened(self, names: Iterable[str]) -> "Config":
        """With these settings back at their defaults."""
        defaults: dict[str, Any] = {name: getattr(Config, name) for name in names}
        return dataclasses.replace(self, **defaults)

    @classmethod
    def from_preset(
        cls, name: PresetName, attention: Attention | None = None, **settings: Any
    ) -> "Config":
        """A named set-up, with any `settings` on top. All but faithful are soft by default."""
        preset = PRESETS[_checked("preset", name, PresetName)]
        if name == "best" and (settings.get("encoder") or settings.get("encoder_weights")):
            preset = {"all": BEST_OF_VERSION_3}  # as released commands expect
        if name == "faithful" and settings.get("encoder_weights"):
            preset = {"all": preset["all"] | FAITHFUL_OF_VERSION_4}  # and the same here
        attention = attention or ("hard" if name == "faithful" else "soft")
        return cls(attention, **(preset["all"] | preset.get(attention, {}) | settings))


# What an open setting becomes, where that depends on nothing else.
USUAL: dict[str, Any] = {
    "decoder": "votes",
    "score": "additive",
    "window": "global",
    "window_radius": 0.4,
    "sentinel": False,
    "blind_start": False,
    "intra": False,
    "intra_score": "scaled-dot",
    "intra_heads": 4,
    "project_cells": True,
    "project_word": True,
    "doubly_stochastic": 0.0,
    "focus": 0.0,
    "entropy_decay": True,
    "temperature": 1.0,
    "reward_epochs": 3,
    "reward_lr": 3e-4,
}
ADAMW: dict[str, Any] = {"optimizer": "adamw", "lr": 3e-3, "schedule": "cosine", "batch_size": 16}
MUON: dict[str, Any] = {"optimizer": "muon", "lr": 6e-3, "schedule": "linear", "batch_size": 32}
# The grid is SigLIP's usual one. It tells the preset's folder from that of --encoder siglip-base.
BEST: dict[str, Any] = {"encoder": "siglip-base", "grid": 7}
BEST_OF_VERSION_3: dict[str, Any] = {"encoder": "dinov2-small", "grid": None, "image_size": 336}
FAITHFUL: dict[str, Any] = {"encoder": "convnext-tiny", "image_size": 128}
FAITHFUL_OF_VERSION_4: dict[str, Any] = {"encoder": "dinov2-small", "image_size": 168}
OPERATIONAL = {"out", "cache", "trust", "device", "wandb", "wandb_images", "checkpoint_seconds"}

PRESETS: dict[PresetName, dict[str, dict[str, Any]]] = {
    "default": {"all": {}},
    "best": {"all": BEST},
    "faithful": {"all": FAITHFUL | {"tiles": (0.6, 0.35), "blind_start": True}},
    "paper": {
        "all": {
            "encoder": "vgg19",
            "decoder": "xu",
            "hidden_size": 1800,
            "embedding_size": 512,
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
        },
        "soft": {"attention_size": 512, "doubly_stochastic": 1.0},
        "hard": {"attention_size": 512, "estimator": "paper", "entropy_decay": False},
    },
}

_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("train_images", "min_count", "max_vocabulary", "epochs"), (1, math.inf)),
    **dict.fromkeys(("val_images", "test_images", "limit"), (1, math.inf)),
    **dict.fromkeys(("patience", "batch_size", "captions_per_image"), (1, math.inf)),
    **dict.fromkeys(("hidden_size", "embedding_size", "attention_size"), (1, 8192)),
    **dict.fromkeys(("beam", "top", "samples", "intra_heads", "steps"), (1, 1000)),
    **dict.fromkeys(("dropout", "cell_dropout", "label_smoothing"), (0, 0.95)),
    **dict.fromkeys(("discount", "expected_share", "anneal"), (0, 1)),
    **dict.fromkeys(("weight_decay", "doubly_stochastic", "focus"), (0, math.inf)),
    **dict.fromkeys(("reinforce_weight", "entropy_weight", "checkpoint_seconds"), (0, math.inf)),
    **dict.fromkeys(("lr", "reward_lr", "clip", "temperature"), (1e-12, math.inf)),
    "window_radius": (0.01, 2),
    "length_penalty": (0, 10),
    "seed": (0, 2**32 - 1),
    "image_size": (32, 1024),
    "grid": (1, 64),
    "tiles": (0.05, 1),
    "reward_epochs": (1, math.inf),
    "no_repeat": (0, MAX_WORDS),
    "max_words": (1, MAX_WORDS),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def whole_number(name: str, value: Any) -> int:
    """An argument of a public function, checked as the setting of that name is."""
    return _checked(name, value, int)


def _check_range(name: str, value: Any) -> None:
    if name in _RANGES:
        low, high = _RANGES[name]
        if not (math.isfinite(value) and low <= value <= high):
            allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise CaptioningError(f"{flag(name)} cannot be {value}. Give a number {allowed}.")


def _checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as the plain type that a settings file can hold: a `Path` becomes text."""
    hint = hint.__origin__ if typing.get_origin(hint) is typing.Annotated else hint
    if typing.get_origin(hint) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked(name, item, typing.get_args(hint)[0]) for item in items)
    kinds = (hint, *typing.get_args(hint))
    for kind in kinds:
        if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
            choices = ", ".join(typing.get_args(kind))
            raise CaptioningError(f"{flag(name)} cannot be {value!r}. Choose from: {choices}.")
    if str in kinds and isinstance(value, os.PathLike | int):  # a column may be given by number
        value = str(value) if isinstance(value, int) else os.fspath(value)
    wanted: tuple[tuple[Any, Any, str], ...] = (
        (str, str, "text"),
        (int, numbers.Real, "a whole number"),
        (float, numbers.Real, "a number"),
    )
    for kind, accepted, remedy in wanted:
        if kind in kinds:
            if not isinstance(value, accepted) or (kind is int and value % 1 != 0):
                raise CaptioningError(f"{flag(name)} cannot be {value!r}. Give {remedy}.")
            _check_range(name, value := kind(value))
    if bool in kinds and value not in (True, False):
        raise CaptioningError(f"{flag(name)} cannot be {value!r}. Give True or False.")
    return value
