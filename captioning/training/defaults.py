"""From the user's `Config` to a run's `Settings`: defaults, conflicts and unused settings."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from captioning.config.options import ADAMW, MAX_WORDS, MUON, USUAL, Config, Tokenizer, flag
from captioning.config.settings import Settings
from captioning.data.dataset import Dataset
from captioning.data.tokenizers import (
    SAMPLE,
    seldom_repeated,
    suited_to,
    tokenize,
    tokenize_with_stops,
)
from captioning.encoders.networks import usual_grid, usual_size
from captioning.model import find_decoder
from captioning.model.attention.readouts import find_readout
from captioning.model.attention.scores import Score, find_score
from captioning.model.attention.windows import Window, find_window
from captioning.system.devices import Precision
from captioning.system.errors import CaptioningError
from captioning.training.estimators import Estimator, find_estimator

READOUTS = {"soft": "expected", "hard": "argmax", "none": "expected", "random": "sample"}
TILES_A_SIDE, MOST_TILES_A_SIDE = 4, 12
FEW_IMAGES = 2000  # up to which fine-tuning has a recipe of its own
MUON_IMAGES = 500  # from which it is the optimiser

Wording = Literal["formulaic", "free", "foreign"]


class Amount(NamedTuple):
    """Of training data."""

    images: int
    captions: int
    tokenizer: Tokenizer = "characters"  # the one that suits them
    no_repeat: int = 2  # the length of the shortest phrases that they seldom repeat
    max_words: int = 20  # which all but a few captions stay within
    wording: Wording | None = None  # judged for fine-tuning on few images alone

    @classmethod
    def of(cls, dataset: Dataset, known: Collection[str] = ()) -> "Amount":
        """`known` is the vocabulary of the model that is to be fine-tuned."""
        examples = dataset.split("train")
        captions = sum(len(example.captions) for example in examples)
        tokenizer = suited_to(dataset.captions())
        sample = [text for e in examples[:: captions // SAMPLE + 1] for text in e.captions]
        lengths = [len(tokenize_with_stops(text, tokenizer)) for text in sample] or [0]
        longest = math.ceil(1.25 * np.percentile(lengths, 95, method="lower"))
        repeats = seldom_repeated(sample, tokenizer)
        amount = cls(max(len(examples), 1), captions, tokenizer, repeats, max(20, longest))
        if not known or len(examples) > FEW_IMAGES:
            return amount
        texts = [tokenize(text, tokenizer) for example in examples for text in example.captions]
        return amount._replace(wording=_wording(texts, set(known)))


def _wording(captions: list[list[str]], known: set[str]) -> Wording:
    """Formulaic if over nine in ten pairs of adjacent words come more than once."""
    pairs = Counter(pair for words in captions for pair in pairwise(["", *words, ""]))
    if sum(count == 1 for count in pairs.values()) < pairs.total() / 10:
        return "formulaic"
    is_known = [word in known for words in captions for word in words]
    return "free" if sum(is_known) > len(is_known) / 2 else "foreign"


def _fine_tuning_recipe(amount: Amount) -> dict[str, Any]:
    """Free text is soon overfitted, and a formula is not. Another language is learnt anew."""
    if amount.wording == "formulaic":
        return {"dropout": 0.1, "cell_dropout": 0.1}
    if amount.wording == "free":
        rate = min(max(1e-3 * math.sqrt(amount.captions / 300), 1e-3), ADAMW["lr"])
        return {"lr": round(rate, 4), "epochs": 6}
    return {}


def _encoder(config: Config) -> tuple[str, int]:
    """Its name, and the pixels a side."""
    if config.encoder or config.data == "scenes":
        name = config.encoder or "resnet18"
        return name, config.image_size or usual_size(name)
    if config.encoder_weights:  # released commands give ResNet-50's without naming it
        return "resnet50", config.image_size or usual_size("resnet50")
    cells = 0 if config.tiles else config.grid or 0
    return "convnext-tiny", config.image_size or max(usual_size("convnext-tiny"), 32 * cells)


def _recipe(config: Config, amount: Amount) -> dict[str, Any]:
    """The model's size, and how it is optimised and regularised."""
    toy = config.data == "scenes"
    suits_muon = amount.images >= MUON_IMAGES and not (toy or config.init or config.reward)
    muon = config.optimizer == "muon" if config.optimizer else suits_muon
    optimizer = MUON if muon else ADAMW
    steps = math.ceil(amount.images / (config.batch_size or optimizer["batch_size"]))
    hidden = config.hidden_size or (128 if toy else 256 if amount.images < 20_000 else 512)
    # At the default rate, the weights then forget in three or four epochs at any size.
    decay = round(min(max((65 if muon else 80) / steps, 0.05), 1), 2)
    lean = muon and not config.tiles  # tiles gain from a wider model and a longer run
    return optimizer | {
        "hidden_size": hidden,
        "embedding_size": max(hidden // 2, 1) if lean else hidden,
        "attention_size": max(hidden // 2, 1),
        "epochs": 8 if toy else min(max(6 if lean else 8, math.ceil(200 / steps)), 50),
        "weight_decay": 0.05 if toy or config.init else decay,
        "captions_per_image": 2 if toy else 5,
        "dropout": 0.1 if toy else 0.3,
        "cell_dropout": 0.1 if toy else 0.2 if lean else 0.3 if muon else 0.4,
    }


def resolve(config: Config, amount: Amount, precision: Precision = "fp32") -> Settings:
    """Makes the choices that `config` leaves open. `precision` is what `auto` comes to."""
    given = {name: value for name, value in asdict(config).items() if value is not None}
    toy = config.data == "scenes"
    encoder, size = _encoder(config)
    votes = find_decoder(config.decoder or USUAL["decoder"]).scores_every_cell()
    estimator = config.estimator or ("vimco" if votes else "leave-one-out")
    chosen: dict[str, Any] = USUAL | {
        "encoder": encoder,
        "image_size": size,
        "grid": TILES_A_SIDE if config.tiles else usual_grid(encoder, size),
        "readout": READOUTS[config.attention],
        "tokenizer": amount.tokenizer,
        "no_repeat": amount.no_repeat,
        "max_words": amount.max_words,
        "min_count": 4 if amount.captions >= 1000 else 1,
        "estimator": estimator,
        "samples": 1,
        "shared_draws": amount.captions >= 5000 and not toy,
        "reinforce_weight": 1.0,
        "entropy_weight": 0.02,
        "discount": 0.0 if votes else 0.5,  # under votes, a cell changes no later word
        "expected_share": 0.0,
        "anneal": 0.0,
    }
    chosen |= _recipe(config, amount)
    if config.init and not config.reward:
        chosen |= _fine_tuning_recipe(amount)
    if config.attention == "hard":
        chosen |= find_estimator(estimator).defaults
    values = asdict(config) | chosen | given
    del values["trust"]
    if config.precision == "auto":
        values["precision"] = precision
    return Settings(**values)


def refuse_conflicts(settings: Settings) -> None:
    """Refuses settings that do not go together."""
    control = settings.attention in ("none", "random")
    if not control:
        find_window(settings.window)
        if find_score(settings.score).same_width and not settings.project_cells:
            raise CaptioningError(
                f"--score {settings.score} needs cells as wide as the state. Add --project-cells."
            )
    find_readout(settings.readout)
    if settings.max_words > MAX_WORDS:
        raise CaptioningError(
            f"The captions of {settings.data} run to about {settings.max_words:,} words, and the "
            f"limit is {MAX_WORDS:,}. Shorten them, or cut them with --max-words."
        )
    if settings.tiles and (settings.grid or 0) > MOST_TILES_A_SIDE:
        raise CaptioningError(
            f"--tiles encodes every cell as a picture, so --grid {settings.grid} is too many. "
            f"Give at most {MOST_TILES_A_SIDE}."
        )
    if settings.attention == "soft" and settings.readout in ("argmax", "sample"):
        raise CaptioningError(
            f"--readout {settings.readout} passes no gradient to the attention. Train hard, or "
            "give it to `captioning evaluate` afterwards."
        )
    if settings.intra and not settings.project_cells:
        raise CaptioningError("--intra works on projected cells. Add --project-cells.")
    if settings.intra and settings.hidden_size % settings.intra_heads:
        raise CaptioningError(
            f"--intra-heads {settings.intra_heads} does not divide the hidden size, "
            f"{settings.hidden_size}. Change one of them."
        )
    if settings.attention == "hard":
        estimator = find_estimator(settings.estimator)
        named = f"{flag('estimator')} {settings.estimator}"
        if estimator.needs_votes and not find_decoder(settings.decoder).scores_every_cell():
            raise CaptioningError(
                f"{named} tries many cells for each word, which only --decoder votes can do, with "
                "its own step. "
                "Choose that decoder, or --estimator leave-one-out."
            )
        if settings.samples < estimator.least_samples:
            raise CaptioningError(
                f"{named} compares its samples with each other, so --samples {settings.samples} "
                f"is too few. Give {estimator.least_samples} or more, or choose another estimator."
            )


OF_HARD = ("estimator", "entropy_weight", "entropy_decay", "expected_share", "anneal")
OF_LOOKING = (
    "sentinel",
    "score",
    "window",
    "readout",
    "doubly_stochastic",
    *Score.uses,
    *Window.uses,
)


def unused_settings(settings: Settings) -> dict[str, str]:
    """Each one's name, and the reason."""
    unused: dict[str, str] = {}

    def unless_used(names: tuple[str, ...], used: tuple[str, ...], part: str) -> None:
        reason = f"{flag(part)} {getattr(settings, part)} has no use for it"
        unused.update({name: reason for name in names if name not in used})

    if settings.attention in ("none", "random"):
        reason = f"the control {settings.attention} does not choose where to look"
        unused |= dict.fromkeys(OF_LOOKING, reason)
    else:
        unless_used(Score.uses, find_score(settings.score).uses, "score")
        unless_used(Window.uses, find_window(settings.window).uses, "window")
    if settings.attention != "soft":
        unused["focus"] = "it is for soft attention"
    if settings.attention == "hard":
        unless_used(Estimator.uses, find_estimator(settings.estimator).uses, "estimator")
        if settings.entropy_weight == 0:
            unused["entropy_decay"] = "--entropy-weight is 0"
    else:
        unused |= dict.fromkeys((*OF_HARD, *Estimator.uses), "it is for hard attention")
    if not settings.reward:
        unused |= dict.fromkeys(("reward_epochs", "reward_lr"), "it needs --reward")
    elif settings.init:
        reason = "with --init, --reward is the only stage, and has --reward-epochs and --reward-lr"
        unused |= dict.fromkeys(("epochs", "lr", "label_smoothing", "weight_decay"), reason)
    if not settings.intra:
        unused |= dict.fromkeys(("intra_score", "intra_heads"), "it needs --intra")
    return unused
