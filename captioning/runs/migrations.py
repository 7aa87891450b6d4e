"""Turns what earlier releases stored into today's format, in memory. No other file knows of them.

There is one function for each format. It takes a JSON record, or a safetensors file's header and
tensors, and changes them in place into those of the next format.
"""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import safetensors
import torch
from torch import Tensor

from captioning.data.tokenizers import tokenize, treebank_words
from captioning.system import files, hub, plugins

FORMAT_VERSION = 7
Record = dict[str, Any]
Tensors = dict[str, Tensor]

DEMO_CREDIT = (
    "COCO (Lin et al. 2014): the captions are CC BY 4.0, and each photograph has its own Flickr "
    "licence. Flickr8k (Hodosh, Young and Hockenmaier 2013): published for research; the "
    "photographs belong to their Flickr owners. Use the model for research and teaching."
)
BUILT_IN_CNNS = ("resnet18", "resnet50", "resnet50-detr", "vgg19", "convnext-tiny")


def upgrade(record: Record, tensors: Tensors, path: Path) -> None:
    """Applies each migration from the record's format on. Formats 3 and 4 read as 5 does."""
    for version, migrate in ((1, _from_1), (2, _from_2), (5, _from_5), (6, _from_6)):
        if record["format_version"] <= version:
            migrate(record, tensors, path)
    record["format_version"] = FORMAT_VERSION


def _from_1(record: Record, tensors: Tensors, path: Path) -> None:
    """Format 1 had the xu decoder alone, in fp32, and no label for a run's arm."""
    config = record.get("config")
    if config:
        readout = {"hard": "argmax", "random": "sample"}.get(config["attention"], "expected")
        config |= {"decoder": "xu", "grid": None, "precision": "fp32", "readout": readout}
        config |= {"tokenizer": "v1", "reward": None, "reward_epochs": 3, "reward_lr": 3e-4}
    if "provenance" in record:
        record["provenance"]["arm"] = record["config"]["attention"]
    if path.name.endswith("-details.json"):
        for image in record["images"]:
            image["name"] = PureWindowsPath(image["path"]).name
    _rename(tensors, "objective.baseline", "objective.estimator.baseline")


def _from_2(record: Record, tensors: Tensors, path: Path) -> None:
    """Format 2 had an LSTM made of linear layers, and no place for a model's credit or origin."""
    config = record.get("config")
    if config:
        config |= dict.fromkeys(("val_images", "test_images", "split_column", "caption_separator"))
        config |= dict.fromkeys(("sentinel", "blind_start", "shared_draws"), False)
        config |= {"more_data": [], "tiles": [], "no_repeat": 0}
        is_demo = not config["init"] and record.get("words") == _demo_words()
        config["credit"] = DEMO_CREDIT if is_demo else None
    if record.get("kind") == "model":
        init = record["config"]["init"] or ""
        name = init if hub.is_address(init) else PureWindowsPath(init).name
        record["ancestors"] = [{"name": name, "data": [], "credit": None}] if init else []
        record["spellings"] = {}
    if path.name == "summary.json":
        model = path.with_name("model.safetensors")
        record["model"] = files.content_hash(model) if model.exists() else None
    if path.name.endswith("-details.json"):
        for image in record["images"]:
            image["picture_share"] = None
    _merge_lstm(tensors, "objective.decoder." if record.get("kind") == "checkpoint" else "decoder.")


def _from_5(record: Record, tensors: Tensors, path: Path) -> None:
    """Format 5 knew nothing of copies, and had other names for two tokenizers and two layers."""
    config = record.get("config")
    if config:
        names = {"v1": "characters", "spaces": "segmented"}
        config["tokenizer"] = names.get(config["tokenizer"], config["tokenizer"])
        config |= {"keep_copies": True, "wandb_images": False}
        config["whole_splits"] = bool(config["val_images"] or config["test_images"])
        # A ViT's digest then depended on how the processor had resized its position table.
        if not (plugins.is_plugin(config["encoder"]) or config["encoder"] in BUILT_IN_CNNS):
            record.get("provenance", record)["encoder"] = None
    if record.get("kind") == "model":
        tensors["fingerprints"] = torch.zeros(0, dtype=torch.uint8)
    baseline = tensors.get("objective.estimator.baseline")
    if baseline is not None and not baseline.ndim:
        baseline /= 12  # from a caption's log-likelihood to a word's; the average soon settles
    _rename(tensors, "decoder.sentinel_gate.", "decoder.recall.gate.")
    _rename(tensors, "decoder.sentinel_value.", "decoder.recall.value.")


def _from_6(record: Record, tensors: Tensors, path: Path) -> None:
    """Format 6 found duplicates by their hash alone, and had no loss terms or plug-in hashes."""
    if record.get("config"):
        added = {"copy_rule": "hash", "loss": [], "extended_at": [], "extended_from": []}
        record["config"] = added | record["config"]  # `Run.amend` may have written some already
    if record.get("kind") == "model":
        tensors["sketches"] = torch.zeros(0, dtype=torch.int16)
    if "provenance" in record:
        record["provenance"] = {"plugins": {}, "plugin_edits": []} | record["provenance"]


def rebuild_words(config_file: Path, captions: Iterable[str]) -> list[str]:
    """The vocabulary of a run that stopped in its first epoch. Before format 6, no file had it."""
    config = files.read_json(config_file)["config"]
    tokenizer = config.get("tokenizer", "v1")

    def split(caption: str) -> list[str]:
        if tokenizer == "v1":
            return [word for chunk in caption.split() for word in treebank_words(chunk, True)]
        return tokenize(caption, "segmented" if tokenizer == "spaces" else tokenizer)

    counts = Counter(word.lstrip("-.") for caption in captions for word in split(caption))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    kept = [word for word in ranked if counts[word] >= config["min_count"]] or ranked
    return _starting_words(config_file.parent, config["init"]) + kept[: config["max_vocabulary"]]


def _starting_words(run: Path, init: str | None) -> list[str]:
    """Format 2 kept no copy of the starting model, and its demo models have since been replaced."""
    if not init:
        return []
    file = run / "start.safetensors"
    if not file.exists():
        if init in ("demo-soft", "demo-hard"):
            return _demo_words()
        file = hub.fetch_file(init, "model.safetensors") if hub.is_address(init) else Path(init)
    with safetensors.safe_open(
        file / "model.safetensors" if file.is_dir() else file, "pt"
    ) as model:
        return json.loads(model.metadata()["show-attend-tell"])["words"]


def _demo_words() -> list[str]:
    return Path(__file__).with_name("demo-words-of-format-2.txt").read_text("utf-8").split()


def _rename(tensors: Tensors, old: str, new: str) -> None:
    for name in [name for name in tensors if old in name]:
        tensors[name.replace(old, new)] = tensors.pop(name)


def _merge_lstm(tensors: Tensors, prefix: str) -> None:
    """The LSTM was two linear layers under votes, and three under xu."""
    names = ["lstm_word.weight", "lstm_word.bias", "lstm_hidden.weight", "lstm_context.weight"]
    if not all(prefix + name in tensors for name in names[:3]):
        return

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
