"""Find the user's own modules, as opposed to installed libraries, without importing any."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from lightning_qdaq.code import digests, overlay
from lightning_qdaq.private.cpython import is_being_imported, listed_folders

Reader = Callable[[str], bytes | None]  # Gives the text of the file at an absolute path.

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_FOREIGN = frozenset({"__main__", "__mp_main__", *overlay.FOREIGN_PACKAGES})


@dataclass(frozen=True)
class Module:
    """One of the project's modules.

    Attributes:
        path: Its file; ``None`` for a namespace package.
        folders: Where a package's own modules lie; ``None`` for a plain module.
    """

    path: str | None
    text: bytes = b""
    folders: list[str] | None = None


def is_project_file(path: str) -> bool:
    return not (path.startswith(_STANDARD_LIBRARY) or overlay.is_installed(path))


def is_standard_library(path: str) -> bool:
    return path.startswith((_STANDARD_LIBRARY, "<frozen ")) and not overlay.is_installed(path)


def is_foreign(name: str) -> bool:
    """Return whether a module is never the user's, even when it is installed from a checkout."""
    return name.partition(".")[0] in _FOREIGN or name == "hydra_plugins.qdaq_launcher"


def loaded() -> dict[str, str]:
    """Return the file of each of the project's modules that this process has imported."""
    files = {}
    for name, module in list(sys.modules.items()):
        path = _attributes_if_own(name, module).get("__file__")
        if isinstance(path, str) and path.endswith(".py"):
            files[name] = os.path.abspath(path)
    return files


def reachable(
    names: Iterable[str], read: Reader, search_path: list[str] | None = None
) -> dict[str, Module]:
    """Return the project's modules among ``names``, and all that their import statements name.

    Args:
        search_path: Where another program would look first, if this process's modules do not count.
    """
    found: dict[str, Module | None] = {}
    pending = list(names)

    def visit(name: str) -> Module | None:
        if name not in found:
            found[name] = None
            parent = name.rpartition(".")[0]
            package = visit(parent) if parent else None
            module = found[name] = _locate(name, package, read, search_path)
            if module:
                pending.extend(imports(module.text, name if module.folders else parent))
        return found[name]

    while pending:
        visit(pending.pop())
    return {name: module for name, module in found.items() if module}


@lru_cache(4096)
def imports(text: bytes, package: str) -> tuple[str, ...]:
    """Return the absolute names that import statements anywhere in ``text`` may mean."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError):
        for node in _statements_in(digests.parse(text)):
            if isinstance(node, ast.Import):
                names += (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    relative = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(relative, package)
                    names += (base, *(f"{base}.{alias.name}" for alias in node.names))
    return tuple(names)


def _statements_in(tree: ast.Module) -> Iterator[ast.AST]:
    """Yield the statements at any depth. ``ast.walk`` would visit each expression too."""
    pending: list[ast.AST] = list(tree.body)
    while pending:
        node = pending.pop()
        yield node
        for block in ("body", "orelse", "finalbody", "handlers", "cases"):
            pending += getattr(node, block, ())


def texts_as_imported() -> dict[str, bytes]:
    """Return the text that each loaded module of the project was loaded from, by its path.

    Trials inherit a module as it is in memory, whatever has become of its file. Its text is taken
    when it is first seen, and kept until the module is reloaded.
    """
    texts = {}
    for name, path in loaded().items():
        loader = vars(sys.modules[name]).get("__loader__")
        if id(loader) not in overlay.loaded_texts:
            text = overlay.read_small(path)
            if text is None:
                continue
            if _was_edited_since_import(path):
                # The text that runs is lost. This keeps its results from passing for the file's.
                text += b"\n__edited_since_import__ = True\n"
            if not isinstance(loader, SourceFileLoader):
                texts[path] = text  # Such a loader may serve many modules.
                continue
            overlay.loaded_texts[id(loader)] = loader, text
        texts[path] = overlay.loaded_texts[id(loader)][1]
    return texts


def _was_edited_since_import(path: str) -> bool:
    """The header of a bytecode file has the time and the size of the source that it came from."""
    with suppress(OSError):
        status = os.stat(path)
        if sys.dont_write_bytecode or status.st_mtime < _start_of_process():
            return False
        cached = Path(importlib.util.cache_from_source(path))
        header = cached.read_bytes()[4:16]
        flags, seconds, size = (int.from_bytes(header[i : i + 4], "little") for i in (0, 4, 8))
        is_older = cached.stat().st_mtime <= status.st_mtime
        return not flags and is_older and (seconds, size) != (int(status.st_mtime), status.st_size)
    return False


@lru_cache(1)
def _start_of_process() -> float:
    return psutil.Process().create_time()


def _locate(
    name: str, package: Module | None, read: Reader, search_path: list[str] | None
) -> Module | None:
    if search_path is None and name in sys.modules:
        attributes = _attributes_if_own(name, sys.modules[name])
        with suppress(TypeError, LookupError):
            return _module(attributes.get("__file__"), attributes.get("__path__"), read)
        return None
    if is_foreign(name) or ("." in name and not (package and package.folders)):
        return None
    with suppress(ImportError, ValueError):
        # By the last part alone: with the whole name, a namespace would look up its parent.
        tail = name.rpartition(".")[2]
        spec = PathFinder.find_spec(tail, package.folders if package else search_path)
        if spec is None and package is None:
            spec = importlib.util.find_spec(name)  # Such as an editable install.
        if spec is not None:
            return _module(spec.origin, listed_folders(spec.submodule_search_locations), read)
    return None


def _attributes_if_own(name: str, module: object) -> dict[str, Any]:
    """Return the globals of a module that may be the project's, and nothing for any other."""
    if not isinstance(module, ModuleType):
        return {}
    # Not getattr, which makes some lazy modules import themselves.
    attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
    path = attributes.get("__file__")
    if isinstance(path, str) and not is_project_file(path):
        return {}
    if attributes.get("__name__") != name or is_foreign(name) or is_being_imported(module):
        return {}
    return attributes


def _module(path: str | None, folders: Iterable[str] | None, read: Reader) -> Module | None:
    listed = None if folders is None else list(folders)
    if path is None:
        is_own_namespace = listed and all(map(is_project_file, listed))
        return Module(None, folders=listed) if is_own_namespace else None
    if not path.endswith(".py") or not is_project_file(path):
        return None
    text = read(os.path.abspath(path))
    return None if text is None else Module(os.path.abspath(path), text, listed)
