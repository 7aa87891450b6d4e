"""Padded captions as rows with next to no padding, and back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from captioning.data.vocabulary import PAD, START
from captioning.system.devices import autocasting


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

    The tokens come on the CPU, where these shapes are worked out without waiting for a GPU.
    Under autocast a little filler rounds them up, since bf16 code is compiled for each new shape.
    """

    def __init__(self, tokens: Tensor, device: torch.device, copies: int = 1) -> None:
        """Each caption gets `copies` adjacent slots, which stay adjacent in every layout."""
        tokens = tokens.repeat_interleave(copies, dim=1)
        grain = 32 * copies if autocasting(device) else 1
        mask = tokens != PAD
        places = torch.arange(mask.numel()).view_as(mask)
        self.rectangles: list[tuple[int, int]] = []
        for live in mask.unbind(-1):
            if len(where := live.nonzero()):
                last_image, last_slot = where.amax(0).tolist()
                images = min(_rounded(last_image + 1, 4 if grain > 1 else 1), len(tokens))
                self.rectangles.append((images, last_slot + 1))
        looped = torch.cat(
            [places[:b, :n, t].flatten() for t, (b, n) in enumerate(self.rectangles)]
        )
        real = mask.flatten()[looped].nonzero()[:, 0]
        rows = looped[real]

        image = rows // mask[0].numel()
        turn = F.one_hot(image).cumsum(0).gather(1, image[:, None])[:, 0] - 1  # within its image
        by_image = torch.zeros(
            len(tokens), _rounded(int(turn.max()) + 1, max(grain // 8, 1)), dtype=torch.int64
        )
        by_image[image, turn] = torch.arange(len(rows))

        def filled(x: Tensor) -> Tensor:
            return F.pad(x, (0, _rounded(len(x), grain) - len(x))).to(device)

        self.tokens = tokens.to(device)
        self.previous = filled(F.pad(tokens, (1, -1), value=START).flatten()[looped])
        self.targets = filled(tokens.flatten()[rows])
        self.positions = filled(rows % tokens.shape[-1])
        self._real, self._from_images = filled(real), filled(image * by_image.shape[1] + turn)
        self._rows, self._by_image = rows.to(device), by_image.to(device)

    def split(self, looped: Tensor) -> list[Tensor]:
        """What goes with `previous`, as one (b, n, ...) for each word."""
        sizes = [b * n for b, n in self.rectangles]
        *pieces, _filler = looped.split([*sizes, len(looped) - sum(sizes)])
        return [x.unflatten(0, shape) for x, shape in zip(pieces, self.rectangles, strict=True)]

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

    def padded(self, rows: Tensor) -> Tensor:
        """Rows as (B, N, T, ...), with zeros for the padding."""
        blank = rows.new_zeros(self.tokens.numel(), *rows.shape[1:])
        blank.index_copy_(0, self._rows, rows[: len(self._rows)])
        return blank.unflatten(0, self.tokens.shape)


def _rounded(size: int, grain: int) -> int:
    return size + -size % grain
