"""Hashes of a plug-in's source code, by which a run notices that the plug-in has been edited.

A hash depends on the text alone, so moving or reinstalling a plug-in leaves it the same. It covers
the plug-in's module and the user's own modules that it imports, but no installed library.
"""

import ast
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

LITERALS = (bool, int, float, str, bytes, tuple, type(None))

# For each imported plug-in module: its spec, which a reload replaces, and its hashes at that time.
_at_import: dict[str, tuple[object, dict[str, str]]] = {}


def note_import(module: str) -> None:
    """Hashes a module when it is first seen, since its file may be edited while it is in use."""
    spec = getattr(sys.modules.get(module), "__spec__", None)
    if module != "__main__" and (module not in _at_import or _at_import[module][0] is not spec):
        _at_import[module] = spec, _own_modules(module)


def hashes_of(target: str, found: Any) -> dict[str, str]:
    """The hashes of the code in use for `found`, which was imported as `target`, module:Name."""
    module = target.partition(":")[0]
    if module == "__main__":  # a notebook has no file, and a script is edited for other reasons
        return {target: _digest("\n".join(_definition(found, set())).encode())}
    return _at_import[module][1]


def forget_edited() -> None:
    """Makes the next import read any plug-in anew whose files have changed since its last import.

    Without it, a notebook that rewrites a plug-in's file would go on training the old code.
    """
    noted = [hashes for _, hashes in _at_import.values()]
    stale = [x for x in noted if any(file_hash(module) != digest for module, digest in x.items())]
    for module in set().union(*stale):
        _at_import.pop(module, None)
        compiled = getattr(sys.modules.pop(module, None), "__cached__", None)
        if compiled and Path(compiled).exists():  # it goes by a time that is too coarse to trust
            Path(compiled).unlink()


def file_hash(module: str) -> str | None:
    """Of an imported module's file as it is now, whichever line ends it was saved with."""
    file = _file(module)
    return _digest(file.read_bytes().replace(b"\r\n", b"\n")) if file else None


def _file(module: str) -> Path | None:
    name = getattr(sys.modules.get(module), "__file__", None)
    return Path(name) if name and Path(name).is_file() else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _own_modules(first: str) -> dict[str, str]:
    """The hashes of `first` and of what it imports from its own package or the user's folders."""
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    hashes: dict[str, str] = {}
    waiting = [first]
    while waiting:
        module = waiting.pop()
        file, package = _file(module), module.partition(".")[0]
        if module in hashes or not file or package in ("captioning", "__main__"):
            continue
        installed = "site-packages" in file.parts or any(map(file.is_relative_to, libraries))
        if package == first.partition(".")[0] or not installed:
            hashes[module] = str(file_hash(module))
            waiting += _imports(module, file) if file.suffix == ".py" else []
    return hashes


def _imports(module: str, file: Path) -> Iterator[str]:
    """The full names in a module's import statements. Some may not be modules."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = sys.modules[module].__package__
            if package or not node.level:
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _definition(thing: Any, seen: set[int]) -> Iterator[str]:
    """A class or function of `__main__` as text, with the functions and constants that it uses."""
    thing = getattr(thing, "__func__", None) or getattr(thing, "fget", None) or thing
    parts: list[Any] = []
    if isinstance(thing, tuple | list):
        parts = list(thing)
    elif isinstance(thing, LITERALS):
        yield repr(thing)
    elif isinstance(thing, CodeType):
        names = vars(sys.modules["__main__"])
        parts = [thing.co_code, thing.co_names, thing.co_consts]
        parts += [names[name] for name in thing.co_names if _is_definition(names.get(name))]
    elif getattr(thing, "__module__", None) == "__main__" and id(thing) not in seen:
        seen.add(id(thing))
        if isinstance(thing, FunctionType):
            parts = [thing.__code__, thing.__defaults__, list((thing.__kwdefaults__ or {}).items())]
        elif isinstance(thing, type):
            parts = [(base.__name__, base) for base in thing.__bases__]
            parts += [x for x in vars(thing).items() if x[0] not in _BOOKKEEPING]
    for part in parts:
        yield from _definition(part, seen)


_BOOKKEEPING = ("__firstlineno__", "__slotnames__")  # Python adds these to a class by itself


def _is_definition(value: object) -> bool:
    """Whether a global belongs to the code. A list or a tensor may be changed by running it."""
    return value is not None and isinstance(value, (*LITERALS, FunctionType, type))
