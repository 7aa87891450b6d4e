"""Turns a name into a part of the model: a built-in's short name, or a plug-in's.

A plug-in is written `module:Name`, or `module:Name(key=value, ...)` to give its constructor keyword
arguments. The values are Python literals. They are parsed, and never evaluated as code.
"""

import ast
import functools
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from captioning.system import plugin_sources
from captioning.system.errors import CaptioningError

T = TypeVar("T")
TIMM_HUB = ("hf-hub:", "hf_hub:")  # timm's names for models on the Hub


class Plugin(NamedTuple):
    """A plug-in's name, taken apart."""

    target: str  # module:Name
    arguments: dict[str, Any]

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def __str__(self) -> str:
        """One spelling for each plug-in, whatever the spaces and the order of its arguments."""
        pairs = [f"{key}={value!r}" for key, value in sorted(self.arguments.items())]
        return f"{self.target}({', '.join(pairs)})" if pairs else self.target


def is_plugin(name: str) -> bool:
    return ":" in name and not name.startswith((*TIMM_HUB, "timm:"))


def parse(flag: str, name: str) -> Plugin:
    """Splits `module:Name(key=value)` into its parts. Nothing is imported."""
    target, bracket, rest = name.strip().partition("(")
    if not bracket:
        return Plugin(target, {})
    form = f'Write it in quotes, as "{target}(key=value, ...)"'
    try:
        call = ast.parse(f"plugin({rest}", mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise CaptioningError(f"The arguments of {flag} {name} cannot be read. {form}.") from error
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise CaptioningError(f"{flag} {name} has text after its arguments. {form}.")
    keys = [keyword.arg for keyword in call.keywords]
    if call.args or None in keys or len(set(keys)) < len(keys):
        raise CaptioningError(f"{flag} {name} must name each argument, and only once. {form}.")

    arguments = {}
    for keyword in call.keywords:
        try:
            value = ast.literal_eval(keyword.value)
            ast.literal_eval(repr(value))  # 1e999 is read as inf, which could not be read back
        except (ValueError, TypeError) as error:
            raise CaptioningError(
                f"{flag} {name}: the value of {keyword.arg} is not a Python literal. Give a "
                "number, True, False, None, text in quotes, or a list of those."
            ) from error
        arguments[str(keyword.arg)] = value
    return Plugin(target.strip(), arguments)


def find(flag: str, name: str, built_in: Mapping[str, type[T]], base: type[T]) -> type[T]:
    """The class that `flag` names. It is built as `base` is, with any arguments already bound."""
    if isinstance(name, str) and name in built_in:
        return built_in[name]
    if not isinstance(name, str) or not is_plugin(name):
        choices = f"Choose from: {', '.join(built_in)}; or name" if built_in else "Name"
        raise CaptioningError(
            f"{flag} cannot be {name!r}. {choices} a class of your own as module:Class or "
            '"module:Class(key=value)".'
        )
    plugin = parse(flag, name)
    found = _import(flag, plugin)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise CaptioningError(
            f"{flag} {name} is not a {base.__name__}. Derive the class from "
            f"captioning.extend.{base.__name__}."
        )
    _check_arguments(flag, plugin, found, len(inspect.signature(base).parameters))
    return _with_arguments(flag, plugin, found)


def imported(flag: str, name: str) -> Any:
    """The class or function that a plug-in's name stands for, with any arguments bound."""
    plugin = parse(flag, name)
    found = _import(flag, plugin)
    if plugin.arguments:
        _check_arguments(flag, plugin, found, positional=None)
    return _with_arguments(flag, plugin, found)


def _import(flag: str, plugin: Plugin) -> Any:
    """Looks among the installed packages, and then in the working folder."""
    working_folder = os.getcwd()
    sys.path.append(working_folder)
    importlib.invalidate_caches()
    try:
        found = pkgutil.resolve_name(plugin.target)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise CaptioningError(
            f"{flag} {plugin} cannot be imported ({error}). Check the name, and install its "
            "package or work in the folder that holds it."
        ) from error
    finally:
        del sys.path[-1 - sys.path[::-1].index(working_folder)]
    plugin_sources.note_import(plugin.module)
    return found


def _check_arguments(flag: str, plugin: Plugin, found: Any, positional: int | None) -> None:
    """Raises unless `found` takes the plug-in's arguments after so many `positional` ones."""
    if not callable(found):
        raise CaptioningError(f"{flag} {plugin.target} takes no arguments. Leave them out.")
    signature = inspect.signature(found)
    try:
        signature.bind_partial(**plugin.arguments)  # this names a misspelt argument first
        if positional is not None:
            signature.bind(*[None] * positional, **plugin.arguments)
    except TypeError as error:
        own = [str(parameter) for parameter in signature.parameters.values()][positional:]
        takes = f"Its own arguments are: {', '.join(own)}" if own else "It has no arguments"
        raise CaptioningError(f"{flag} {plugin}: {error}. {takes}.") from error


def _with_arguments(flag: str, plugin: Plugin, found: Any) -> Any:
    """A class stays a class, so that its attributes can be read before it is built."""
    if not plugin.arguments:
        return found
    call = found.__init__ if isinstance(found, type) else found  # type: ignore[misc]

    def bound(*positional: Any) -> Any:
        try:
            return call(*positional, **plugin.arguments)
        except (TypeError, ValueError, AssertionError) as error:
            raise CaptioningError(
                f"{flag} {plugin} cannot be built ({error}). Check the values of its arguments."
            ) from error

    if isinstance(found, type):
        return type(found.__name__, (found,), {"__init__": bound, "__module__": found.__module__})
    return functools.update_wrapper(bound, found)


def source_hashes(names: Iterable[str]) -> dict[str, str]:
    """A hash for each module that holds the code of the plug-ins among `names`. It imports them."""
    hashes: dict[str, str] = {}
    for name in filter(is_plugin, names):
        plugin = parse("The plug-in", name)
        hashes |= plugin_sources.hashes_of(plugin.target, _import("The plug-in", plugin))
    return hashes


def edited_sources(names: Iterable[str], recorded: Mapping[str, str]) -> list[str]:
    """Those of the modules in `recorded`, from `source_hashes`, whose code is now different."""
    current = source_hashes(names)
    return [
        module
        for module, digest in recorded.items()
        if (current.get(module) or plugin_sources.file_hash(module)) != digest
    ]


def require_trust(origin: object, names: Iterable[str], trust: bool) -> None:
    """A file may come from a stranger, and importing what it names would run that code."""
    named = [parse(f"{origin}:", name) for name in names if is_plugin(name)]
    if named and not trust:
        modules = ", ".join(sorted({ascii(plugin.module) for plugin in named}))
        calls = "".join(f" It calls {plugin}." for plugin in named if plugin.arguments)
        raise CaptioningError(
            f"{origin} needs the Python module {modules}, and importing a module runs its code."
            f"{calls} If you trust it, add --trust (trust=True in Python)."
        )
