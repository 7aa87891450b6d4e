"""The checks that every built-in part passes, for a part of your own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from captioning.config.settings import Attention, Settings
from captioning.data.vocabulary import END, PAD, START
from captioning.encoders import networks
from captioning.encoders.backbone import Backbone, layer_norm
from captioning.encoders.encoder import Grid
from captioning.model import build_decoder
from captioning.model.attention.readouts import Readout
from captioning.model.attention.scores import Score, Sizes
from captioning.model.attention.windows import Window
from captioning.model.decoder import AttentionOutput, Decoder
from captioning.model.generate import beam_search
from captioning.model.teacher_forcing import pad
from captioning.system import devices, plugins
from captioning.system.errors import CaptioningError
from captioning.training.batches import Batch
from captioning.training.estimators import Estimator
from captioning.training.objective import Objective

GRID, WIDTH, WORDS = Grid(3, 4, 6, layer_norm), 8, 9
CELLS = GRID.rows * GRID.columns
CAPTIONS = [[[4, 5, END], [6, 7, 8, 4, END]], [[5, END]], [[8, 8, 6, END], [7, END], [4, 6, END]]]
PARTS = Decoder, Score, Window, Readout, Estimator


def check(part: Callable[..., Any] | str) -> list[str]:
    """Try a decoder, score, window, read-out, estimator or encoder on a tiny model.

    `part` is the class, or its name as module:Class. Returns the names of the checks that it
    passed. The first that fails raises a `CaptioningError`, which says what was expected.
    """
    return _check(plugins.imported("check", part) if isinstance(part, str) else part)


def check_plugins(settings: Settings) -> None:
    """Before a run: raises if one of its plug-ins fails a check."""
    for name in filter(plugins.is_plugin, dict.fromkeys([*settings.parts, settings.estimator])):
        own = name in (settings.decoder, settings.encoder)
        _check(plugins.imported("check", name), settings if own else None)


def _check(part: Any, settings: Settings | None = None) -> list[str]:
    """A decoder or an encoder is tried with a run's `settings`, if they are given."""
    passed = []
    with devices.seeded(0):
        if not (isinstance(part, type) and issubclass(part, PARTS)):
            with _checking(part, "encoding", _check_encoder.__doc__):
                _check_encoder(part, settings)
            return ["encoding"]
        for variant, chosen in _variants(part, settings).items():
            with _checking(part, f"building, {variant}", "it takes its base's arguments"):
                trial = _Trial(part, chosen)
            for name, step in trial.steps().items():
                with _checking(part, name := f"{name}, {variant}", step.__doc__):
                    step()
                passed.append(name)
    return passed


def _variants(part: Any, settings: Settings | None) -> dict[str, Settings]:
    """The models that `part` is tried in."""
    tiny = settings or Settings(hidden_size=WIDTH, embedding_size=WIDTH, attention_size=WIDTH // 2)
    losses: dict[str, Any] = {"estimator": "reinforce", "samples": 1, "anneal": 0, "focus": 0}
    tiny = replace(tiny, **losses, expected_share=0, readout="expected", dropout=0, cell_dropout=0)
    if issubclass(part, Decoder):
        kinds: list[Attention] = ["soft", "hard"]
        return {f"with {kind} attention": replace(tiny, attention=kind) for kind in kinds}
    if issubclass(part, Estimator):
        tiny = replace(tiny, attention="hard")
    needs_votes = getattr(part, "needs_votes", False) or getattr(part, "mixes_words", False)
    decoders = ["votes"] if needs_votes else ["votes", "xu"]
    return {f"under {name}": replace(tiny, decoder=name) for name in decoders}


@contextmanager
def _checking(part: Any, name: str, expected: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a part under test may raise anything
        raise CaptioningError(
            f"{getattr(part, '__name__', part)} fails the check of {name}: {error}\n"
            f"Expected: {' '.join(str(expected).split())}"
        ) from error


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


class _Trial:
    """A tiny model in double precision, with `part` in its place."""

    def __init__(self, part: Any, settings: Settings) -> None:
        build = part if issubclass(part, Decoder) else build_decoder
        self.decoder, self.query_size = build(settings, WORDS, GRID), settings.hidden_size
        self.objective = Objective(self.decoder, settings)
        if issubclass(part, Score):
            self.decoder.score = part(Sizes(WIDTH, WIDTH, settings.attention_size, CELLS))
        elif issubclass(part, Window):
            self.decoder.window = part(WIDTH, GRID.rows, GRID.columns, settings.window_radius)
        elif issubclass(part, Readout):
            self.objective.readout = part()
        elif issubclass(part, Estimator):
            self.objective.estimator = part(replace(settings, **part.defaults))
        # A decoder is free to leave the shared score unused.
        self.must_learn = () if build is part else ("decoder.score", "decoder.window", "estimator")
        self.surrogate = getattr(part, "surrogate_gradient", False)
        self.objective.double().eval()
        self.features = torch.randn(len(CAPTIONS), CELLS, GRID.depth, dtype=torch.float64)
        self.tokens = pad(CAPTIONS)

    def steps(self) -> dict[str, Callable[[], None]]:
        steps = {
            "shapes": self.shapes,
            "step": self.step,
            "padding": self.padding,
            "gradients": self.gradients,
        }
        if self.objective.estimator is None and not self.draws():
            steps |= {"neighbours": self.neighbours, "beam against replay": self.replay}
        return steps

    def loss(self, tokens: Tensor, seed: int = 0) -> Tensor:
        torch.default_generator.manual_seed(seed)
        buffers = {name: x.clone() for name, x in self.objective.named_buffers()}
        batch = Batch(self.features, tokens, int((tokens != PAD).sum()))
        return torch.func.functional_call(self.objective, buffers, (batch,)).total

    def draws(self) -> bool:
        """Whether the part uses chance, so that two passes cannot be compared."""
        try:
            return bool(self.loss(self.tokens, 1) != self.loss(self.tokens, 2))
        except Exception:  # the check of shapes will report it
            return False

    def shapes(self) -> None:
        """logits and weights of (B, N, L), with weights that add up to 1."""
        query, position = torch.randn(3, 2, self.query_size).double(), torch.arange(2).expand(3, 2)
        keys = self.decoder.prepare(self.features).keys
        logits = self.decoder.score(query, keys)
        _require(logits.shape == (3, 2, CELLS), f"the score gives {tuple(logits.shape)}")
        logits = logits + self.decoder.window(query, position)
        _require(logits.shape == (3, 2, CELLS), f"with the window it is {tuple(logits.shape)}")
        readout = self.objective.readout
        _require(not isinstance(readout, nn.Module), "a read-out cannot be a torch module")
        pick = readout(logits.log_softmax(-1), position)
        _require(pick.weights.shape == logits.shape, f"the weights are {tuple(pick.weights.shape)}")
        _require(pick.log_prob.shape == (3, 2), f"log_prob is {tuple(pick.log_prob.shape)}")
        _require(torch.allclose(pick.weights.sum(-1), query.new_ones(3, 2)), "the sum is not 1")

    def step(self) -> None:
        """a state of (B, N, ...) tensors in tuples, lists or dicts, logits of (B, N, V), an
        `AttentionOutput` whose weights add up to 1, and a finite loss."""
        readout, word = self.objective.readout, torch.full((3, 2), START)
        memory = self.decoder.prepare_for(readout, self.features)
        first, position = self.decoder.start(memory, 2), torch.zeros_like(word)
        state, logits, attention = self.decoder.step(memory, first, word, position, readout)
        for leaf in tree_leaves((first, state)):
            if isinstance(leaf, Tensor):
                _require(leaf.shape[:2] == (3, 2), f"the state has a tensor of {tuple(leaf.shape)}")
            else:
                _require(isinstance(leaf, int | float | None), f"the state has a {type(leaf)}")
        _require(logits.shape == (3, 2, WORDS), f"the logits are {tuple(logits.shape)}")
        _require(isinstance(attention, AttentionOutput), f"the attention is a {type(attention)}")
        _require(attention.weights.shape == (3, 2, memory.values.shape[1]), "a cell is missing")
        assert_close(attention.weights.sum(-1), torch.ones(3, 2).double())
        _require(self.loss(self.tokens).isfinite(), "the loss is not finite")

    def padding(self) -> None:
        """the same loss when the captions are padded further."""
        padded = F.pad(self.tokens, (0, 5))
        assert_close(self.loss(padded), self.loss(self.tokens))

    def gradients(self) -> None:
        """a finite gradient that reaches the attention, and is the slope of a smooth loss. A part
        whose gradient is something else on purpose sets `surrogate_gradient = True`."""
        parameters = {k: x for k, x in self.objective.named_parameters() if x.requires_grad}
        found = torch.autograd.grad(
            self.loss(self.tokens), list(parameters.values()), materialize_grads=True
        )
        trace = self.decoder(self.features, self.tokens, self.objective.readout)
        one_hot = bool(((trace.weights > 1e-9).sum(-1) <= 1).all())
        for name, gradient in zip(parameters, found, strict=True):
            _require(gradient.isfinite().all(), f"that of {name} is not finite")
            if name.startswith(self.must_learn) and not one_hot:
                _require(gradient.any(), f"{name} gets none")
        if self.objective.estimator is None and not (one_hot or self.surrogate):
            direction = [torch.randn_like(gradient) for gradient in found]
            slope = sum((g * d).sum() for g, d in zip(found, direction, strict=True))
            ends = []
            for move in (1e-7, -2e-7, 1e-7):  # out, across, and back
                for parameter, d in zip(parameters.values(), direction, strict=True):
                    parameter.data += move * d
                ends.append(self.loss(self.tokens))
            assert_close(slope, (ends[0] - ends[1]) / 2e-7, rtol=1e-4, atol=1e-4)

    def neighbours(self) -> None:
        """the same result for a caption alone as among other images and captions."""
        readout = self.objective.readout
        together = self.decoder(self.features, self.tokens, readout)
        alone = self.decoder(self.features[2:], self.tokens[2:, 2:], readout)
        assert_close(alone.log_prob[0, 0], together.log_prob[2, 2])

    def replay(self) -> None:
        """the same maps and probabilities from beam search as from teacher forcing."""
        readout = self.objective.readout
        found = beam_search(self.decoder, self.features, readout, 3, 6, 0.5).trace
        assert_close(found, self.decoder(self.features, found.tokens, readout))


@torch.no_grad()
def _check_encoder(make: Any, settings: Settings | None) -> None:
    """finite maps of (B, D, rows, columns), which depend on their own picture alone."""
    backbone = networks.from_callable(make, "the encoder").eval()
    backbone.load(Path(settings.encoder_weights) if settings and settings.encoder_weights else None)
    size = settings.image_size if settings else getattr(make, "image_size", backbone.image_size)
    images = backbone.preprocess(torch.rand(2, 3, size, size))
    maps = backbone(images)
    _require(maps.ndim == 4 and len(maps) == 2, f"it gives {tuple(maps.shape)}")
    _require(maps.half().isfinite().all(), "its features are not finite in half precision")
    assert_close(backbone(images[1:])[0], maps[1], rtol=1e-3, atol=1e-3)
    if backbone.signed is None:
        backbone.signed = bool(maps.min() != 0)
    cells = backbone.normalise(maps.flatten(2).mT)
    _require(cells.isfinite().all(), "its normalised cells are not finite")
    rooted = type(backbone).normalise is Backbone.normalise and not backbone.signed
    _require(not rooted or maps.min() >= 0, "it has negative features, so it must be `signed`")
