"""The table of settings: each one's type, default, range and help.

They come in groups, so that a function can ask for just the group that it uses. The recipe for the
data, a preset and the user's flags can each replace a default; `training/planning.py` merges them.
"""

import dataclasses
import math
import numbers
import os
import typing
from dataclasses import dataclass
from typing import Any, Literal

from captioning.system import plugins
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
        "The data set: scenes, coco-<n> (such as coco-5k), coco-wide, coco, a folder, an "
        "annotation file, or hf://datasets/owner/name.",
    )
    more_data: tuple[str, ...] = setting((), "More data sets to add, each with its own splits.")
    val_images: int | None = setting(None, "Validate on this many images.", 1)
    test_images: int | None = setting(None, "Test on this many images.", 1)
    whole_splits: bool = setting(
        False,
        "Keep the data set's own validation and test splits at full size. --val-images and "
        "--test-images then only set the size of a split that has to be made.",
    )
    images: str | None = setting(
        None, "The folder or zip of photographs, if they are not beside the annotations."
    )
    image_column: str | None = setting(
        None, "The column of file names: its name, its number from 1, or a path such as data.image."
    )
    caption_column: str | None = setting(
        None, "The column of captions: its name, its number from 1, or a path such as data.text."
    )
    split_column: str | None = setting(
        None, "The column that says train, val or test. Give none to ignore the data's splits."
    )
    caption_separator: str | None = setting(
        None,
        'What joins several captions in one field: any text, such as ";", or tab, newline or none.',
    )
    delimiter: str | None = setting(
        None, "What separates a table's fields: one character, or the word tab or space."
    )
    encoding: str | None = setting(
        None, "The encoding of the annotation files, such as gbk. By default it is detected."
    )
    keep_copies: bool = setting(
        False,
        "Treat re-saved and resized duplicates as different photographs, which may then cross the "
        "splits. Identical files still never do.",
    )
    copy_rule: Literal["pixels", "hash"] = setting(
        "pixels",
        "How duplicate photographs are found. pixels compares the pictures themselves. hash trusts "
        "a perceptual hash alone, which also merges look-alikes; a run begun before release 0.7 "
        "keeps it, so that its splits stay the same.",
    )
    cache: str | None = setting(
        None,
        "The folder for features and downloads. By default it is $CAPTIONING_CACHE, or else your "
        "user's cache folder.",
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None and field.name in TABLE:
                object.__setattr__(self, field.name, checked(TABLE[field.name], value))

    @staticmethod
    def reading(caller: str, **settings: Any) -> "Source":
        """Makes a `Source` of the keyword arguments given to the public function `caller`."""
        unknown = settings.keys() - vars(Source()).keys()
        if unknown:
            raise CaptioningError(f"{caller} has no setting {min(unknown)!r}. Leave it out.")
        return Source(**settings)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The run"""

    out: str | None = setting(
        None, "The run folder. By default it is runs/<data>-<attention>-<your flags>."
    )
    seed: int = setting(0, "Seeds the weights, the batches and the sampled cells.", 0, 2**32 - 1)
    train_images: int | None = setting(
        None, "Train on this many images. A smaller subset lies inside every larger one.", 1
    )
    init: str | None = setting(
        None,
        "Fine-tune this model: a run folder, a model file, demo-soft, demo-hard, demo-best or "
        "hf://owner/name.",
    )
    credit: str | None = setting(
        None, "Who made the data, and its terms of use. It goes on an exported model's card."
    )
    device: str = setting("auto", "Where to train: auto, cpu, cuda, cuda:<n> or mps.")
    precision: PrecisionName = setting(
        "auto", "The precision of matrix products. auto is bf16 if the device has it, or else fp32."
    )
    wandb: WandbMode = setting(
        "auto", "How to log to W&B. auto is online if you are logged in, and offline if not."
    )
    wandb_images: bool = setting(
        False,
        "Send some of your validation photographs and their captions to W&B. Those of scenes and "
        "COCO are sent without this flag.",
    )
    checkpoint_seconds: float = setting(120.0, "Save a checkpoint this often during an epoch.")


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """The encoder"""

    encoder: str = setting(
        "clip-resnet50",
        "The frozen image network: clip-resnet50, convnext-tiny, resnet18, resnet50, "
        "resnet50-detr, vgg19, dinov2-small, dinov2-base, siglip-base, a timm name, or "
        "module:callable.",
    )
    encoder_weights: str | None = setting(
        None, "A local .safetensors or .pth file of the encoder's weights, in place of a download."
    )
    image_size: int = setting(
        224,
        "Resize pictures to this many pixels a side. A CNN gives a cell for every 32.",
        32,
        1024,
    )
    grid: int | None = setting(
        None, "Pool the encoder's cells to this many rows and columns.", 1, 64
    )
    tiles: tuple[float, ...] = setting(
        (),
        "Encode each cell from a crop of its own, so that it cannot see the rest of the picture. "
        "Each number is a crop's size as a share of the side; the cells use them in turn.",
        0.05,
        1,
    )


@dataclass(frozen=True, kw_only=True)
class DecoderSettings:
    """The decoder and its attention"""

    attention: Attention = setting(
        "soft",
        "soft reads a weighted mean of the cells, and hard reads one cell. The controls are none, "
        "which reads the plain mean, and random, which reads a random cell.",
    )
    decoder: str = setting(
        "votes",
        "The decoder: votes, in which each cell votes on the next word; xu, the paper's; or "
        "module:Class.",
    )
    score: str = setting(
        "additive",
        "The attention score: additive, dot, scaled-dot, general, cosine, location, or "
        "module:Class.",
    )
    window: str = setting(
        "global", "Which cells may be attended to: global, local-m, local-p, or module:Class."
    )
    window_radius: float = setting(
        0.4, "The radius of a local window, as a share of the grid's side.", 0.01, 2
    )
    sentinel: bool = setting(
        False, "Let the model write a word without looking at any cell (Lu et al. 2017)."
    )
    blind_start: bool = setting(
        False, "Compute the decoder's first state without the picture, not from its mean cell."
    )
    intra: bool = setting(False, "Apply self-attention to the cells before the decoder reads them.")
    intra_score: str = setting(
        "scaled-dot", "The score for --intra. It takes the names of --score."
    )
    intra_heads: int = setting(4, "The number of attention heads for --intra.", 1, 1000)
    hidden_size: int = setting(256, "The width of the LSTM.", 1, 8192)
    embedding_size: int = setting(128, "The width of the word embeddings.", 1, 8192)
    attention_size: int = setting(128, "The width of the additive score's hidden layer.", 1, 8192)
    project_cells: bool = setting(True, "Normalise the cells, and project them to the hidden size.")
    project_word: bool = setting(
        True, "Project the previous word into the attention's query and into the output layer."
    )
    dropout: float = setting(
        0.3, "Dropout on the word embeddings and in the output layer.", 0, 0.95
    )
    cell_dropout: float = setting(0.2, "Dropout on the encoder's features.", 0, 0.95)


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """Words and decoding"""

    tokenizer: Tokenizer = setting(
        "characters",
        "How captions are split into words. characters and segmented differ only for scripts such "
        "as Chinese: the first splits them into characters, and the second at their spaces. spaces "
        "splits any text at its spaces alone, and keeps punctuation.",
    )
    min_count: int = setting(4, "Training words that occur less often than this become <unk>.", 1)
    max_vocabulary: int = setting(10_000, "Keep at most this many of the commonest words.", 1)
    max_words: int = setting(
        20, "Cut training captions, and stop decoding, at this many words.", 1, MAX_WORDS
    )
    readout: str = setting(
        "expected",
        "What decoding reads from the attention: expected (the weighted mean), argmax (the "
        "likeliest cell, the default for hard attention), sample, marginal, or module:Class.",
    )
    beam: int = setting(3, "The beam width for validation, the test and later captioning.", 1, 1000)
    length_penalty: float = setting(
        0.5, "Beam search ranks captions by log p / length ** this number.", 0, 10
    )
    no_repeat: int = setting(
        2, "Forbid a caption to repeat a phrase of this many words. 0 allows any repeat.", 0, 1000
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Optimisation"""

    epochs: int = setting(6, "The number of passes over the training images.", 1)
    patience: int = setting(5, "Stop after this many epochs without a better validation CIDEr.", 1)
    batch_size: int = setting(32, "The number of images in a step, over all processes together.", 1)
    captions_per_image: int = setting(
        5, "Use at most this many of an image's captions in a step.", 1
    )
    optimizer: Literal["muon", "adamw", "rmsprop"] = setting("muon", "The optimiser.")
    lr: float = setting(0.006, "The peak learning rate.", TINY)
    schedule: Literal["linear", "cosine", "constant"] = setting(
        "linear", "How the learning rate decays."
    )
    weight_decay: float = setting(0.35, "Decoupled weight decay. It applies to matrices only.")
    clip: float = setting(2.0, "Clip the gradient to this norm.", TINY)
    extended_at: tuple[int, ...] = setting(
        (),
        "The steps at which `captioning resume --epochs` changed the run's length. That command "
        "sets it, so that --config can repeat the run.",
    )
    extended_from: tuple[int, ...] = setting(
        (), "The value of --epochs before each step of --extended-at.", 1
    )


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """The loss, and hard attention's estimator"""

    loss: tuple[str, ...] = setting(
        (), 'Loss terms of your own to add, each as module:Class or "module:Class(key=value)".'
    )
    label_smoothing: float = setting(
        0.1, "The share of each target's probability that is spread over all words.", 0, 0.95
    )
    doubly_stochastic: float = setting(
        0.0,
        "The weight of the paper's penalty on reading the cells unevenly.",
    )
    focus: float = setting(0.0, "For soft attention: the weight of a penalty on its entropy.")
    estimator: str = setting(
        "vimco",
        "Hard attention's gradient estimator: vimco, exact, leave-one-out (the default under "
        "--decoder xu), learned-baseline, soft-baseline, paper, reinforce, gumbel, or "
        "module:Class.",
    )
    samples: int = setting(
        1, "For hard attention: the cells sampled for each word. vimco's default is 16.", 1, 1000
    )
    shared_draws: bool = setting(
        True,
        "For vimco: sample the cells for all of an image's words with the same random numbers.",
    )
    reinforce_weight: float = setting(1.0, "For hard attention: the weight of the REINFORCE term.")
    discount: float = setting(
        0.0, "For hard attention: the discount on later words in a sampled cell's reward.", 0, 1
    )
    temperature: float = setting(1.0, "For gumbel: the temperature of the relaxed sample.", TINY)
    entropy_weight: float = setting(
        0.0, "For hard attention: the weight of a reward for its entropy."
    )
    entropy_decay: bool = setting(
        True, "Let the reward of --entropy-weight fall to zero over the run."
    )
    expected_share: float = setting(
        0.0, "For hard attention: the share of steps that are trained with soft attention.", 0, 1
    )
    anneal: float = setting(
        0.5,
        "For hard attention: the share of the run over which the steps turn from all soft to hard.",
        0,
        1,
    )
    reward: Literal["cider"] | None = setting(
        None, "Add a self-critical stage, which trains on CIDEr. With --init it is the only stage."
    )
    reward_epochs: int = setting(3, "The number of epochs in the self-critical stage.", 1)
    reward_lr: float = setting(3e-4, "The peak learning rate of the self-critical stage.", TINY)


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
        """The names of the parts that are needed to write captions. Any may be a plug-in."""
        return [self.encoder, self.decoder, self.score, self.window, self.intra_score, self.readout]

    @property
    def training_parts(self) -> list[str]:
        """`parts`, and those that only training needs."""
        return [*self.parts, self.estimator, *self.loss]

    @property
    def description(self) -> str:
        """Such as: hard attention, votes decoder, vimco estimator, argmax read-out."""
        trained = f", {self.estimator} estimator" if self.attention == "hard" else ""
        return (
            f"{self.attention} attention, {self.decoder} decoder{trained}, {self.readout} read-out"
        )

    def differences(self, other: "Settings") -> dict[str, tuple[Any, Any]]:
        """The settings that affect the result and differ, as name -> (ours, theirs)."""
        pairs = {k: (getattr(self, k), getattr(other, k)) for k in TABLE if k not in OPERATIONAL}
        return {name: (ours, theirs) for name, (ours, theirs) in pairs.items() if ours != theirs}


TABLE = {field.name: field for field in dataclasses.fields(Settings)}
DEFAULTS: dict[str, Any] = {name: field.default for name, field in TABLE.items()}
# These say where and how a run is carried out. They may change when it is resumed.
OPERATIONAL = {"out", "cache", "device", "wandb", "wandb_images", "checkpoint_seconds"}
EXTENSION = ("extended_at", "extended_from")  # these record how a run was given more epochs
PARTS = ("encoder", "decoder", "score", "window", "intra_score", "readout", "estimator", "loss")
ARCHITECTURE = [  # the settings that fine-tuning takes from its starting model
    name
    for name in vars(EncoderSettings()) | vars(DecoderSettings())
    if name not in ("encoder_weights", "attention", "dropout", "cell_dropout")
]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """Checks a setting's type and range. Returns a value that JSON can hold, such as for a Path."""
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
    choices = next((x.__args__ for x in kinds if typing.get_origin(x) is Literal), None)
    if choices:
        fits, remedy = value in choices, f"Choose from: {', '.join(choices)}"
    elif str in kinds:  # a column may be given by its number
        value = str(value) if isinstance(value, os.PathLike | int) else value
        fits, remedy = isinstance(value, str), "Give text"
        if name in PARTS:
            remedy = 'Give a name, such as "module:Class" for a plug-in'
            if fits and plugins.is_plugin(value):  # in one spelling, so that runs can be compared
                value = str(plugins.parse(flag(name), value))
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
