"""The base class of an encoder's network, and how its weights are fetched and read."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.system import files
from captioning.system.console import log
from captioning.system.errors import CaptioningError, one_line


class Backbone(nn.Module):
    """An encoder's network, which maps pictures (B, 3, S, S) to cells (B, D, rows, columns).

    Its constructor gets only the keyword arguments of `--encoder "module:Name(key=value)"`.
    """

    image_size = 224  # unless --image-size is given
    mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
    signed: bool | None = None  # whether a feature can be negative; None finds out by a trial
    resizes_positions = False  # whether loading resizes its position embeddings
    source: str | None = None  # where its weights are published
    licence: str | None = None  # of those weights, as an SPDX name in lower case

    def load(self, file: Path | None) -> list[str]:
        """Loads --encoder-weights. Returns the names of any weights that it has no layer for."""
        return assign_weights(self, read_weights(file), file) if file else []

    def preprocess(self, images: Tensor) -> Tensor:
        """Converts RGB between 0 and 1, (B, 3, S, S), to the input of `forward`."""
        from torchvision.transforms.v2.functional import normalize

        return normalize(images, list(self.mean), list(self.deviation))

    def summarise(self, images: Tensor) -> Tensor:
        """Returns one vector (B, D) for each preprocessed picture: under --tiles, a tile's cell."""
        return self(images).mean((2, 3))

    def normalise(self, cells: Tensor) -> Tensor:
        """Rescales cached cells (B, L, D) before the decoder reads them."""
        return layer_norm(cells) if self.signed else root(cells)


def layer_norm(cells: Tensor) -> Tensor:
    return F.layer_norm(cells, cells.shape[-1:])


def root(cells: Tensor) -> Tensor:
    """Square roots, scaled to a root mean square of 1. This suits sparse features after a ReLU."""
    scale = 1 / (cells.mean(-1, keepdim=True) + 1e-6)
    return (cells * scale).clamp(min=1e-30).sqrt()  # the clamp gives a zero no gradient


WEIGHTS_FILE = "model.safetensors"
WEIGHTS_REMEDY = (
    "Give --encoder-weights a .safetensors or .pth file of the network that --encoder names."
)


def fetch_weights(repository: str) -> Path:
    """Returns the path of a Hub repository's weights, downloading them the first time."""
    cached = huggingface_hub.try_to_load_from_cache(repository, WEIGHTS_FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        size = huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE, dry_run=True).file_size
        log.info(
            "Fetching the encoder's weights, %s, from huggingface.co/%s. They are kept for later.",
            *(files.format_bytes(size) if size else "of unknown size", repository),
        )
        return Path(huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE))
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        raise download_error(repository, error) from error


def download_error(repository: str, error: Exception) -> CaptioningError:
    return CaptioningError(
        f"The pretrained weights of {repository} could not be fetched from huggingface.co "
        f"({one_line(error)}). Check the connection, or get them another way and pass the file "
        "with --encoder-weights."
    )


def misfit_error(file: Path, encoder: str, cause: str) -> CaptioningError:
    return CaptioningError(
        f"{file} does not fit {encoder} ({cause}). Give --encoder the name of the network that "
        "these weights are from."
    )


def read_weights(path: Path) -> dict[str, Tensor]:
    """Reads a weights file, or the weights inside a training script's checkpoint.

    As in timm, a moving average of the weights is preferred if the checkpoint has one.
    """
    try:
        if path.suffix == ".safetensors":
            found: Any = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # the script's flags
                found = torch.load(path, map_location="cpu", weights_only=True)
        inner = (found.get(key) for key in ("state_dict_ema", "model_ema", "state_dict", "model"))
        found = dict(next((x for x in inner if isinstance(x, Mapping)), found))
        for prefix in ("module.", "_orig_mod.", "module."):  # DDP and torch.compile, in any order
            if all(key.startswith(prefix) for key in found):
                found = {key.removeprefix(prefix): tensor for key, tensor in found.items()}
        return found
    except FileNotFoundError as error:
        raise CaptioningError(f"{path} does not exist. {WEIGHTS_REMEDY}") from error
    except Exception as error:  # on a foreign file, torch.load raises nearly anything
        raise CaptioningError(
            f"{path} is damaged, or holds no weights. {WEIGHTS_REMEDY}"
        ) from error


def assign_weights(network: nn.Module, found: Mapping[str, Tensor], origin: Path) -> list[str]:
    """Loads `found` into `network`, which may be on the meta device. Returns the unused names."""
    state = {}
    for key, blank in network.state_dict().items():
        if key.endswith("num_batches_tracked"):  # some files lack this unused counter
            state[key] = torch.tensor(0)
        elif key in found and getattr(found[key], "shape", None) == blank.shape:
            state[key] = found[key].to(blank.dtype)
        else:
            raise misfit_error(origin, "the encoder", f"see its {key}")
    network.load_state_dict(state, assign=True)
    return [key for key in found if key not in state]
