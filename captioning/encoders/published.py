"""The built-in encoders: where their weights are, and how they are renamed for timm."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Renames = tuple[tuple[str, str], ...]  # regular expressions; a weight renamed to "" is dropped

# Batch norms' counters are not used, and some files lack them, so they must not change the digest.
COUNTERS: Renames = ((r".*num_batches_tracked", ""),)
CLIP: Renames = ((r"^head\..*", ""),)
DETR: Renames = ((r".*conv_encoder\.model\.", ""), (r"^(model\.|class_labels|bbox_).*", ""))
DINOV2: Renames = (
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.(mask_token)?", ""),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
)
SIGLIP: Renames = (
    (r"^(text_model|logit_|vision_model\.head|attn_pool).*", ""),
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


@dataclass(frozen=True)
class Published:
    """Where a built-in encoder comes from, and how to build it with timm."""

    architecture: str  # timm's name
    repository: str  # on the Hugging Face Hub
    renames: Renames = ()
    licence: str = "apache-2.0"
    image_size: int = 224
    patch: int | None = None  # the side of a ViT's patch, in pixels
    grid: int | None = None  # a ViT's cells are pooled to this many a side, to save disk and time
    options: dict[str, Any] = field(default_factory=dict)  # for timm.create_model

    def convert(self, weights: dict[str, Tensor], size: int) -> dict[str, Tensor]:
        """Renames and reshapes a file's weights for timm's network at `size` pixels."""
        found = {}
        for key, tensor in weights.items():
            for pattern, replacement in COUNTERS + self.renames:
                key = re.sub(pattern, replacement, key)
            if key:
                found[key] = tensor
        for key in [key for key in found if ".attn.query." in key]:  # timm has one layer for all
            parts = [found.pop(key.replace("query", part)) for part in ("query", "key", "value")]
            found[key.replace("query", "qkv")] = torch.cat(parts)
        if self.patch and "pos_embed" in found:
            found["pos_embed"] = _resize_positions(found["pos_embed"], size // self.patch)
        return found


def _resize_positions(table: Tensor, side: int) -> Tensor:
    """Resizes position embeddings to `side` patches as transformers does, without antialiasing."""
    table = table.float().reshape(1, -1, table.shape[-1])
    before = math.isqrt(table.shape[1])
    class_token, patches = table.tensor_split([-(before**2)], dim=1)  # SigLIP's first is empty
    patches = F.interpolate(patches.mT.unflatten(2, (before, before)), side, mode="bicubic")
    return torch.cat([class_token, patches.flatten(2).mT], dim=1)


BUILT_IN = {
    # "gap" is the trunk without CLIP's attention pooling, which is made for one picture size.
    "clip-resnet50": Published("resnet50_clip_gap", "timm/resnet50_clip.openai", CLIP, "mit"),
    "convnext-tiny": Published("convnext_tiny", "timm/convnext_tiny.fb_in22k"),
    "resnet18": Published("resnet18", "timm/resnet18.a1_in1k"),
    # At 256 pixels, its attention is more often on the right object.
    "resnet50": Published("resnet50", "timm/resnet50.a1_in1k", DETR, image_size=256),
    "resnet50-detr": Published("resnet50", "facebook/detr-resnet-50", DETR),
    "vgg19": Published("vgg19", "timm/vgg19.tv_in1k", licence="bsd-3-clause"),
    "dinov2-small": Published(
        "vit_small_patch14_dinov2", "facebook/dinov2-small", DINOV2, patch=14, grid=8
    ),
    "dinov2-base": Published(
        "vit_base_patch14_dinov2", "facebook/dinov2-base", DINOV2, patch=14, grid=8
    ),
    "siglip-base": Published(
        "vit_base_patch16_siglip_224",
        "google/siglip-base-patch16-224",
        SIGLIP,
        patch=16,
        grid=7,
        options={"act_layer": "gelu_tanh", "global_pool": ""},
    ),
}
