"""The networks that `--encoder` can name. Their code is torchvision's and timm's."""

import functools
import math
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from captioning.encoders.backbone import (
    WEIGHTS_REMEDY,
    Backbone,
    assign_weights,
    fetch_weights,
    read_weights,
    unreachable,
)
from captioning.system import devices, hub, plugins
from captioning.system.errors import CaptioningError


class Wrapped(Backbone):
    """Any module from pictures to maps."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def load(self, file: Path | None) -> list[str]:
        return assign_weights(self.network, read_weights(file), file) if file else []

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
        self.licence = "bsd-3-clause" if architecture == "vgg19" else "apache-2.0"
        self.source = repository

    def load(self, file: Path | None) -> list[str]:
        file = file or fetch_weights(str(self.source))
        # A detector's file has the trunk's weights under this prefix.
        found = {k.rpartition("conv_encoder.model.")[2]: x for k, x in read_weights(file).items()}
        spare = assign_weights(self.network, found, file)
        return [key for key in spare if key.partition(".")[0] in self.network._modules]


class Timm(Wrapped):
    """A timm model's last features, with the preprocessing that it was trained on."""

    def __init__(self, network: Any, loaded: bool = False) -> None:
        super().__init__(network)
        self.loaded, self._hides_maps = loaded, False
        self.resizes_positions |= loaded
        self.mean, self.deviation = network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
        self.source, self.licence = map(network.pretrained_cfg.get, ("hf_hub_id", "license"))

    def load(self, file: Path | None) -> list[str]:
        if not self.loaded:
            return super().load(file)
        # timm has read the file, and passes over what is left of it.
        layers = dict(self.network.named_modules())
        head = self.network.pretrained_cfg.get("classifier") or ()
        heads = {name.partition(".")[0] for name in ([head] if isinstance(head, str) else head)}
        trunk = self.network._modules.keys() - heads
        keys = read_weights(file) if file else ()
        return [
            k for k in keys if k.partition(".")[0] in trunk and k.rpartition(".")[0] not in layers
        ]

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
        """A ViT's class token beside its mean patch, or else the mean cell."""
        if not getattr(self.network, "has_class_token", False):
            return super().summarise(images)
        tokens = self.network.forward_features(images)
        return torch.cat([tokens[:, 0], tokens[:, self.network.num_prefix_tokens :].mean(1)], -1)


class Published(Timm):
    """One of timm's networks, with the weights in a repository that may name them otherwise."""

    signed = resizes_positions = True
    RENAMED: tuple[tuple[str, str], ...] = ()  # from the file's names to timm's

    def __init__(self, architecture: str, repository: str, **options: Any) -> None:
        import timm

        with torch.device("meta"):
            super().__init__(timm.create_model(architecture, num_classes=0, **options))
        self.source, self.licence = repository, "apache-2.0"

    def load(self, file: Path | None) -> list[str]:
        file = file or fetch_weights(str(self.source))
        spare = assign_weights(self.network, self.converted(read_weights(file)), file)
        blocks = ("blocks.", "stages.")  # the rest is a classifier, or a text tower
        return [key for key in spare if key.startswith(blocks)]

    def converted(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        found = {}
        for key, tensor in weights.items():
            for pattern, replacement in self.RENAMED:
                key = re.sub(pattern, replacement, key)
            found[key] = tensor
        for key in [key for key in found if ".attn.query." in key]:  # timm has one layer for all
            parts = [found.pop(key.replace("query", part)) for part in ("query", "key", "value")]
            found[key.replace("query", "qkv")] = torch.cat(parts)
        return found


class Siglip(Published):
    """The image tower of SigLIP's ViT-B/16 (Zhai et al. 2023), without its pooling."""

    RENAMED = (
        (r"^vision_model\.embeddings\.patch_embedding", "patch_embed.proj"),
        (r"^vision_model\.embeddings\.position_embedding\.weight", "pos_embed"),
        (r"^vision_model\.encoder\.layers", "blocks"),
        (r"^vision_model\.post_layernorm", "norm"),
        (r"self_attn\.q_proj", "attn.query"),
        (r"self_attn\.k_proj", "attn.key"),
        (r"self_attn\.v_proj", "attn.value"),
        (r"self_attn\.out_proj", "attn.proj"),
        (r"layer_norm(\d)", r"norm\1"),
    )

    def __init__(self, size: int) -> None:
        names = "vit_base_patch16_siglip_224", "google/siglip-base-patch16-224"
        super().__init__(*names, img_size=size, act_layer="gelu_tanh", global_pool="")

    def converted(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        found = super().converted(weights)
        if "pos_embed" in found:
            grid = self.network.patch_embed.grid_size
            found["pos_embed"] = _resized(found["pos_embed"].float()[None], grid)
        return found


class Dinov2(Published):
    """DINOv2's ViT-S/14 or ViT-B/14 (Oquab et al. 2024)."""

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

    def __init__(self, scale: str, size: int) -> None:
        super().__init__(f"vit_{scale}_patch14_dinov2", f"facebook/dinov2-{scale}", img_size=size)

    def converted(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        found = super().converted(weights)
        if "pos_embed" in found:  # the class token's comes first
            positions, grid = found["pos_embed"].float(), self.network.patch_embed.grid_size
            found["pos_embed"] = torch.cat([positions[:, :1], _resized(positions[:, 1:], grid)], 1)
        return found


def _resized(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """Position vectors (1, side^2, D) for another grid, without timm's antialiasing."""
    side = math.isqrt(positions.shape[1])
    square = positions.mT.unflatten(2, (side, side))
    return F.interpolate(square, grid, mode="bicubic").flatten(2).mT


BUILT_IN: dict[str, Callable[[int], Backbone]] = {
    "resnet18": lambda size: Trunk("resnet18", "timm/resnet18.a1_in1k"),
    "resnet50": lambda size: Trunk("resnet50", "timm/resnet50.a1_in1k"),
    "resnet50-detr": lambda size: Trunk("resnet50", "facebook/detr-resnet-50"),
    "vgg19": lambda size: Trunk("vgg19", "timm/vgg19.tv_in1k"),
    "convnext-tiny": lambda size: Published("convnext_tiny", "timm/convnext_tiny.fb_in22k"),
    "dinov2-small": lambda size: Dinov2("small", size),
    "dinov2-base": lambda size: Dinov2("base", size),
    "siglip-base": Siglip,
}
POOLED = {"dinov2-small": (14, 8), "dinov2-base": (14, 8), "siglip-base": (16, 7)}  # patch, grid


def usual_size(name: str) -> int:
    """The pixels a side that an encoder takes, unless the user says otherwise."""
    if name in BUILT_IN:  # at 256, ResNet-50's attention is more often on the right object
        return 256 if name == "resnet50" else Backbone.image_size
    if plugins.is_plugin(name):
        return getattr(plugins.imported("--encoder", name), "image_size", Backbone.image_size)
    return _timm_card(name).input_size[-1]


def usual_grid(name: str, size: int) -> int | None:
    """A ViT's cells are pooled: all of them would take four times the disk and the time."""
    patch, grid = POOLED.get(name, (size, 1))
    return grid if size // patch > grid else None


def build(name: str, size: int, file: Path | None) -> Backbone:
    if name in BUILT_IN:
        return BUILT_IN[name](size)
    if plugins.is_plugin(name):
        return from_callable(plugins.imported("--encoder", name), f"--encoder {name}")
    with devices.seeded(0):
        return _from_timm(name, size, file)


def from_callable(make: Any, name: str) -> Backbone:
    with devices.seeded(0):  # weights that are not loaded are the same each time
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


@functools.cache
def _timm_card(name: str) -> Any:
    import timm

    if name.startswith(plugins.TIMM_HUB):
        repository = name.partition(":")[2]
        try:
            return timm.models.PretrainedCfg(**timm.models.load_model_config_from_hf(repository)[0])
        except Exception as error:  # the hub's, or a config.json that is not timm's
            raise CaptioningError(
                f"--encoder {name} could not be fetched as a timm model ({hub.cause_of(error)}). "
                "Check the name and the connection."
            ) from error
    if name.startswith("timm:"):
        raise CaptioningError(f"--encoder takes timm's names as they are. Give {name[5:]}.")
    try:
        if card := timm.is_model(name) and timm.get_pretrained_cfg(name):
            return card
    except RuntimeError:  # an unknown tag after the dot
        pass
    raise CaptioningError(
        f"--encoder cannot be {name!r}. Choose from: {', '.join(BUILT_IN)}; or give a name from "
        "timm.list_pretrained(), hf-hub:owner/name, or your own function as module:callable."
    )


def _from_timm(name: str, size: int, file: Path | None) -> Backbone:
    import timm

    card = _timm_card(name)
    # In CLIP's ResNets only the pooling is made for one size, and it is not used.
    sized = card.fixed_input_size and not re.match(r"resnet\w+_clip", card.architecture or name)
    options: dict[str, Any] = {"img_size": size} if sized else {}

    def created() -> Any:
        if file:  # read here, so that timm never unpickles it
            overlay = {"state_dict": read_weights(file), "custom_load": False}
            options["pretrained_cfg_overlay"] = overlay
        return timm.create_model(name, pretrained=True, num_classes=0, **options)

    try:
        network = created()
        if file:  # timm loads loosely. What the file lacks stays random, so it differs each time
            again = created().state_dict()
            for key, tensor in network.state_dict().items():
                if not torch.equal(tensor, again[key]):
                    raise ValueError(f"it has no {key}")
        return Timm(network, True)
    except CaptioningError:
        raise
    except Exception as error:  # timm passes on torch's errors, and the hub's
        cause = " ".join(str(error).split())[:200]
        if not file and size != card.input_size[-1] and isinstance(error, RuntimeError):
            raise CaptioningError(
                f"--encoder {name} cannot take --image-size {size} ({cause}). Leave that out."
            ) from error
        if not file:
            raise unreachable(card.hf_hub_id or name, error) from error
        raise CaptioningError(f"{file} does not fit {name} ({cause}). {WEIGHTS_REMEDY}") from error
