"""The checks that every built-in part passes, for a part of your own."""

import copy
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
from captioning.model.attention.readouts import Readout, Sample
from captioning.model.attention.scores import Score, Sizes
from captioning.model.attention.windows import Window
from captioning.model.decoder import AttentionOutput, Decoder
from captioning.model.generate import beam_search
from captioning.model.teacher_forcing import Trace, pad
from captioning.system import devices, plugins
from captioning.system.console import log
from captioning.system.errors import CaptioningError
from captioning.training.batches import Batch
from captioning.training.estimators import Estimator, Forcing
from captioning.training.loss_terms import LossTerm
from captioning.training.objective import Objective

GRID, WIDTH, WORDS = Grid(3, 4, 6, layer_norm), 8, 9
CELLS = GRID.rows * GRID.columns
CAPTIONS = [[[4, 5, END], [6, 7, 8, 4, END]], [[5, END]], [[8, 8, 6, END], [7, END], [4, 6, END]]]
PARTS = Decoder, Score, Window, Readout, Estimator, LossTerm


def check(part: Callable[..., Any] | str) -> list[str]:
    """Tries a decoder, score, window, read-out, estimator, loss term or encoder on a tiny model.

    `part` is the class, or its name as module:Class or module:Class(key=value). Returns the names
    of the checks that it passed. The first to fail raises a `CaptioningError`, which says what was
    expected.
    """
    return _check(plugins.imported("check", part) if isinstance(part, str) else part)


def check_plugins(settings: Settings) -> None:
    """Raises if a plug-in of a new run fails a check. Loss terms wait for `check_on_data`."""
    for name in filter(plugins.is_plugin, dict.fromkeys([*settings.parts, settings.estimator])):
        needs_settings = name in (settings.decoder, settings.encoder)
        _check(plugins.imported("check", name), settings if needs_settings else None)


def check_on_data(objective: Objective, batch: Batch) -> None:
    """Raises if a user's loss term fails a check on a real batch, whose ids it may look up."""
    settings = objective.settings
    own_terms = list(objective.terms.values())[len(objective.terms) - len(settings.loss) :]
    with devices.in_eval_mode(objective), devices.seeded(0, batch.features.device):
        for term in own_terms:
            trial = _TermTrial(term, objective, batch)
            _run_checks(type(term), trial.steps(), "on the training data")
            trial.warn_if_idle()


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
            passed += _run_checks(part, trial.steps(), variant)
    return passed


def _run_checks(part: Any, steps: dict[str, Callable[[], None]], variant: str) -> list[str]:
    """Each step's docstring says what is expected of the part."""
    for name, step in steps.items():
        with _checking(part, f"{name}, {variant}", step.__doc__):
            step()
    return [f"{name}, {variant}" for name in steps]


def _variants(part: Any, settings: Settings | None) -> dict[str, Settings]:
    """The models that `part` is tried in."""
    tiny = settings or Settings(hidden_size=WIDTH, embedding_size=WIDTH, attention_size=WIDTH // 2)
    losses: dict[str, Any] = {"estimator": "reinforce", "samples": 1, "anneal": 0, "focus": 0}
    tiny = replace(tiny, **losses, expected_share=0, readout="expected", dropout=0, cell_dropout=0)
    tiny = replace(tiny, loss=(), precision="fp32")
    if issubclass(part, Decoder | LossTerm):
        kinds: list[Attention] = ["soft", "hard"]
        return {f"with {kind} attention": replace(tiny, attention=kind) for kind in kinds}
    if issubclass(part, Estimator):
        tiny = replace(tiny, attention="hard")
    needs_every_cell = getattr(part, "needs_votes", False) or getattr(part, "mixes_words", False)
    decoders = ["votes"] if needs_every_cell else ["votes", "xu"]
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
        elif issubclass(part, LossTerm):
            self.objective.terms["own"] = part(settings)
        # A decoder is free to leave the shared score unused.
        self.must_learn = () if build is part else ("decoder.score", "decoder.window", "estimator")
        self.surrogate = getattr(part, "surrogate_gradient", False)
        self.objective.double().eval()
        self.features = torch.randn(len(CAPTIONS), CELLS, GRID.depth, dtype=torch.float64)
        self.tokens = pad(CAPTIONS)

    def steps(self) -> dict[str, Callable[[], None]]:
        if "own" in self.objective.terms:
            batch = Batch(self.features, self.tokens, int((self.tokens != PAD).sum()), range(3))
            return _TermTrial(self.objective.terms["own"], self.objective, batch).steps()
        steps = {
            "shapes": self.shapes,
            "step": self.step,
            "hidden": self.hidden,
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
        if attention.hidden is not None:
            shape = tuple(attention.hidden.shape)
            _require(shape == (3, 2, self.query_size), f"hidden is {shape}, and not (B, N, H)")
        _require(self.loss(self.tokens).isfinite(), "the loss is not finite")

    def hidden(self) -> None:
        """`hidden` is the state before the word's cell is read, and so does not depend on it."""
        memory, word = self.decoder.prepare(self.features), torch.full((3, 8), START)
        arguments = memory, self.decoder.start(memory, 8), word, torch.zeros_like(word), Sample()
        hidden = self.decoder.step(*arguments)[2].hidden
        if hidden is not None and not self.draws_when_soft():
            assert_close(hidden, hidden[:, :1].expand_as(hidden))

    def draws_when_soft(self) -> bool:
        """Whether the decoder itself uses chance, apart from sampling cells."""
        first, second = (self.decoder(self.features, self.tokens).log_prob for _ in range(2))
        return not torch.equal(first, second)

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
        replayed = self.decoder(self.features, found.tokens, readout)
        assert_close(found, replayed._replace(hidden=None))


class _TermTrial:
    """A loss term, tried on the traces that an objective makes of one batch."""

    def __init__(self, term: LossTerm, objective: Objective, batch: Batch) -> None:
        self.term, self.objective, self.batch = term, objective, batch
        self.trace = objective.decoder(batch.features, batch.tokens, objective.readout)
        self.sampled = None
        if objective.estimator:  # a copy, as a pass may move its baseline
            forcing = Forcing(objective.decoder, batch.features, batch.tokens)
            self.sampled = copy.deepcopy(objective.estimator)(forcing).trace

    def steps(self) -> dict[str, Callable[[], None]]:
        steps = {"value": self.value, "padding": self.padding, "sum": self.sum}
        return steps | {"gradients": self.gradients}

    def call(self, trace: Trace, batch: Batch, seed: int = 0) -> Tensor:
        """Calls the term, and leaves its buffers as they were."""
        buffers = {name: x.clone() for name, x in self.term.named_buffers()}
        with devices.seeded(seed, batch.features.device):
            return torch.func.functional_call(self.term, buffers, (trace, batch))

    def value(self) -> None:
        """one finite number, as a tensor. Under hard attention, N counts each caption's samples."""
        for trace in filter(None, (self.trace, self.sampled)):
            value = self.call(trace, self.batch)
            _require(isinstance(value, Tensor), f"it returns a {type(value).__name__}")
            _require(value.ndim == 0, f"it returns a tensor of {tuple(value.shape)}")
            _require(value.isfinite(), f"it returns {value.item()}")

    def padding(self) -> None:
        """the same value when the captions are padded further. Count only where trace.mask is."""
        value = self.call(self.trace, self.batch)
        if value == self.call(self.trace, self.batch, seed=1):  # or else it uses chance
            trace = self.trace.map(lambda x: F.pad(x, (0, 0) * (x.ndim - 3) + (0, 5)))
            batch = self.batch._replace(tokens=F.pad(self.batch.tokens, (0, 5)))
            assert_close(self.call(trace, batch), value, rtol=1e-3, atol=1e-6)

    def sum(self) -> None:
        """a sum over the tokens, since the loss is divided by their number afterwards. Multiply a
        mean by trace.mask.sum()."""
        features, tokens, count, ids = self.batch
        twice = Batch(features.repeat(2, 1, 1), tokens.repeat(2, 1, 1), 2 * count, [*ids, *ids])
        value = self.call(self.trace, self.batch)
        doubled = self.call(self.trace.map(lambda x: torch.cat([x, x])), twice)
        unchanged = value != 0 and torch.isclose(doubled, value, rtol=1e-3, atol=0)
        _require(not unchanged, "it stays the same when the batch is doubled")

    def gradients(self) -> None:
        """a finite gradient, also where the padding is."""
        value = self.call(self.trace, self.batch)
        if value.requires_grad:
            parameters = {k: x for k, x in self.objective.named_parameters() if x.requires_grad}
            found = torch.autograd.grad(value, list(parameters.values()), materialize_grads=True)
            for name, gradient in zip(parameters, found, strict=True):
                _require(gradient.isfinite().all(), f"that of {name} is not finite")

    def warn_if_idle(self) -> None:
        value = self.call(self.sampled or self.trace, self.batch)
        if value != 0 and not value.requires_grad:
            log.warning(
                "%s has no gradient, so it is logged but trains nothing. Where a cell is sampled, "
                "trace.weights is one-hot; trace.log_alpha.exp() is the distribution.",
                type(self.term).__name__,
            )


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
