"""What an encoder's network has to say about itself."""

from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from captioning.model.encoders import weights


class Backbone(nn.Module):
    """Maps pictures (B, 3, S, S) to cells (B, D, rows, columns). It is built with no arguments."""

    image_size = 224  # unless --image-size is given
    mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
    signed: bool | None = None  # whether a feature can be negative; at None, a trial tells

    def load(self, file: Path | None) -> list[str]:
        """Take the weights of --encoder-weights. Returns the names of any that were left over."""
        return weights.assign(self, weights.read(file), file) if file else []

    def preprocess(self, images: Tensor) -> Tensor:
        """From RGB between 0 and 1, (B, 3, S, S), to what `forward` takes."""
        mean, deviation = (images.new_tensor(x)[:, None, None] for x in (self.mean, self.deviation))
        return (images - mean) / deviation

    def normalise(self, cells: Tensor) -> Tensor:
        """Evens out cached cells (B, L, D), on their way into the decoder."""
        return layer_norm(cells) if self.signed else root(cells)


def layer_norm(cells: Tensor) -> Tensor:
    return F.layer_norm(cells, cells.shape[-1:])


def root(cells: Tensor) -> Tensor:
    """The square root at unit RMS, for the sparse features that follow a ReLU."""
    scale = 1 / (cells.mean(-1, keepdim=True) + 1e-6)
    return (cells * scale + 1e-30).sqrt()  # the constant keeps the derivative at zero finite
