"""The function that a sweep file names as ``train.py:train`` or ``package.module:name``."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import symtable
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_qdaq.errors import ArgumentError


@dataclass(frozen=True, slots=True)
class Target:
    """``place`` is a file or a module, found from the working directory; ``name`` is in it."""

    place: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Target:
        place, _, name = (part.strip() for part in text.rpartition(":"))
        is_place = place.endswith(".py") or all(map(str.isidentifier, place.split(".")))
        if not is_place or not all(map(str.isidentifier, name.split("."))):
            raise ArgumentError(
                f"the target {text!r} must name a function, as train.py:train or "
                "package.module:train do. To run a script as it is, use `command`."
            )
        return cls(place, name)

    def __str__(self) -> str:
        return f"{self.place}:{self.name}"

    def check(self) -> None:
        """Refuse what is wrong on the face of it, without running any of the user's code."""
        source = self._locate()[1]
        if source is None or source.suffix != ".py":
            return
        try:
            text = importlib.util.decode_source(source.read_bytes())
            symbols = symtable.symtable(text, str(source), "exec")
        except (OSError, SyntaxError, ValueError) as error:
            raise ArgumentError(f"{self.place} cannot be imported: {error}") from None
        names = list(symbols.get_identifiers())
        dynamic = any(sign in text for sign in ("import *", "__getattr__", "globals()"))
        if self.name.split(".")[0] not in names and not dynamic:
            raise self._missing(names)

    def load(self) -> Callable[..., Any]:
        name = self._locate()[0]
        try:
            module = importlib.import_module(name)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code == 143:  # The handler of SIGTERM.
                raise
            raise ArgumentError(f"{self.place} cannot be imported:\n{_explain(error)}") from None
        try:
            fn: object = functools.reduce(getattr, self.name.split("."), module)
        except AttributeError:
            raise self._missing(dir(module)) from None
        if not callable(fn):
            raise ArgumentError(f"{self} must be a function, but is of type {type(fn).__name__}.")
        return fn

    def _locate(self) -> tuple[str, Path | None]:
        """Put its folder on ``sys.path``; return the module's name, and its file if known."""
        _search_first(os.getcwd())
        if not self.place.endswith(".py"):
            return self.place, _find(self.place)
        file = Path(os.path.abspath(os.path.expanduser(self.place)))
        if not os.path.isfile(file):
            raise ArgumentError(f"{file} does not exist. A target is found from the sweep file.")
        _search_first(str(file.parent))
        if "." in file.stem:
            raise ArgumentError(f"Python cannot import {file.name}. Take the dots from its name.")
        found = _find(file.stem)
        if found is None or not found.exists() or not found.samefile(file):
            raise ArgumentError(
                f"{self.place} cannot be imported, because {file.stem!r} is also the name of "
                f"{found or 'another module'}. Rename the file."
            )
        return file.stem, file

    def _missing(self, names: list[str]) -> ArgumentError:
        nearest = difflib.get_close_matches(self.name, names, n=1)
        way_out = f"Did you mean {nearest[0]!r}?" if nearest else "Define it at the top level."
        return ArgumentError(f"{self.place} has no {self.name!r}. {way_out}")


def _search_first(folder: str) -> None:
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)


def _find(name: str) -> Path | None:
    """A module's file. ``importlib.util.find_spec`` would import the packages above it."""
    top, *inner = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # It is imported already and came from no file, like __main__.
        return None
    for part in inner:
        folders = list(spec.submodule_search_locations or []) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
    if spec is None:
        raise ArgumentError(f"There is no module {name!r} in {os.getcwd()}, nor is one installed.")
    return Path(spec.origin) if spec.origin and spec.has_location else None


def _explain(error: BaseException) -> str:
    """The traceback from the user's own first line."""
    report = traceback.TracebackException.from_exception(error)
    machinery = (__file__, importlib.__file__, "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(machinery)]
    text = "".join(report.format()).rstrip()
    if isinstance(error, SystemExit):
        text += '\nPut what a script does under `if __name__ == "__main__":`, or use `command`.'
    return text
