"""Reads JSON, JSON Lines and YAML as rows, in the many shapes that data sets and scripts use."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from captioning.config.settings import Source
from captioning.data.dataset import SPLIT_NAMES, id_key, split_in
from captioning.data.formats import fields, yaml_files
from captioning.data.formats.fields import CAPTION, IMAGE, TEXT, Fields, RawTable, Row, named
from captioning.system import files
from captioning.system.errors import CaptioningError

# How JSON starts. It may start with a comment, so that the parser can report that as the fault.
START = re.compile(r"(\s|//.*|/\*(?s:.*?)\*/)*+(\{|\[\s*+([\[{\]\"\d]|//|/\*))")
_NOT_SPACE = re.compile(r"\S")
_BULK = {"tokens", "sentids", "segmentation", "coco_url", "flickr_url", "date_captured"}
FEW = 20  # an object with more keys than this is taken for a map from image names to captions


def read_objects(path: Path, text: str, source: Source) -> RawTable:
    """Reads JSON, JSON Lines or YAML. COCO's and Karpathy's layouts are recognised first."""
    is_yaml = path.suffix.lower() in yaml_files.SUFFIXES
    values = yaml_files.parse_yaml(path, text, _object) if is_yaml else _parse_json(path, text)
    values = values or [[]]
    lines = len(values) > 1 or (path.suffix.lower() == ".jsonl" and isinstance(values[0], dict))
    content: Any = values if lines else values[0]
    try:
        match None if isinstance(source, fields.Results) else content:
            case {"images": [{"sentences": _, "filename": _}, *_] as images}:
                default = Fields(("filename",), (("sentences", "raw"),), ("split",))
                rows = list(map(_karpathy, images))
                return fields.table_of("karpathy", path, rows, source, default)
            case {"images": [dict() as first, *_]} if "annotations" in content or (
                "id" in first and not _has_text(first)
            ):
                split = ("split",) if "split" in first else None
                default = Fields(("file_name",), (("annotations", "caption"),), split)
                return fields.table_of("coco", path, list(_coco(path, content)), source, default)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"lacks {error}" if isinstance(error, KeyError) else "is of the wrong type"
        raise CaptioningError(f"{path}: an entry {fault}. Make it like the others.") from error
    kind = "jsonl" if lines else "blip" if isinstance(content, list) else "json"
    rows = list(_rows(path, _without_notes(content, isinstance(source, fields.Results))))
    return fields.table_of("yaml" if is_yaml else kind, path, rows, source)


def _parse_json(path: Path, text: str) -> list[Any]:
    """Returns each value in the text: one for JSON, and one for each line of JSON Lines."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_object)
    values, position = [], 0
    with files.parsing_json(path):
        while start := _NOT_SPACE.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    return values


def _without_notes(content: Any, is_results: bool) -> Any:
    """Returns the map from images to captions, if one stands beside settings or scores."""
    if not isinstance(content, dict) or len(content) > FEW:
        return content
    columns = [key for key, value in content.items() if isinstance(value, list | dict)]
    is_by_columns = named(IMAGE, columns) or "id" in columns
    if is_by_columns or any(map(_lists_files, content.values())) or any(map(split_in, columns)):
        return content
    maps = [key for key in columns if _maps_images_to_captions(key, content[key])]
    if is_results:
        maps = fields.narrow(maps, lambda key: named(fields.RESULT, [key]))
    if len(maps) != 1:
        return content
    others = (key for key in columns if key != maps[0])
    has_rival = any(_holds_rows(key, content[key]) for key in others)
    if has_rival and not (is_results and named(fields.RESULT, maps)):
        return content
    return content[maps[0]]


def _maps_images_to_captions(key: str, value: Any) -> bool:
    """Whether `key` names a part of the file whose own keys are image ids or file names."""
    if not isinstance(value, dict) or fields.is_file_name(key) or re.search(r"\d\d|^\d", key):
        return False
    names = list(itertools.islice(value, FEW))
    if named(CAPTION, names) or named(TEXT, names):  # these are the fields of a single image
        return False
    is_announced = named(fields.RESULT, [key]) or named(CAPTION, [key]) or key == "results"
    are_ids = all(re.search(r"\d", name) or fields.is_file_name(name) for name in names)
    captioned = sum(_has_text({"value": value[name]}) for name in names)
    return (is_announced or are_ids) and 2 * captioned > len(names)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds one parsed object, keeping every value of a key that is written more than once.

    Bulky keys that are never used are dropped here, since they would take most of the memory.
    """
    entry = dict(pairs)
    if len(entry) < len(pairs):  # such as an image's name, written again for each caption
        entry = {key: [] for key in entry}
        for key, value in pairs:
            entry[key].append(value)
        entry = {key: found if len(found) > 1 else found[0] for key, found in entry.items()}
    if "raw" in entry or "tokens" not in entry:
        for key in _BULK.intersection(entry):
            del entry[key]
    return entry


def _karpathy(image: dict[str, Any]) -> Row:
    """Returns the row for one image of a file in Karpathy's layout."""
    name = "/".join(filter(None, (image.get("filepath"), image["filename"])))
    for sentence in image["sentences"]:
        if isinstance(sentence, dict) and sentence.get("raw") is None:
            sentence["raw"] = " ".join(sentence.get("tokens", []))
    return Row("", image | {"filename": name}, id=image.get("cocoid", image.get("imgid", name)))


def _coco(path: Path, content: dict[str, Any]) -> Iterator[Row]:
    """Yields a row for each image of a COCO file, with its captions.

    Captions are matched by image id alone, because pycocotools mixes up repeated annotation ids.
    """
    annotations = content.get("annotations") or content.get("captions", [])
    head = annotations[: fields.SAMPLE]
    if head and "bbox" in head[0] and not any(map(_has_text, head)):
        raise fields.NotAnnotations(
            f"{path} holds no captions: it looks like an instances file, with objects and "
            "boxes. Give the captions file, such as captions_val2017.json."
        )
    images: dict[str, dict[str, Any]] = {}
    for image in content["images"]:
        name = image.get("file_name") or next(filter(fields.is_file_name, image.values()), None)
        image |= {"file_name": name or image["id"], "annotations": []}
        if images.setdefault(id_key(image["id"]), image)["file_name"] != image["file_name"]:
            raise CaptioningError(f"{path}: two images have the id {image['id']}. Renumber one.")
    for annotation in annotations:
        key, why = id_key(annotation["image_id"]), fields.rejection(annotation)
        if key not in images:
            yield Row(f"image id {key}", {}, fault="it has a caption but is not listed")
        elif why:
            yield Row(str(images[key]["file_name"]), {}, fault=why)
        else:
            if annotation.get("caption") is None:
                texts = (text for field, text in annotation.items() if named(TEXT, [field]))
                annotation["caption"] = next(filter(None, texts), "")
            images[key]["annotations"].append(annotation)
    yield from (Row("", image, id=image["id"]) for image in images.values())


def _rows(path: Path, content: Any, within: str = "", depth: int = 0) -> Iterator[Row]:
    """Searches `content` for the objects that each hold an image and its captions, and yields them.

    `within` says where `content` is in the file, for messages.
    """
    if depth > files.MAX_DEPTH:
        raise RecursionError
    if isinstance(content, list):
        for number, entry in enumerate(content, 1):
            place = f"{within}entry {number}"
            if isinstance(entry, list) and not any(isinstance(x, dict) for x in entry[:1]):
                yield Row(place, {f"#{n}": value for n, value in enumerate(entry, 1)})
            elif isinstance(entry, dict) and not any(map(fields.is_file_name, [*entry][:1])):
                yield Row(place, with_chat(entry))
            elif entry is not None:
                yield from _rows(path, entry, f"{place}, ", depth + 1)
        return
    if not isinstance(content, dict):
        raise fields.NotAnnotations(
            f'{path}: {within}not an object. Write each like {{"image": "a.jpg", "caption": ""}}.'
        )
    few = {} if len(content) > FEW or any(map(fields.is_file_name, content)) else content
    parts = [key for key in few if _holds_rows(key, few[key])]
    splits = [k for k in few if k.lower() in SPLIT_NAMES and isinstance(few[k], list | dict)]
    header = content.get("columns")
    lists = [value for value in few.values() if _first(value)]
    if splits or any(map(split_in, parts)):
        for key in dict.fromkeys((*splits, *parts)):
            for row in _rows(path, content[key], f"{within}{key}, ", depth + 1):
                yield row._replace(split=row.split or split_in(key))
    elif isinstance(header, list) and "data" in content:  # pandas, with orient="split"
        for row in _rows(path, content["data"], within, depth + 1):
            cells = zip(map(str, header), row.values.values(), strict=False)
            yield row._replace(values=dict(cells))
    elif len(parts) == 1:  # the other keys are notes about the file
        yield from _rows(path, content[parts[0]], within, depth + 1)
    elif parts:  # the user has to choose one, with a path in --caption-column
        yield Row("the whole file", content)
    elif named(IMAGE, few) or "id" in few or any(map(_lists_files, few.values())):
        yield from _rows(path, _transposed(path, content), within, depth + 1)
    elif len(lists) == 1 and len(lists[0][0]) > 1:
        yield from _rows(path, lists[0], within, depth + 1)
    else:  # each key names a photograph
        for name, value in content.items():
            for item in value if _first(value) else [value]:
                own = with_chat(item) if isinstance(item, dict) else {"caption": item}
                names_a_file = any(map(fields.is_file_name, own.values()))
                if not named(IMAGE, own) or (fields.is_file_name(name) and not names_a_file):
                    own = {"image": name} | own
                yield Row(within + name, own)


def _first(value: Any) -> dict[str, Any]:
    """Returns the first object in a list of objects, or else an empty one."""
    return value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}


def _lists_files(column: Any) -> bool:
    """Whether a value is a column of file names, as a list or keyed by row number."""
    cells = list(column.values()) if isinstance(column, dict) and "0" in column else column
    return isinstance(cells, list) and any(map(fields.is_file_name, cells[:1]))


def _has_text(entry: dict[str, Any]) -> bool:
    """Whether an object holds prose, or a field that is named like a caption."""
    found = fields.leaves(entry)
    return any(named(CAPTION, f) or named(TEXT, f[-1:]) or fields.is_prose(x) for f, x in found)


def _holds_rows(key: str, value: Any) -> bool:
    """Whether `key` names a part of the file that holds rows, rather than an image or a column."""
    first = _first(value)
    if key.isdecimal() or key in first.values():
        return False
    if isinstance(value, dict):
        keys, inner = [*value][:FEW], [*value.values()][:FEW]
        numbered = key in ("data", "annotations", "results") and any(map(str.isdecimal, keys))
        return numbered or any(map(fields.is_file_name, keys)) or any(map(_holds_rows, keys, inner))
    image = any(named(IMAGE, f[-1:]) or fields.is_file_name(x) for f, x in fields.leaves(first))
    return _has_text(first) and (image or ("id" in first and named(CAPTION, first)))


def _transposed(path: Path, content: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the rows of a table that is stored by columns, as pandas and Hugging Face save one.

    If `content` turns out to be a single row, it is returned as the only one.
    """
    single = [key for key, value in content.items() if not isinstance(value, list | dict)]
    if named(IMAGE, single) or named(CAPTION, single) or "id" in single:
        return [content]
    table = {k: dict(enumerate(x)) if isinstance(x, list) else x for k, x in content.items()}
    if len({len(x) for x in content.values() if isinstance(x, list)}) > 1:
        raise CaptioningError(f"{path}: its lists differ in length. Give each caption its image.")
    table = {name: column for name, column in table.items() if isinstance(column, dict)}
    rows = dict.fromkeys(row for column in table.values() for row in column)
    return [{name: column.get(row) for name, column in table.items()} for row in rows] or [content]


def with_chat(entry: dict[str, Any]) -> dict[str, Any]:
    """Adds image and caption fields to an entry that holds a chat, and returns others unchanged.

    The caption is the first answer. The image may be a part of a question.
    """
    turns = entry.get("messages") or entry.get("conversations") or entry.get("conversation")
    if not isinstance(turns, list):
        return entry
    found: dict[str, Any] = {}
    for turn in (turn for turn in turns if isinstance(turn, dict)):
        said = turn.get("content", turn.get("value"))
        for part in said if isinstance(said, list) else [said]:
            part = part if isinstance(part, dict) else {"text": part}
            image = part.get("image") or part.get("image_url")
            if image and not named(IMAGE, entry):
                found.setdefault("image", image)
            elif fields.plain(turn.get("role", turn.get("from"))) in ("assistant", "gpt", "model"):
                found.setdefault("caption", part.get("text"))
    return {"caption": None} | found | entry
