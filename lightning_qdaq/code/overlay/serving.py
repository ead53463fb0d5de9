"""Decide whether a file or a module comes from the frozen copy."""

from __future__ import annotations

import io
import marshal
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader

from .files import exists, raw_digest, read_small, real_open
from .shell import is_written_by, may_be_written_by
from .terms import Terms
from .usage import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType


class Overlay:
    """The frozen copy, as one attempt sees it. ``patches.start`` puts it into effect.

    Attributes:
        usage: Calls ``tell`` for what is served, and for all else that the process uses.
    """

    def __init__(self, terms: Terms, tell: Callable[[str, str, str], None]) -> None:
        self.usage = Usage(terms, tell)
        self._terms = terms
        self._listings: dict[str, set[str]] = {}

    def copy_of(self, path: str) -> str | None:
        """Return the frozen file to read in the place of the absolute ``path``, if there is one."""
        name = self.usage.scope.name_of(path)
        if name is None or path in self.usage.written:
            return None
        copy, shell = self._terms.frozen_path(name), self.usage.shell
        if not exists(copy):
            return None
        if not (shell and self._terms.is_new(path)) or read_small(path) == read_small(copy):
            return copy
        # It has changed during this attempt: by an editor, or by the trial's own shell.
        if is_written_by(shell, path):
            self.usage.wrote(path)
            return None
        # If that is unclear, the trial gets it as it lies, and the launcher stops as for an edit.
        return None if may_be_written_by(shell, path) else copy

    def serve(self, path: str, *, runs: bool = False) -> str | None:
        """Return ``copy_of`` a file that is about to be read, or to run, and tell of that use."""
        path = os.path.abspath(path)
        copy = self.copy_of(path)
        if runs or not path.endswith(".py"):
            self.usage.used(path, copy)
        else:  # Tracebacks and loggers read code that does not run.
            self.usage.opened_source(path, copy)
        return copy

    def frozen_spec(self, folder: str, fullname: str) -> ModuleSpec | None:
        """Return the spec of a module that the copy has in ``folder``."""
        tail = fullname.rpartition(".")[2]
        path = os.path.join(folder, tail)
        entries = self._listing(folder)
        is_folder = tail in entries
        if is_folder and "__init__.py" in self._listing(path):
            file, locations = os.path.join(path, "__init__.py"), [path]
        elif f"{tail}.py" in entries:
            file, locations = f"{path}.py", None
        elif is_folder:
            spec = ModuleSpec(fullname, None)
            spec.submodule_search_locations = [path]
            return spec
        else:
            return None
        spec = ModuleSpec(fullname, SourceFileLoader(fullname, file), origin=file)
        spec.has_location, spec.submodule_search_locations = True, locations
        return spec

    def has_folder(self, folder: str) -> bool:
        return bool(self._listing(folder))

    def compile(self, path: str, text: bytes) -> CodeType:
        """Compile through a cache of the sweep's own: ``__pycache__`` follows the live file."""
        key = raw_digest(repr((path, sys.version, sys.flags.optimize)).encode() + text)
        cached = os.path.join(self._terms.copies, "bytecode", key)
        with suppress(OSError, EOFError, ValueError), io.FileIO(cached) as file:
            code: CodeType = marshal.loads(file.readall())
            return code
        code = compile(text, path, "exec", dont_inherit=True)
        with suppress(OSError):
            draft = f"{cached}.{os.urandom(4).hex()}"
            with real_open(draft, "wb") as output:
                marshal.dump(code, output)
            os.replace(draft, cached)
        return code

    def _listing(self, folder: str) -> set[str]:
        """Return the entries that a folder of the project has in the copy."""
        if folder not in self._listings:
            self._listings[folder] = set()
            any_file = self.usage.scope.name_of(os.path.join(os.path.abspath(folder), "_"))
            if any_file is not None:
                with suppress(OSError):
                    frozen_folder = os.path.dirname(self._terms.frozen_path(any_file))
                    self._listings[folder] = set(os.listdir(frozen_folder))
        return self._listings[folder]
