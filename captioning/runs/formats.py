"""The formats of a run's files, and all handling of those that earlier releases wrote.

    1    The xu decoder alone, in fp32.
    2    Adds settings, and keeps an estimator's state under its own name.
    3    The LSTM is torch's, so its weights have torch's names and shapes.
    4    Adds the optimiser muon. It and ConvNeXt are defaults, in place of AdamW and ResNet-50.
         The best preset has SigLIP in place of DINOv2.
    5    Tiles have a recipe of their own, and the faithful preset has ConvNeXt in place of DINOv2.
    6    Adds the training photographs' fingerprints, stops between sentences, and signs on numbers.
         The tokenizer spaces is now called segmented. An encoder's digest leaves out its positions.

A setting that older files lack has a default in `Settings` that gives their behaviour.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from captioning.config.options import (
    ADAMW,
    BEST,
    BEST_OF_VERSION_3,
    FAITHFUL,
    FAITHFUL_OF_VERSION_4,
    Config,
    Tokenizer,
)
from captioning.config.settings import Settings
from captioning.data.tokenizers import tokenize
from captioning.system import files, plugins
from captioning.system.errors import CaptioningError

FORMAT_VERSION = 6
MARK = "show-attend-tell"  # the key of our header in a safetensors file
VERSION_1 = {"decoder": "xu", "grid": None, "precision": "fp32", "decay_everything": True}
READOUTS_OF_VERSION_1 = {"hard": "argmax", "random": "sample"}
# Version 1 left these out of a default folder's name, as they were its defaults.
UNNAMED_IN_VERSION_1 = {"estimator": "leave-one-out", "discount": 0.5, "image_size": 224}
BUILT_IN_CNNS = ("resnet18", "resnet50", "resnet50-detr", "vgg19", "convnext-tiny")
COCO_CREDIT = (
    "COCO (Lin et al. 2014): the captions are CC BY 4.0, and each photograph has its own Flickr "
    "licence."
)
DEMO_CREDIT = (  # the demo models of version 2 had no place for it in their files
    f"{COCO_CREDIT} Flickr8k (Hodosh, Young and Hockenmaier 2013): published for research; the "
    "photographs belong to their Flickr owners. Use the model for research and teaching."
)


def write_record(path: Path, content: Mapping[str, Any], indent: int | None = 1) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **content}, indent)


def read_record(path: Path) -> dict[str, Any]:
    return _checked(files.read_json(path), path)


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    files.write_bytes(path, serialise(kind, tensors, header))


def serialise(kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bytes:
    metadata = {MARK: json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **header})}
    content = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(content, metadata)


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A safetensors file holds numbers and text alone, so opening one runs no code."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = _checked(json.loads((file.metadata() or {}).get(MARK, "null")), path)
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, ValueError) as error:
        raise CaptioningError(
            f"{path} is cut short, or is not a show-attend-tell {kind} ({error}). "
            "Copy the file again, or train anew in another folder."
        ) from error
    if header.get("kind") != kind:
        raise CaptioningError(f"{path} is not a {kind}. Give the run's folder instead.")
    if header["format_version"] == 1 and "objective.baseline" in tensors:
        tensors["objective.estimator.baseline"] = tensors.pop("objective.baseline")
    if header["format_version"] < 3:
        _merge_lstm(tensors, "objective.decoder." if kind == "checkpoint" else "decoder.")
    return tensors, header


def parse_settings(record: Mapping[str, Any], path: Path) -> Settings:
    """From a run's config.json, or a model file's header."""
    try:
        given = dict(record["config"])
        if record["format_version"] == 1:
            readout = READOUTS_OF_VERSION_1.get(given["attention"], "expected")
            given |= VERSION_1 | {"readout": readout}
        if record["format_version"] < 6:
            given["keep_copies"] = True
            given |= {"tokenizer": "segmented"} if given.get("tokenizer") == "spaces" else {}
        if _is_demo_of_version_2(record):
            given.setdefault("credit", DEMO_CREDIT)
        settings = Settings(**given)
        settings.as_config()  # which checks each value
    except (KeyError, TypeError, ValueError, CaptioningError) as error:
        raise CaptioningError(
            f"The settings in {path} are damaged ({error}). Restore the file."
        ) from error
    return settings


def with_released_defaults(config: Config, version: int, images: int | None = None) -> Config:
    """`config` as the release that wrote format `version` read it, where defaults differ now.

    So the same command still continues an old run, and the rest of its comparison. Defaults that
    depend on the data are filled in only if the number of training `images` is given.
    """
    if version < 4 and not config.image_size and BEST.items() <= vars(config).items():
        config = replace(config, **BEST_OF_VERSION_3)
    then: dict[str, Any] = {}
    if version < 6:
        config, then = replace(config, keep_copies=True), {"max_words": 20}
    if version < 4 and images:
        then |= {"optimizer": "adamw"}
    if version < 3 and images:
        then |= {"lr": 3e-3, "no_repeat": 0}
    if version < 3 and images and config.init:
        toy, steps = (
            config.data == "scenes",
            math.ceil(images / (config.batch_size or ADAMW["batch_size"])),
        )
        then |= {"epochs": 8 if toy else min(max(8, math.ceil(200 / steps)), 50)}
        then |= {"dropout": 0.1 if toy else 0.3, "cell_dropout": 0.1 if toy else 0.4}
    if version < 3 and images and config.attention == "hard":
        then |= {"shared_draws": False}
    if version < 4 and not config.init:
        then |= {"encoder": "resnet18" if config.data == "scenes" else "resnet50"}
    if version < 2:
        then |= {"tokenizer": "v1"} | ({} if config.init else {"decoder": "xu", "image_size": 224})
    return replace(config, **{k: v for k, v in then.items() if getattr(config, k) is None})


def with_released_tiles(config: Config, version: int, begun: Settings) -> Config:
    """`config` with what an old run on tiles took from its release's recipe and faithful preset."""
    if version >= 5 or not begun.tiles:
        return config
    recipe = ("grid", "embedding_size", "epochs", "cell_dropout")
    then = {name: getattr(begun, name) for name in recipe if getattr(config, name) is None}
    for name, old in FAITHFUL_OF_VERSION_4.items():
        if (getattr(config, name), getattr(begun, name)) == (FAITHFUL[name], old):
            then[name] = old
    return replace(config, **then)


def tokenize_before_version_6(caption: str, tokenizer: Tokenizer) -> list[str]:
    """A stopped run must come to the vocabulary that it began with."""
    return [word.lstrip("-.") for word in tokenize(caption, tokenizer)]


def has_lasting_digest(version: int, encoder: str) -> bool:
    """Before version 6, that of a ViT depended on how the processor had resized its positions."""
    return version >= 6 or plugins.is_plugin(encoder) or encoder in BUILT_IN_CNNS


def demo_words_of_version_2() -> list[str]:
    """A run that was fine-tuning one of those models needs them to read its checkpoint."""
    file = Path(__file__).parents[1] / "demo" / "words-of-version-2.txt"
    return file.read_text(encoding="utf-8").split()


def _is_demo_of_version_2(record: Mapping[str, Any]) -> bool:
    if record["format_version"] != 2 or "words" not in record or record["config"]["init"]:
        return False
    return record["words"] == demo_words_of_version_2()


def _merge_lstm(tensors: dict[str, Tensor], prefix: str) -> None:
    """Before version 3, the LSTM was two linear layers under votes, and three under xu."""
    names = ["lstm_word.weight", "lstm_word.bias", "lstm_hidden.weight", "lstm_context.weight"]
    if not all(prefix + name in tensors for name in names[:3]):
        return  # the file is damaged, which loading its weights will report

    def merged(word: Tensor, bias: Tensor, hidden: Tensor, *context: Tensor) -> list[Tensor]:
        return [torch.cat([word, *context], 1) if word.ndim else word, hidden, bias]

    old = [tensors.pop(prefix + name) for name in names if prefix + name in tensors]
    suffix = "" if len(old) == 4 else "_l0"  # nn.LSTMCell's names, or nn.LSTM's
    new = [*merged(*old), torch.zeros_like(old[1])]
    for name, tensor in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), new, strict=True):
        tensors[f"{prefix}lstm.{name}{suffix}"] = tensor

    # The optimiser's state is numbered by parameter. The LSTM's are found by their shapes.
    state: dict[int, dict[str, Tensor]] = {}
    for key in [key for key in tensors if key.startswith("optimizer.")]:
        _, index, name = key.split(".")
        state.setdefault(int(index), {})[name] = tensors.pop(key)
    shapes = {number: moments["exp_avg"].shape for number, moments in state.items()}
    for first in sorted(state):
        if all(shapes.get(first + n) == x.shape for n, x in enumerate(old)):
            own = [state.pop(first + n) for n in range(len(old))]
            state = {n + (4 - len(old)) * (n > first): moments for n, moments in state.items()}
            for name in own[0]:
                for n, tensor in enumerate(merged(*(moments[name] for moments in own))):
                    state.setdefault(first + n, {})[name] = tensor
            break
    for number, moments in state.items():
        tensors |= {f"optimizer.{number}.{name}": x for name, x in moments.items()}


def _checked(record: Any, path: Path) -> dict[str, Any]:
    if not isinstance(record, dict) or not isinstance(version := record.get("format_version"), int):
        raise CaptioningError(
            f"{path} was not written by show-attend-tell. Give a run of `captioning train`."
        )
    if version > FORMAT_VERSION:
        raise CaptioningError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade show-attend-tell."
        )
    return record
