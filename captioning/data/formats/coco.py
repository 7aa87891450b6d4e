"""COCO's caption files, of 2014 or 2017."""

from pathlib import Path
from typing import Any

from captioning.data.dataset import BoxFile, Dataset, Example, Skip, id_key
from captioning.data.formats.records import disowned
from captioning.system.errors import CaptioningError

LAYOUT = 'In COCO\'s layout each image has "id" and "file_name", and each caption "image_id".'


def read(path: Path, content: dict[str, Any]) -> Dataset:
    """Captions are matched by image id alone: pycocotools mixes up repeated annotation ids."""
    annotations = content.get("annotations", [])
    if annotations and not any("caption" in annotation for annotation in annotations):
        raise CaptioningError(
            f"{path} holds no captions: it looks like an instances file, with objects and "
            "boxes. Give the captions file, such as captions_val2017.json."
        )
    examples: dict[str, Example] = {}
    for image in content["images"]:
        example = Example(image["id"], str(image.get("file_name", image["id"])))
        if examples.setdefault(id_key(example.id), example).name != example.name:
            raise CaptioningError(f"{path}: two images have the id {example.id}. Renumber one.")
    dataset = Dataset("coco", path, list(examples.values()))
    for annotation in annotations:
        if (key := id_key(annotation["image_id"])) in examples and (why := disowned(annotation)):
            dataset.skipped.append(Skip(examples[key].name, why))
        elif key in examples:
            dataset.add_caption(examples[key], annotation.get("caption"))
        else:
            dataset.skipped.append(Skip(f"image id {key}", "it has a caption but is not listed"))
    boxes = path.with_name(path.name.replace("captions", "instances"))
    dataset.instances = [BoxFile(boxes)] if boxes != path and boxes.is_file() else []
    return dataset
