"""The table of settings: each one's type, default, range and help.

They come in groups, so that a function can ask for the group that it uses. `training.planning`
says what may take a default's place.
"""

import dataclasses
import math
import numbers
import os
import typing
from dataclasses import dataclass
from typing import Any, Literal

from captioning.system.errors import CaptioningError

Attention = Literal["soft", "hard", "none", "random"]
PrecisionName = Literal["auto", "fp32", "bf16"]
WandbMode = Literal["auto", "online", "offline", "off"]
Tokenizer = Literal["characters", "segmented", "spaces"]
Split = Literal["train", "val", "test"]

MAX_WORDS = 1000
TINY = 1e-12


def setting(default: Any, help: str, low: float = 0, high: float = math.inf) -> Any:
    """A row of the table. `low` and `high` bound a number."""
    return dataclasses.field(default=default, metadata={"help": help, "range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class Source:
    """Data"""

    data: str = setting(
        "scenes",
        "scenes, coco-<n> (such as coco-5k), coco-wide, coco, a folder, an annotation file, or "
        "hf://datasets/owner/name.",
    )
    more_data: tuple[str, ...] = setting((), "More data sets, each with its own splits.")
    val_images: int | None = setting(None, "Validate on this many images.", 1)
    test_images: int | None = setting(None, "Test on this many images.", 1)
    whole_splits: bool = setting(False, "Let those two flags cut no split that the data has.")
    images: str | None = setting(None, "The folder or zip of photographs, if they are elsewhere.")
    image_column: str | None = setting(None, "The file names' column: a name, number or path.")
    caption_column: str | None = setting(None, "The captions' column: a name, number or path.")
    split_column: str | None = setting(None, "The column that says train, val or test; or none.")
    caption_separator: str | None = setting(
        None, 'What joins several captions in one field, such as ";", or tab, newline or none.'
    )
    delimiter: str | None = setting(None, "The character between a table's fields, tab or space.")
    encoding: str | None = setting(None, "Of the text files, such as gbk; else it is detected.")
    keep_copies: bool = setting(
        False, "Take look-alike files for different photographs, which may then cross the splits."
    )
    cache: str | None = setting(
        None, "The folder for features and downloads; else $CAPTIONING_CACHE, else the user's."
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None and field.name in TABLE:
                object.__setattr__(self, field.name, checked(TABLE[field.name], value))

    @staticmethod
    def reading(caller: str, **settings: Any) -> "Source":
        """From the keyword arguments of a public function."""
        if unknown := settings.keys() - vars(Source()).keys():
            raise CaptioningError(f"{caller} has no setting {min(unknown)!r}. Leave it out.")
        return Source(**settings)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The run"""

    out: str | None = setting(None, "The run folder; else runs/<data>-<attention>-<your flags>.")
    seed: int = setting(0, "Seeds the weights, batches and sampled cells.", 0, 2**32 - 1)
    train_images: int | None = setting(None, "Train on this many images. Subsets are nested.", 1)
    init: str | None = setting(None, "Fine-tune this model: a run, a file, demo-soft, ...")
    credit: str | None = setting(None, "Who made the data, and its terms, for the model's card.")
    device: str = setting("auto", "auto, cpu, cuda, cuda:<n> or mps.")
    precision: PrecisionName = setting("auto", "auto is bf16 where the device has it, else fp32.")
    wandb: WandbMode = setting("auto", "auto is online with a key, and offline without one.")
    wandb_images: bool = setting(
        False, "Send overlays of your photographs to W&B. Scenes' and COCO's are sent anyway."
    )
    checkpoint_seconds: float = setting(120.0, "Save this often inside a long epoch.")


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """The encoder"""

    encoder: str = setting(
        "clip-resnet50",
        "clip-resnet50, convnext-tiny, resnet18, resnet50, resnet50-detr, vgg19, dinov2-small, "
        "dinov2-base, siglip-base, a timm name, or module:callable.",
    )
    encoder_weights: str | None = setting(None, "A local .safetensors or .pth file for it.")
    image_size: int = setting(224, "Pixels a side. A CNN has a cell for every 32.", 32, 1024)
    grid: int | None = setting(None, "Pool the cells to this many a side.", 1, 64)
    tiles: tuple[float, ...] = setting(
        (), "Encode each cell from a tile of its own, of these shares of the side in turn.", 0.05, 1
    )


@dataclass(frozen=True, kw_only=True)
class DecoderSettings:
    """The decoder and its attention"""

    attention: Attention = setting(
        "soft", "soft: a weighted mean. hard: one cell. none and random: the two controls."
    )
    decoder: str = setting(
        "votes", "votes: each cell votes on the next word. xu: the paper's. Or module:Class."
    )
    score: str = setting(
        "additive", "additive, dot, scaled-dot, general, cosine, location, or module:Class."
    )
    window: str = setting("global", "global, local-m, local-p, or module:Class.")
    window_radius: float = setting(0.4, "A local window's reach, as a share of the side.", 0.01, 2)
    sentinel: bool = setting(False, "Let the model look nowhere for a word (Lu et al. 2017).")
    blind_start: bool = setting(False, "Make the decoder's first state without the picture.")
    intra: bool = setting(False, "Let the cells attend to each other first.")
    intra_score: str = setting("scaled-dot", "The score between cells.")
    intra_heads: int = setting(4, "Heads of the attention between cells.", 1, 1000)
    hidden_size: int = setting(256, "Width of the LSTM.", 1, 8192)
    embedding_size: int = setting(128, "Width of the word vectors.", 1, 8192)
    attention_size: int = setting(128, "Inner width of the additive score.", 1, 8192)
    project_cells: bool = setting(True, "Normalise the cells, and project them to the hidden size.")
    project_word: bool = setting(True, "Project the last word into the query and the output layer.")
    dropout: float = setting(0.3, "On the word vectors and in the output layer.", 0, 0.95)
    cell_dropout: float = setting(0.2, "On the encoder's features.", 0, 0.95)


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """Words and decoding"""

    tokenizer: Tokenizer = setting(
        "characters",
        "For Chinese and the like, characters, or segmented where the words are spaced apart. "
        "spaces takes any text as it is given, punctuation included.",
    )
    min_count: int = setting(4, "Words seen less often in training are unknown.", 1)
    max_vocabulary: int = setting(10_000, "Keep at most this many of the commonest words.", 1)
    max_words: int = setting(20, "Cut training captions here, and stop decoding.", 1, MAX_WORDS)
    readout: str = setting(
        "expected",
        "What decoding reads: expected, argmax (hard's own), sample, marginal, or module:Class.",
    )
    beam: int = setting(3, "Beam width for validation and test, and afterwards.", 1, 1000)
    length_penalty: float = setting(0.5, "Rank captions by log p / length ** this.", 0, 10)
    no_repeat: int = setting(2, "No phrase of this many words comes twice; 0 allows any.", 0, 1000)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Optimisation"""

    epochs: int = setting(6, "Passes over the training images.", 1)
    patience: int = setting(5, "Stop after this many epochs without a better validation CIDEr.", 1)
    batch_size: int = setting(32, "Images in a step, over all processes together.", 1)
    captions_per_image: int = setting(5, "At most this many of an image's captions in a step.", 1)
    optimizer: Literal["muon", "adamw", "rmsprop"] = setting("muon", "The optimiser.")
    lr: float = setting(0.006, "The highest learning rate.", TINY)
    schedule: Literal["linear", "cosine", "constant"] = setting("linear", "How the rate falls.")
    weight_decay: float = setting(0.35, "Decoupled, and for matrices alone.")
    clip: float = setting(2.0, "The gradient's greatest norm.", TINY)


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """The loss, and hard attention's estimator"""

    label_smoothing: float = setting(0.1, "Share of a target spread over all words.", 0, 0.95)
    doubly_stochastic: float = setting(0.0, "Weight of the paper's penalty on uneven reading.")
    focus: float = setting(0.0, "Soft: weight of a penalty on the attention's entropy.")
    estimator: str = setting(
        "vimco",
        "Hard: vimco, exact, leave-one-out (xu's own), soft-baseline, paper, reinforce, gumbel, or "
        "module:Class.",
    )
    samples: int = setting(1, "Hard: cells drawn for each word. vimco's own is 16.", 1, 1000)
    shared_draws: bool = setting(True, "Hard, vimco: an image's words share their random numbers.")
    reinforce_weight: float = setting(1.0, "Hard: weight of the REINFORCE term.")
    discount: float = setting(0.0, "Hard: how much each later word counts in a reward.", 0, 1)
    temperature: float = setting(1.0, "Hard: of the gumbel estimator's relaxed sample.", TINY)
    entropy_weight: float = setting(0.0, "Hard: reward for the attention's entropy.")
    entropy_decay: bool = setting(True, "Hard: let that reward fall to zero over the run.")
    expected_share: float = setting(0.0, "Hard: share of steps on the expected context.", 0, 1)
    anneal: float = setting(0.5, "Hard: share of the run spent turning from soft to hard.", 0, 1)
    reward: Literal["cider"] | None = setting(
        None, "Add a self-critical stage, which trains on CIDEr. With --init it is the only stage."
    )
    reward_epochs: int = setting(3, "That stage's passes over the training images.", 1)
    reward_lr: float = setting(3e-4, "That stage's highest learning rate.", TINY)


@dataclass(frozen=True, kw_only=True)
class Settings(
    LossSettings,
    OptimizerSettings,
    TextSettings,
    DecoderSettings,
    EncoderSettings,
    RunSettings,
    Source,
):
    """All of a run's settings, with nothing left to choose."""

    @property
    def parts(self) -> list[str]:
        """The names of all that captioning needs. The estimator is not among them."""
        return [self.encoder, self.decoder, self.score, self.window, self.intra_score, self.readout]

    @property
    def description(self) -> str:
        """Such as: hard attention, votes decoder, vimco estimator, argmax read-out."""
        trained = f", {self.estimator} estimator" if self.attention == "hard" else ""
        return (
            f"{self.attention} attention, {self.decoder} decoder{trained}, {self.readout} read-out"
        )

    def differences(self, other: "Settings") -> dict[str, tuple[Any, Any]]:
        """The settings that bear on the result and differ: name -> (ours, theirs)."""
        pairs = {k: (getattr(self, k), getattr(other, k)) for k in TABLE if k not in OPERATIONAL}
        return {name: (ours, theirs) for name, (ours, theirs) in pairs.items() if ours != theirs}


TABLE = {field.name: field for field in dataclasses.fields(Settings)}
DEFAULTS: dict[str, Any] = {name: field.default for name, field in TABLE.items()}
OPERATIONAL = {"out", "cache", "device", "wandb", "wandb_images", "checkpoint_seconds"}
ARCHITECTURE = [  # what fine-tuning keeps
    name
    for name in vars(EncoderSettings()) | vars(DecoderSettings())
    if name not in ("encoder_weights", "attention", "dropout", "cell_dropout")
]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """`value` as the plain type that a settings file can hold: a `Path` becomes text."""
    if typing.get_origin(field.type) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        kind = typing.get_args(field.type)[0]
        return tuple(_checked(field.name, item, kind, *field.metadata["range"]) for item in items)
    return _checked(field.name, value, field.type, *field.metadata["range"])


def whole_number(name: str, value: Any, low: float = 1, high: float = 1000) -> int:
    """Checks an argument of a public function."""
    return _checked(name, value, int, low, high)


def _checked(name: str, value: Any, hint: Any, low: float, high: float) -> Any:
    kinds = (hint, *typing.get_args(hint))
    if choices := next((x.__args__ for x in kinds if typing.get_origin(x) is Literal), None):
        fits, remedy = value in choices, f"Choose from: {', '.join(choices)}"
    elif str in kinds:  # a column may be given by its number
        value = str(value) if isinstance(value, os.PathLike | int) else value
        fits, remedy = isinstance(value, str), "Give text"
    elif bool in kinds:
        fits, remedy = value in (True, False), "Give True or False"
        value = bool(value) if fits else value
    else:
        kind, words = (int, "a whole number") if int in kinds else (float, "a number")
        number = float(value) if isinstance(value, numbers.Real) else math.nan
        fits = math.isfinite(number) and low <= number <= high and kind(number) == number
        value = kind(value) if fits else value
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        remedy = f"Give {words} {span}"
    if not fits:
        raise CaptioningError(f"{flag(name)} cannot be {value!r}. {remedy}.")
    return value
