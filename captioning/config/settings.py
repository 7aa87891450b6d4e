"""A run's settings with none left open. `config.py` says what each means.

They come in parts, so that a function can ask for the part that it uses.
"""

from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from captioning.config.options import (
    OPERATIONAL,
    USUAL,
    Attention,
    Config,
    OptimizerName,
    Schedule,
    Source,
    Tokenizer,
    WandbMode,
)
from captioning.config.options import MAX_WORDS as MAX_WORDS
from captioning.config.options import PrecisionName as PrecisionName
from captioning.config.options import Split as Split
from captioning.config.options import flag as flag
from captioning.config.options import whole_number as whole_number


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    encoder: str
    encoder_weights: str | None  # None: the published ones
    image_size: int
    grid: int | None  # None: not pooled
    tiles: tuple[float, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DecoderSettings:
    attention: Attention
    decoder: str
    score: str
    window: str
    window_radius: float
    intra: bool
    intra_score: str
    intra_heads: int
    hidden_size: int
    embedding_size: int
    attention_size: int
    project_cells: bool
    project_word: bool
    sentinel: bool = False
    blind_start: bool = False
    dropout: float
    cell_dropout: float


@dataclass(frozen=True, kw_only=True)
class EstimatorSettings:
    samples: int
    reinforce_weight: float
    discount: float
    temperature: float
    shared_draws: bool = False


@dataclass(frozen=True, kw_only=True)
class LossSettings(EstimatorSettings):
    attention: Attention
    readout: str
    estimator: str
    label_smoothing: float
    doubly_stochastic: float
    focus: float
    entropy_weight: float
    entropy_decay: bool
    expected_share: float
    anneal: float


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    seed: int
    batch_size: int
    captions_per_image: int
    max_words: int


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    optimizer: OptimizerName
    lr: float
    schedule: Schedule
    weight_decay: float
    decay_everything: bool = False  # norms and biases too, as in runs of format version 1
    clip: float


@dataclass(frozen=True, kw_only=True)
class Settings(
    Source, EncoderSettings, DecoderSettings, LossSettings, BatchSettings, OptimizerSettings
):
    out: str | None
    train_images: int | None
    init: str | None
    credit: str | None = None
    tokenizer: Tokenizer = "v1"  # as in the files that lack it
    min_count: int
    max_vocabulary: int
    epochs: int
    patience: int
    reward: Literal["cider"] | None = None  # files that lack these three have no such stage
    reward_epochs: int = USUAL["reward_epochs"]
    reward_lr: float = USUAL["reward_lr"]
    beam: int
    length_penalty: float
    no_repeat: int = 0
    device: str
    precision: Literal["fp32", "bf16"]
    wandb: WandbMode
    wandb_images: bool = False
    checkpoint_seconds: float

    @property
    def parts(self) -> list[str]:
        """The names of all that captioning needs. The estimator is not among them."""
        return [self.encoder, self.decoder, self.score, self.window, self.intra_score, self.readout]

    def as_config(self, **changes: Any) -> Config:
        given = asdict(self) | changes
        del given["decay_everything"]
        return Config(**given)

    def differences(self, other: "Settings") -> dict[str, tuple[Any, Any]]:
        """The settings in which a user's two runs differ: name -> (ours, theirs)."""
        names = [field.name for field in fields(Config) if field.name not in OPERATIONAL]
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in names}
        return {name: (ours, theirs) for name, (ours, theirs) in pairs.items() if ours != theirs}


# What fine-tuning takes over from the model that it starts with.
ARCHITECTURE = (
    *("encoder", "image_size", "grid", "decoder", "score", "window", "window_radius"),
    *("intra", "intra_score", "intra_heads", "hidden_size", "embedding_size", "attention_size"),
    *("project_cells", "project_word", "sentinel", "tiles", "blind_start"),
)
