"""Karpathy's `dataset_*.json`, which carries the splits that most papers use."""

from pathlib import Path
from typing import Any

from captioning.data.dataset import BoxFile, Dataset, Example, split_named

LAYOUT = 'In Karpathy\'s layout each image has "filename" and "sentences", with "raw" in each.'


def read(path: Path, content: dict[str, Any]) -> Dataset:
    dataset = Dataset("karpathy", path)
    folders = set()
    for image in content["images"]:
        folders.add(folder := image.get("filepath") or "")
        name = f"{folder}/{image['filename']}" if folder else image["filename"]
        split = split_named(image.get("split"), f"{path}, {name}")
        example = Example(image.get("cocoid", image.get("imgid", name)), name, split=split)
        for sentence in image["sentences"]:
            raw = sentence["raw"] if "raw" in sentence else " ".join(sentence["tokens"])
            dataset.add_caption(example, raw)
        dataset.examples.append(example)
    boxes = (path.parent / "annotations" / f"instances_{name}.json" for name in sorted(folders))
    dataset.instances = [BoxFile(file) for file in boxes if file.is_file()]
    return dataset
