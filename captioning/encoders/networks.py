"""The networks that `--encoder` can name: timm's, torchvision's VGG-19, and the user's own."""

import functools
import logging
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from captioning.encoders.backbone import (
    Backbone,
    assign_weights,
    download_error,
    fetch_weights,
    misfit_error,
    read_weights,
)
from captioning.encoders.published import BUILT_IN
from captioning.system import devices, plugins
from captioning.system.errors import CaptioningError, needing_memory, one_line


class Wrapped(Backbone):
    """Makes a `Backbone` of any torch module that turns pictures into feature maps."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def load(self, file: Path | None) -> list[str]:
        return assign_weights(self.network, read_weights(file), file) if file else []

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)


class Timm(Wrapped):
    """A timm model's last features, with the preprocessing that it was trained on."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self.mean, self.deviation = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
        self.source, self.licence = map(network.pretrained_cfg.get, ("hf_hub_id", "license"))
        self._hides_maps = False

    def forward(self, images: Tensor) -> Tensor:
        maps = None if self._hides_maps else self.network.forward_features(images)
        # PiT gives its class tokens alone, and CrossViT and EfficientViM give lists.
        if not isinstance(maps, Tensor) or (maps.ndim == 3 and maps.shape[1] <= 2):
            if not hasattr(self.network, "forward_intermediates"):
                raise CaptioningError(
                    f"This timm gives no map of cells for {type(self.network).__name__}. Upgrade "
                    "timm, or choose another --encoder."
                )
            self._hides_maps = True
            options = {"norm": True, "intermediates_only": True}
            return self.network.forward_intermediates(images, 1, **options)[-1]
        if maps.ndim == 3:  # tokens, of which the class and register tokens come first
            side = math.isqrt(maps.shape[1] - getattr(self.network, "num_prefix_tokens", 0))
            return maps[:, -side * side :].mT.unflatten(2, (side, side))
        channels_last = maps.shape[1] == maps.shape[2] != maps.shape[3]
        return maps.permute(0, 3, 1, 2) if channels_last else maps

    def summarise(self, images: Tensor) -> Tensor:
        """A ViT's class token joined to its mean patch. For other networks, the mean cell."""
        if not getattr(self.network, "has_class_token", False):
            return super().summarise(images)
        tokens = self.network.forward_features(images)
        return torch.cat([tokens[:, 0], tokens[:, self.network.num_prefix_tokens :].mean(1)], -1)


def default_size(name: str) -> int:
    """The image size that an encoder takes unless --image-size is given."""
    if name in BUILT_IN:
        return BUILT_IN[name].image_size
    if plugins.is_plugin(name):
        return getattr(plugins.imported("--encoder", name), "image_size", Backbone.image_size)
    return _timm_config(name).input_size[-1]


def default_grid(name: str, size: int) -> int | None:
    """The rows and columns to which a built-in ViT's cells are pooled, if it has more."""
    vit = BUILT_IN.get(name)
    return vit.grid if vit and vit.patch and vit.grid and size // vit.patch > vit.grid else None


def build(name: str, size: int, file: Path | None) -> tuple[Backbone, list[str]]:
    """The network with its weights, and the names of those in `file` that it has no layer for."""
    if plugins.is_plugin(name):
        backbone = from_callable(plugins.imported("--encoder", name), f"--encoder {name}")
        return backbone, backbone.load(file)
    if name not in BUILT_IN:
        return _from_timm(name, size, file)
    published = BUILT_IN[name]
    file = file or fetch_weights(published.repository)
    backbone, spare = (_vgg19(file), []) if name == "vgg19" else _from_timm(name, size, file)
    backbone.source, backbone.licence = published.repository, published.licence
    return backbone, spare


def from_callable(make: Any, name: str) -> Backbone:
    """Calls a plug-in's class or function, and returns its network as a `Backbone`."""
    with devices.seeded(0):  # weights that are not loaded are the same each time
        network = make() if callable(make) and not isinstance(make, nn.Module) else None
    if not isinstance(network, nn.Module):
        raise CaptioningError(
            f"{name} does not build a network. Name a captioning.extend.Backbone, or a "
            "function that returns a torch module."
        )
    if isinstance(network, Backbone):
        return network
    is_timm = hasattr(network, "pretrained_cfg") and hasattr(network, "forward_features")
    return Timm(network) if is_timm else Wrapped(network)


def _vgg19(file: Path) -> Backbone:
    """The paper's encoder. It is torchvision's, as timm's VGG includes the last pooling layer."""
    from torchvision.models import vgg19

    with torch.device("meta"):
        layers = vgg19().features[:-1]
    assign_weights(nn.ModuleDict({"features": layers}), read_weights(file), file)
    return Wrapped(layers)


def _from_timm(name: str, size: int, file: Path | None) -> tuple[Backbone, list[str]]:
    """Builds a timm network. Returns it and the names of the weights in `file` that are unused."""
    published = BUILT_IN.get(name)
    architecture = published.architecture if published else name
    config, options = _timm_config(architecture), dict(published.options if published else {})
    # In CLIP's ResNets only the attention pooling is made for one size, and it is not used.
    is_clip = re.match(r"resnet\w+_clip", config.architecture or architecture)
    if config.fixed_input_size and not is_clip:
        options["img_size"] = size

    weights = read_weights(file) if file else {}  # here, so that timm never unpickles the file
    try:
        weights = published.convert(weights, size) if published else weights
        if file and not weights:  # timm would download its own
            raise ValueError("it has none of its weights")
        # Told of another number of classes, timm lets the file have any classifier or none.
        overlay = {"state_dict": _Uncopied(weights), "custom_load": False, "num_classes": 1}
        network = _create(
            architecture,
            **options,
            pretrained=True,
            pretrained_cfg_overlay=overlay if file else None,
        )
    except CaptioningError:
        raise
    except Exception as error:  # timm passes on torch's errors, and the hub's
        if file:
            raise misfit_error(file, name, one_line(error, 200)) from error
        if size != config.input_size[-1] and isinstance(error, RuntimeError):
            raise CaptioningError(
                f"--encoder {name} cannot take --image-size {size} ({one_line(error, 200)}). "
                "Leave that out."
            ) from error
        raise download_error(config.hf_hub_id or name, error) from error
    network.pretrained_cfg.pop("state_dict", None)  # a second copy of the weights
    for layer in network.modules():
        if is_clip and isinstance(layer, nn.AvgPool2d):
            layer.ceil_mode = True  # as in its shortcuts, or a map with an odd side would fail

    # timm allows weights to be missing. One that the file does not name may just have been renamed
    # on loading, so it counts as missing only if it still has its untrained value.
    state = network.state_dict()
    unnamed = [key for key in state if key not in weights and "num_batches_tracked" not in key]
    if file and unnamed:
        untrained = _create(architecture, **options).state_dict()
        missing = [key for key in unnamed if torch.equal(state[key], untrained[key])]
        if missing:
            raise misfit_error(file, name, f"it has no {missing[0]}")
    backbone = Timm(network)
    backbone.resizes_positions = True
    return backbone, _spare(network, weights)


class _Uncopied(dict[str, Tensor]):
    """Weights that survive timm's deep copies of a network's configuration without being copied."""

    def __deepcopy__(self, memo: object) -> "_Uncopied":
        return _Uncopied(self)


def _create(architecture: str, **options: Any) -> Any:
    """Calls `timm.create_model`, without its warning that lists every unused weight."""
    import timm

    logger = logging.getLogger("timm.models._builder")
    before, logger.disabled = logger.disabled, True
    try:
        with (
            devices.seeded(0),
            needing_memory("Close other programs, or give a smaller --encoder."),
        ):
            return timm.create_model(architecture, num_classes=0, **options)
    finally:
        logger.disabled = before


def _spare(network: Any, weights: dict[str, Tensor]) -> list[str]:
    """The names of weights for layers that the network lacks, as in a deeper network's file."""
    classifier = network.pretrained_cfg.get("classifier") or ()
    heads = [classifier] if isinstance(classifier, str) else classifier
    trunk = dict(network.named_children()).keys() - {head.partition(".")[0] for head in heads}
    layers = dict(network.named_modules())
    of_trunk = (key for key in weights if key.partition(".")[0] in trunk)
    return [key for key in of_trunk if key.rpartition(".")[0] not in layers]


@functools.cache
def _timm_config(name: str) -> Any:
    """timm's record of a network's input size, preprocessing and weights."""
    import timm

    if name.startswith(plugins.TIMM_HUB):
        repository = name.partition(":")[2]
        try:
            return timm.models.PretrainedCfg(**timm.models.load_model_config_from_hf(repository)[0])
        except Exception as error:  # the hub's, or a config.json that is not timm's
            raise CaptioningError(
                f"--encoder {name} could not be fetched as a timm model ({one_line(error)}). "
                "Check the name and the connection."
            ) from error
    if name.startswith("timm:"):
        raise CaptioningError(f"--encoder takes timm's names as they are. Give {name[5:]}.")
    try:
        config = timm.is_model(name) and timm.get_pretrained_cfg(name)
        if config:
            return config
    except RuntimeError:  # an unknown tag after the dot
        pass
    raise CaptioningError(
        f"--encoder cannot be {name!r}. Choose from: {', '.join(BUILT_IN)}; or give a name from "
        "timm.list_pretrained(), hf-hub:owner/name, or your own function as module:callable."
    )
