"""The one place where a name becomes a part: a built-in's short name, else `module:attribute`."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from captioning.system.errors import CaptioningError

T = TypeVar("T")
TIMM_HUB = ("hf-hub:", "hf_hub:")  # timm's names for models on the Hub


def is_plugin(name: str) -> bool:
    return ":" in name and not name.startswith((*TIMM_HUB, "timm:"))


def find(flag: str, name: str, built_in: Mapping[str, type[T]], base: type[T]) -> type[T]:
    """The class that `flag` names."""
    if isinstance(name, str) and name in built_in:
        return built_in[name]
    if not isinstance(name, str) or not is_plugin(name):
        raise CaptioningError(
            f"{flag} cannot be {name!r}. Choose from: {', '.join(built_in)}; or name a class of "
            "your own as package.module:Class."
        )
    if not (isinstance(found := imported(flag, name), type) and issubclass(found, base)):
        raise CaptioningError(
            f"{flag} {name} is not a {base.__name__}. Derive the class from "
            f"captioning.extend.{base.__name__}."
        )
    return found


def imported(flag: str, name: str) -> Any:
    """`module:attribute`, from the installed packages or else from the working folder."""
    sys.path.append(here := os.getcwd())
    importlib.invalidate_caches()
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise CaptioningError(
            f"{flag} {name} cannot be imported ({error}). Check the name, and install its package "
            "or work in the folder that holds it."
        ) from error
    finally:
        del sys.path[-1 - sys.path[::-1].index(here)]


def require_trust(origin: object, names: Iterable[str], trust: bool) -> None:
    """A file may come from a stranger, and importing what it names would run that code."""
    modules = sorted({name.partition(":")[0] for name in names if is_plugin(name)})
    if modules and not trust:
        raise CaptioningError(
            f"{origin} needs the Python module {', '.join(map(ascii, modules))}, and importing a "
            "module runs its code. If you trust it, add --trust (trust=True in Python)."
        )
