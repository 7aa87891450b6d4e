"""Teacher forcing: running any decoder along given captions, with little work on padding."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_map_only

from captioning.data.vocabulary import PAD, START
from captioning.model.attention.readouts import Readout
from captioning.system.devices import autocasting

if TYPE_CHECKING:
    from captioning.model.decoder import Decoder, Memory

LEAST_FILLED = 0.6  # share of the caption slots, below which images are repeated instead


class Trace(NamedTuple):
    """Captions, with all that went into each word. Values outside the mask are zero.

    With a sentinel, the L cells are followed by one more entry: looking nowhere.
    """

    tokens: Tensor  # (B, N, T), the end token included
    mask: Tensor  # (B, N, T)
    log_prob: Tensor  # (B, N, T), of each token
    mean_log_prob: Tensor  # (B, N, T), over the vocabulary, for label smoothing
    log_alpha: Tensor  # (B, N, T, L), the attention distribution
    weights: Tensor  # (B, N, T, L), what was read
    log_pick: Tensor  # (B, N, T), the log-probability of the cell that was picked
    gate: Tensor  # (B, N, T)

    @property
    def entropy(self) -> Tensor:
        """(B, N, T), of the attention, in nats."""
        return -(self.log_alpha.exp() * self.log_alpha).sum(-1)

    def masked(self) -> "Trace":
        """With everything outside the mask set to zero."""
        masks = {3: ~self.mask, 4: ~self.mask[..., None]}
        return Trace(*(x.masked_fill(masks[x.ndim], 0) for x in self))


def teacher_force(
    decoder: "Decoder", memory: "Memory", packing: "Packing", readout: Readout
) -> Trace:
    """Calls `decoder.step` once for each word, on the captions that have not ended."""
    memory = packing.spread(memory)
    state = decoder.start(memory, packing.slots.shape[1])
    steps = []
    for t, previous in enumerate(packing.split(packing.previous)):
        images, captions = previous.shape
        memory, state = leading(memory, images), leading(state, images, captions)
        position = torch.full_like(previous, t)
        state, logits, attention = decoder.step(memory, state, previous, position, readout)
        targets = packing.slots[:images, :captions, t]
        steps.append((*target_log_probs(logits, targets), *attention[1:]))
    return packing.trace(*map(packing.join, zip(*steps, strict=True)))


def target_log_probs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the mean log-probability over the vocabulary."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    blocks = 8 if logits.is_cpu else 1  # so that the backward pass needs less memory
    target, total = [], []
    for block, wanted in zip(logits.chunk(blocks), targets.chunk(blocks), strict=True):
        log_probs = block.log_softmax(-1, dtype=dtype)
        target.append(log_probs.gather(-1, wanted[..., None])[..., 0])
        total.append(log_probs.sum(-1))
    return torch.cat(target), torch.cat(total) / logits.shape[-1]


def leading(tree: Any, *sizes: int) -> Any:
    """Every tensor of `tree`, with its leading axes cut to `sizes`."""
    index = tuple(map(slice, sizes))
    return tree_map_only(
        Tensor, lambda x: x if x.shape[: len(sizes)] == sizes else x[index].contiguous(), tree
    )


def pad(captions: Sequence[Sequence[Sequence[int] | np.ndarray]]) -> Tensor:
    """Each image's captions, as one (B, N, T) tensor."""
    longest = max(len(caption) for image in captions for caption in image)
    tokens = np.full((len(captions), max(map(len, captions)), longest), PAD)
    for b, image in enumerate(captions):
        for n, caption in enumerate(image):
            tokens[b, n, : len(caption)] = caption
    return torch.from_numpy(tokens)


class Packing:
    """Where the words of `tokens` (B, N, T) lie in each of three layouts.

    - In the loop, word t has a rectangle: the first images and caption slots, as many as hold
      all captions that still have a word. A batch sorted longest first fills them best.
    - Rows are the real words alone, in the loop's order.
    - By image, (B, M), each image has its own words side by side, and then filler.

    Where many images have fewer than N captions, a CPU would spend much of its time on empty
    slots. Each caption then counts as an image of its own, and `spread` repeats the memory to fit.

    The tokens come on the CPU, where these shapes are worked out without waiting for a GPU.
    In bf16 on a CPU, filler rounds them up, since oneDNN compiles code for each new shape.
    """

    def __init__(self, tokens: Tensor, device: torch.device, copies: int = 1) -> None:
        """Each caption gets `copies` adjacent slots, which stay adjacent in every layout."""
        tokens = tokens.repeat_interleave(copies, dim=1)
        places = torch.arange(tokens.numel()).view_as(tokens)  # in `tokens`, flattened
        lengths = (tokens[:, ::copies] != PAD).sum(-1)
        counts = lengths.count_nonzero(1)  # of each image's captions
        self._sources: Tensor | None = None
        if device.type == "cpu" and counts.float().mean() < LEAST_FILLED * counts.max():
            kept = lengths.flatten().argsort(descending=True, stable=True)[: counts.sum()]
            places = places.view(-1, copies, tokens.shape[2])[kept]
            self._sources = places[:, 0, 0] // tokens[0].numel()
        slots = tokens.flatten()[places]
        mask = slots != PAD

        grain = 32 * copies if device.type == "cpu" and autocasting(device) else 1
        self._rectangles: list[tuple[int, int]] = []
        for live in mask.unbind(-1):
            if len(where := live.nonzero()):
                last_image, last_slot = where.amax(0).tolist()
                images = min(_rounded(last_image + 1, 4 if grain > 1 else 1), len(slots))
                self._rectangles.append((images, last_slot + 1))
        index = torch.arange(mask.numel()).view_as(mask)  # in `slots`, flattened
        looped = torch.cat(
            [index[:b, :n, t].flatten() for t, (b, n) in enumerate(self._rectangles)]
        )
        real = mask.flatten()[looped].nonzero()[:, 0]
        rows = looped[real]

        image = rows // mask[0].numel()
        turn = F.one_hot(image).cumsum(0).gather(1, image[:, None])[:, 0] - 1  # within its image
        width = _rounded(int(turn.max()) + 1, max(grain // 8, 1))
        by_image = torch.zeros(len(slots), width, dtype=torch.int64)
        by_image[image, turn] = torch.arange(len(rows))

        def filled(x: Tensor) -> Tensor:
            return F.pad(x, (0, _rounded(len(x), grain) - len(x)), value=int(x[0])).to(device)

        self.tokens, self.slots = tokens.to(device), slots.to(device)
        self.previous = filled(F.pad(slots, (1, -1), value=START).flatten()[looped])
        self.targets = filled(slots.flatten()[rows])
        self.positions = filled(rows % tokens.shape[-1])
        in_tokens = places.flatten()[rows]
        self.images = filled(in_tokens // tokens[0].numel())  # each row's, in `tokens`
        self._real, self._from_images = filled(real), filled(image * width + turn)
        self._rows, self._lengths = rows, mask.sum(-1).flatten()  # on the CPU
        self._by_image = by_image.to(device)
        self._places = in_tokens.to(device)

    def spread(self, memory: Any) -> Any:
        """With an entry for each image of `slots`."""
        if (sources := self._sources) is None:
            return memory
        return tree_map_only(Tensor, lambda x: x.index_select(0, sources), memory)

    def split(self, looped: Tensor) -> list[Tensor]:
        """What goes with `previous`, as one (b, n, ...) for each word."""
        sizes = [b * n for b, n in self._rectangles]
        *pieces, _filler = looped.split([*sizes, len(looped) - sum(sizes)])
        return [x.unflatten(0, shape) for x, shape in zip(pieces, self._rectangles, strict=True)]

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        """One (b, n, ...) for each word, as rows."""
        return self.real(torch.cat([piece.flatten(0, 1) for piece in pieces]))

    def real(self, looped: Tensor) -> Tensor:
        """What goes with `previous`, as rows."""
        return looped.index_select(0, self._real)

    def by_image(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._by_image.flatten()).unflatten(0, self._by_image.shape)

    def from_images(self, by_image: Tensor) -> Tensor:
        return by_image.flatten(0, 1).index_select(0, self._from_images)

    def through(self, rnn: Callable[[PackedSequence], PackedSequence], rows: Tensor) -> Tensor:
        """Rows through a recurrent layer, which gets a sequence for each slot."""
        numbers = torch.full((self.slots.numel(),), -1)  # an empty slot gets one word of filler
        numbers[self._rows] = torch.arange(len(self._rows))
        numbers = numbers.view(len(self._lengths), -1)
        order = pack_padded_sequence(numbers, self._lengths.clamp(min=1), True, False)
        back = order.data.argsort()[-len(self._rows) :]
        back = F.pad(back, (0, len(rows) - len(back))).to(rows.device)
        order = order.to(rows.device)  # type: ignore[arg-type]
        words = order._replace(data=rows.index_select(0, order.data.clamp(min=0)))
        return rnn(words).data.index_select(0, back)

    def padded(self, rows: Tensor) -> Tensor:
        """Rows in the shape of `tokens`, with zeros for the padding."""
        blank = rows.new_zeros(self.tokens.numel(), *rows.shape[1:])
        blank.index_copy_(0, self._places, rows[: len(self._places)])
        return blank.unflatten(0, self.tokens.shape)

    def trace(self, *rows: Tensor) -> Trace:
        """From the rows of a trace's fields, from `log_prob` on."""
        return Trace(self.tokens, self.tokens != PAD, *map(self.padded, rows))


def _rounded(size: int, grain: int) -> int:
    return size + -size % grain
