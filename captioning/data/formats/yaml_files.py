"""Reads YAML as the lists and objects that the same data would be in JSON."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from captioning.system import files
from captioning.system.errors import CaptioningError, one_line

SUFFIXES = (".yaml", ".yml")
_NULLS = ("", "~", "null")


def parse_yaml(
    path: Path, text: str, make_object: Callable[[list[tuple[str, Any]]], Any]
) -> list[Any]:
    """Returns the file's documents. `make_object` is given each mapping's keys and values.

    It builds them from the parser's events, because `yaml.safe_load` would read the id 000412 as
    an octal number, and keep only the last caption of a name that is written twice.
    """
    stack: list[list[Any]] = [[]]
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if isinstance(event, yaml.AliasEvent):
                raise CaptioningError(
                    f"{path}, line {event.start_mark.line + 1}: YAML aliases such as "
                    f"*{event.anchor} are not read. Write the value out, or save the file as JSON."
                )
            if isinstance(event, yaml.ScalarEvent):
                stack[-1].append(None if not event.style and event.value in _NULLS else event.value)
            elif isinstance(event, yaml.CollectionStartEvent):
                stack.append([])
                if len(stack) > files.MAX_DEPTH:
                    raise RecursionError
            elif isinstance(event, yaml.CollectionEndEvent):
                items = stack.pop()
                if isinstance(event, yaml.MappingEndEvent):
                    items = make_object(list(zip(map(str, items[::2]), items[1::2], strict=True)))
                stack[-1].append(items)
    except yaml.YAMLError as error:
        raise CaptioningError(
            f"{path} is not valid YAML ({one_line(error)}). Correct it, or save it as JSON."
        ) from error
    return [document for document in stack[0] if document is not None]
