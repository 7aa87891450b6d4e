"""Which pixels a word depends on, measured through the encoder and the decoder together.

Captum explains one output for each call, and occludes by a sliding window. Here all the words of
a caption share their forward passes, and what is occluded is each cell's own box.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from captioning.config.settings import whole_number
from captioning.encoders.encoder import Encoder
from captioning.encoders.tiles import pixel_spans
from captioning.model.attention.readouts import Argmax, Expected, GivenMaps, Readout
from captioning.model.decoder import Decoder
from captioning.model.teacher_forcing import teacher_force
from captioning.system import devices
from captioning.system.console import log
from captioning.system.errors import CaptioningError

Method = Literal["gradient", "occlusion", "integrated-gradients"]
METHODS: tuple[Method, ...] = get_args(Method)
GREY = 128 / 255  # a level that an 8-bit picture can hold exactly
STEPS, MOST_HALVINGS = 32, 400  # of integrated gradients
FAINT = 0.002  # below this contrast, the steps are evenly spaced and not logarithmic
# The error allowed in their sum: this share of the word's gain, but at least so many nats.
TOLERANCE, LEAST_ERROR = 0.05, 0.00005


class Words(NamedTuple):
    """One caption's words under each of B inputs. With a sentinel, L is the cells plus one."""

    log_prob: Tensor  # (B, T)
    weights: Tensor  # (B, T, L), what was read
    alpha: Tensor  # (B, T, L), the attention distribution


class BoxMasks:
    """Boxes (..., 4) as masks on a square picture, each the product of its rows and columns."""

    def __init__(self, boxes: np.ndarray, image: Tensor) -> None:
        spans = pixel_spans(boxes.reshape(-1, 4), image.shape[-1])
        self.down, self.across = (torch.from_numpy(span).to(image) for span in spans)
        self.areas = (self.down.sum(1) * self.across.sum(1)).clamp(min=1)  # in pixels

    def __len__(self) -> int:
        return len(self.down)

    def inside(self, boxes: slice | Tensor) -> Tensor:
        """(n, S, S): whether each pixel is in each of these boxes."""
        return self.down[boxes, :, None] * self.across[boxes, None, :] > 0

    def sums(self, pixels: Tensor) -> Tensor:
        """(..., S, S) -> (..., L)."""
        return (self.down @ pixels * self.across).sum(-1)

    def spread(self, amounts: Tensor) -> Tensor:
        """(W, L) -> (W, S, S), with each amount spread evenly over its box."""
        return (self.down.T * (amounts / self.areas)[:, None]) @ self.across


@dataclass(frozen=True)
class Probe:
    """A model teacher-forced on one caption, to be run on changed pictures or features."""

    encoder: Encoder
    decoder: Decoder
    tokens: Sequence[int]
    readout: Readout
    visible: Tensor | None = None

    def holding(self, weights: Tensor) -> "Probe":
        """Returns a probe that reads `weights`, (B or 1, T, L), instead of its own attention."""
        return replace(self, readout=GivenMaps(weights, self.readout))

    def on_features(self, features: Tensor, first: Tensor | None = None) -> Words:
        """Runs the decoder on (B, rows, columns, D). If given, `first` makes its first state."""
        decoder = self.decoder
        tokens = torch.tensor(self.tokens).expand(len(features), 1, -1)
        with devices.autocast(features.device, self.encoder.precision):
            memory = decoder.prepare_for(self.readout, features, self.visible)
            origin = memory if first is None else decoder.prepare(first, self.visible)
            state = decoder.start(origin, 1)
            trace = teacher_force(decoder.step, memory, state, tokens, self.readout)
        return Words(trace.log_prob[:, 0], trace.weights[:, 0], trace.log_alpha[:, 0].exp())

    @torch.no_grad()
    def greyed(self, image: Tensor, masks: Iterable[Tensor]) -> Tensor:
        """Log-probabilities (B, T), with `image` grey where each mask is true.

        The masks come in batches of (n, S, S).
        """
        parts = (part for batch in masks for part in batch.split(self.encoder.batch_size))
        features = [self.encoder(image.masked_fill(part[:, None], GREY)) for part in parts]
        return self.on_features(torch.cat(features)).log_prob

    def gradients(self, images: Tensor, words: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The words' log-probabilities (B, W), and their gradients (B, W, 3, S, S)."""
        with torch.enable_grad():
            images = images.detach().requires_grad_()
            log_probs = self.on_features(self.encoder(images)).log_prob[:, list(words)]
            found = [
                torch.autograd.grad(word, images, retain_graph=True, materialize_grads=True)[0]
                for word in log_probs.sum(0)
            ]
        return log_probs.detach(), torch.stack(found, dim=1)

    def saliency(self, image: Tensor, words: Sequence[int]) -> Tensor:
        """(W, S, S): the gradient's length at each pixel (Simonyan et al. 2014)."""
        return self.gradients(image, words)[1][0].norm(dim=1)

    def integrated_gradients(
        self, image: Tensor, words: Sequence[int], boxes: BoxMasks, steps: int = STEPS
    ) -> Tensor:
        """Integrated gradients (W, L) from a grey picture (Sundararajan et al. 2017).

        An encoder recognises a picture at a hundredth of its contrast, so the `steps` of the
        trapezoid rule are evenly spaced in the logarithm of the contrast. The least accurate steps
        are then halved, until each word's attributions add up to its gain.
        """
        probe = self
        if self.encoder.precision != "fp32":  # bf16 would round faint pictures away
            probe = replace(self, encoder=copy.deepcopy(self.encoder).float())
            probe.encoder.precision = "fp32"

        def along(places: Tensor, words: list[int]) -> list[Tensor]:
            """Log-probabilities (n, W), and their slopes in all (n, W) and by box (n, W, L)."""
            parts = []
            for place in places.split(self.encoder.batch_size):
                rate = FAINT * place.exp()[:, None, None, None]  # of the contrast
                values, found = probe.gradients(GREY + (rate - FAINT) * (image - GREY), words)
                slopes = rate * (found * (image - GREY)).sum(2)
                parts.append((values, slopes.sum((2, 3)), boxes.sums(slopes)))
            return [torch.cat(column) for column in zip(*parts, strict=True)]

        places = torch.linspace(0, math.log1p(1 / FAINT), steps + 1).to(image)
        left, done = list(words), dict[int, Tensor]()
        known = along(places, left)
        while True:
            values, slopes, by_box = known
            errors = places.diff()[:, None] * (slopes[:-1] + slopes[1:]) / 2 - values.diff(dim=0)
            errors /= (TOLERANCE * (values[-1] - values[0]).abs()).clamp(min=LEAST_ERROR)
            done |= dict(zip(left, torch.trapezoid(by_box, places, dim=0), strict=True))
            going = errors.sum(0).abs() > 1
            if not going.any() or len(places) > steps + MOST_HALVINGS:
                break
            left = [word for word, goes in zip(left, going, strict=True) if goes]
            worst = errors[:, going].abs().amax(1).topk(min(4, len(errors))).indices
            new = (places[worst] + places[worst + 1]) / 2
            places, order = torch.cat([places, new]).sort()
            pairs = zip(known, along(new, left), strict=True)
            known = [torch.cat([old[:, going], more])[order] for old, more in pairs]
        if going.any():
            log.warning("The integrated gradients of %d words do not add up yet.", going.sum())
        return torch.stack([done[word] for word in words])

    def occlusion(self, image: Tensor, boxes: BoxMasks) -> Tensor:
        """(T, L): the nats that each word loses when each box is grey."""
        size = self.encoder.batch_size
        masks = (boxes.inside(slice(n, n + size)) for n in range(0, len(boxes), size))
        whole = self.greyed(image, [torch.zeros_like(image[:, 0], dtype=torch.bool)])
        return (whole - self.greyed(image, masks)).T

    def steadied(self, own: Words) -> tuple["Probe", "Probe"]:
        """Returns two probes for changed pictures: one for forward passes, and one for gradients.

        A gradient cannot see a hard model jump to another cell, so the second always reads the
        cells in `own`. The first may choose again, unless the cells were sampled: new samples would
        then add more noise than the change itself.
        """
        if not (own.weights.amax(-1) == 1).all() or isinstance(self.readout, Expected):
            return self, self
        held = self.holding(own.weights)
        chosen_by = self.readout.otherwise if isinstance(self.readout, GivenMaps) else self.readout
        return (self if isinstance(chosen_by, Argmax) else held), held

    @torch.no_grad()
    def attribute(
        self, image: Tensor, words: Sequence[int], method: str, steps: int = STEPS
    ) -> np.ndarray:
        """Attributes `words` to the cells of a picture (1, 3, S, S). Returns (W, rows, columns)."""
        if method not in METHODS:
            raise CaptioningError(
                f"The method cannot be {method!r}. Choose from: {', '.join(METHODS)}."
            )
        steps, boxes = whole_number("steps", steps), BoxMasks(self.encoder.boxes, image)
        free, held = self.steadied(self.on_features(self.encoder(image)))
        if method == "occlusion":
            found = free.occlusion(image, boxes)[list(words)]
        elif method == "gradient":
            found = boxes.sums(held.saliency(image, words)) / boxes.areas
        else:
            found = held.integrated_gradients(image, words, boxes, steps)
        return found.unflatten(1, self.encoder.shape[:2]).cpu().numpy()
