"""The networks that `--encoder` can name. Their code is torchvision's and timm's."""

import math
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.encoders import backbone
from captioning.encoders.backbone import Backbone
from captioning.system import plugins
from captioning.system.errors import CaptioningError


class Wrapped(Backbone):
    """Any module from pictures to maps."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def load(self, file: Path | None) -> list[str]:
        return backbone.assign(self.network, backbone.read(file), file) if file else []

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)


class Trunk(Wrapped):
    """One of torchvision's CNNs, up to its last pooling, with published weights."""

    signed = False

    def __init__(self, architecture: str, repository: str) -> None:
        from torchvision import models

        with torch.device("meta"):
            whole = models.get_model(architecture)
        layers = OrderedDict(list(whole.named_children())[:-2])
        if "features" in layers:  # VGG has its last pooling in here
            layers["features"] = layers["features"][:-1]
        super().__init__(nn.Sequential(layers))
        self.repository = repository

    def load(self, file: Path | None) -> list[str]:
        file = file or backbone.fetch(self.repository)
        # A detector's file has the trunk's weights under this prefix.
        found = {k.rpartition("conv_encoder.model.")[2]: x for k, x in backbone.read(file).items()}
        spare = backbone.assign(self.network, found, file)
        return [key for key in spare if key.partition(".")[0] in self.network._modules]


class Timm(Wrapped):
    """A timm model's last features, with the preprocessing that it was trained on."""

    def __init__(self, network: Any, loaded: bool = False) -> None:
        super().__init__(network)
        self.loaded = loaded
        self.mean, self.deviation = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]

    def load(self, file: Path | None) -> list[str]:
        if not self.loaded:
            return super().load(file)
        # timm has read the file, and passes over what is left of it.
        own, head = self.network.state_dict(), self.network.pretrained_cfg.get("classifier") or ()
        return [
            key
            for key in (backbone.read(file) if file else ())
            if key not in own
            and key.partition(".")[0] in self.network._modules
            and not key.startswith(head)
        ]

    def forward(self, images: Tensor) -> Tensor:
        maps = self.network.forward_features(images)
        if maps.ndim == 3:  # tokens, of which the class and register tokens come first
            side = math.isqrt(maps.shape[1] - getattr(self.network, "num_prefix_tokens", 0))
            return maps[:, -side * side :].mT.unflatten(2, (side, side))
        channels_last = maps.shape[1] == maps.shape[2] != maps.shape[3]
        return maps.permute(0, 3, 1, 2) if channels_last else maps


class Dinov2(Timm):
    """DINOv2's ViT-S/14 (Oquab et al. 2024). Its file has the names of `transformers`."""

    signed = True
    RENAMED = (
        (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
        (r"^embeddings\.position_embeddings", "pos_embed"),
        (r"^embeddings\.", ""),
        (r"^encoder\.layer", "blocks"),
        (r"attention\.attention", "attn"),
        (r"attention\.output\.dense", "attn.proj"),
        (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
        (r"^layernorm", "norm"),
    )

    def __init__(self, size: int) -> None:
        import timm

        with torch.device("meta"):
            super().__init__(timm.create_model("vit_small_patch14_dinov2", img_size=size))

    def load(self, file: Path | None) -> list[str]:
        file = file or backbone.fetch("facebook/dinov2-small")
        found = {}
        for key, tensor in backbone.read(file).items():
            for pattern, replacement in self.RENAMED:
                key = re.sub(pattern, replacement, key)
            found[key] = tensor
        for key in [key for key in found if ".attn.query." in key]:
            parts = [found.pop(key.replace("query", part)) for part in ("query", "key", "value")]
            found[key.replace("query", "qkv")] = torch.cat(parts)
        if "pos_embed" in found:
            found["pos_embed"] = self._resized(found["pos_embed"].float())
        return [key for key in backbone.assign(self.network, found, file) if key != "mask_token"]

    def _resized(self, positions: Tensor) -> Tensor:
        """For this image size, without antialiasing, as its authors do it and timm does not."""
        side = math.isqrt(positions.shape[1] - 1)
        square = positions[:, 1:].mT.unflatten(2, (side, side))
        square = F.interpolate(square, self.network.patch_embed.grid_size, mode="bicubic")
        return torch.cat([positions[:, :1], square.flatten(2).mT], dim=1)


BUILT_IN: dict[str, Callable[[int], Backbone]] = {
    "resnet18": lambda size: Trunk("resnet18", "timm/resnet18.a1_in1k"),
    "resnet50": lambda size: Trunk("resnet50", "timm/resnet50.a1_in1k"),
    "resnet50-detr": lambda size: Trunk("resnet50", "facebook/detr-resnet-50"),
    "vgg19": lambda size: Trunk("vgg19", "timm/vgg19.tv_in1k"),
    "dinov2-small": Dinov2,
}


def usual_size(name: str) -> int:
    """The pixels a side that an encoder takes, unless the user says otherwise."""
    if name in BUILT_IN:  # at 256, ResNet-50's attention is more often on the right object
        return 256 if name == "resnet50" else Backbone.image_size
    if plugins.is_plugin(name):
        return getattr(plugins.imported("--encoder", name), "image_size", Backbone.image_size)
    return _timm_card(name).input_size[-1]


def usual_grid(name: str, size: int) -> int | None:
    """DINOv2's cells are pooled: all of them would take four times the disk and the time."""
    return 8 if name == "dinov2-small" and size // 14 > 8 else None


def build(name: str, size: int, file: Path | None) -> Backbone:
    if name in BUILT_IN:
        return BUILT_IN[name](size)
    if plugins.is_plugin(name):
        return from_callable(plugins.imported("--encoder", name), f"--encoder {name}")
    return _from_timm(name, size, file)


def from_callable(make: Any, name: str) -> Backbone:
    with torch.random.fork_rng(devices=[]):  # weights that are not loaded are the same each time
        torch.default_generator.manual_seed(0)
        network = make() if callable(make) and not isinstance(make, nn.Module) else None
    if not isinstance(network, nn.Module):
        raise CaptioningError(
            f"{name} does not build a network. Name a captioning.extend.Backbone, or a "
            "function of no arguments that returns a torch module."
        )
    if isinstance(network, Backbone):
        return network
    is_timm = hasattr(network, "pretrained_cfg") and hasattr(network, "forward_features")
    return Timm(network) if is_timm else Wrapped(network)


def _timm_card(name: str) -> Any:
    import timm

    try:
        if card := timm.is_model(name) and timm.get_pretrained_cfg(name):
            return card
    except RuntimeError:  # an unknown tag after the dot
        pass
    raise CaptioningError(
        f"--encoder cannot be {name!r}. Choose from: {', '.join(BUILT_IN)}; or give a name from "
        "timm.list_pretrained(), or a function of your own as package.module:callable."
    )


def _from_timm(name: str, size: int, file: Path | None) -> Backbone:
    import timm

    card = _timm_card(name)
    options: dict[str, Any] = {"img_size": size} if card.fixed_input_size else {}
    if file:  # read here, so that timm never unpickles it
        options["pretrained_cfg_overlay"] = {
            "state_dict": backbone.read(file),
            "custom_load": False,
        }
    try:
        return Timm(timm.create_model(name, pretrained=True, num_classes=0, **options), True)
    except Exception as error:  # timm passes on torch's errors, and the hub's
        if not file:
            raise backbone.unreachable(card.hf_hub_id or name, error) from error
        cause = " ".join(str(error).split())[:200]
        raise CaptioningError(f"{file} does not fit {name} ({cause}). {backbone.REMEDY}") from error
