"""Fetching and reading an encoder's weights."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from captioning.console import log
from captioning.errors import CaptioningError

FILE = "model.safetensors"
REMEDY = "Give --encoder-weights a .safetensors or .pth file of the network that --encoder names."


def fetch(repository: str) -> Path:
    import huggingface_hub

    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, FILE), str):
        return Path(cached)
    log.info("Fetching the encoder's weights from huggingface.co/%s", repository)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, FILE))
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        raise unreachable(repository, error) from error


def unreachable(repository: str, error: Exception) -> CaptioningError:
    cause = str(error).strip().partition("\n")[0]
    return CaptioningError(
        f"The pretrained weights of {repository} could not be fetched from huggingface.co "
        f"({cause}). Check the connection, or get them another way and pass the file with "
        "--encoder-weights."
    )


def read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except FileNotFoundError as error:
        raise CaptioningError(f"{path} does not exist. {REMEDY}") from error
    except Exception as error:  # on a foreign file, torch.load raises nearly anything
        raise CaptioningError(f"{path} is damaged, or holds no weights. {REMEDY}") from error


def assign(network: nn.Module, found: Mapping[str, Tensor], origin: Path) -> list[str]:
    """Fill `network`, which may be on the meta device. Returns the names that it had no use for."""
    state = {}
    for key, blank in network.state_dict().items():
        if key.endswith("num_batches_tracked"):  # older files lack this unused counter
            state[key] = torch.tensor(0)
        elif key in found and getattr(found[key], "shape", None) == blank.shape:
            state[key] = found[key].to(blank.dtype)
        else:
            raise CaptioningError(f"{origin} does not fit the encoder: see its {key}. {REMEDY}")
    network.load_state_dict(state, assign=True)
    return [key for key in found if key not in state]
