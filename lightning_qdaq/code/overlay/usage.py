"""Tell which files and environment variables a process uses, and which files it writes."""

from __future__ import annotations

import os

from .files import (
    SERVED_KINDS,
    SETTINGS,
    SHELL_SCRIPTS,
    OwnRead,
    exists,
    file_name,
    is_in,
    is_library,
    raw_digest,
    read_small,
)
from .scope import FOREIGN_PACKAGES, JsonAllowance, Scope
from .shell import MAX_SHELL_CHARACTERS, is_written_by, may_be_written_by
from .terms import Terms

TYPE_CHECKING = False  # Importing it from typing would slow each program's start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

# How something was used.
SERVED = "served"  # A file was read from the copy.
LIVE = "live"  # A file was read where it lies.
WRITTEN = "written"  # A file is the trial's own work.
VARIABLE = "variable"  # The project's code read an environment variable.

AUDIT_EVENTS = frozenset(
    ["open", "exec", "compile", "os.rename", "os.remove", "os.system", "subprocess.Popen"]
)


class Usage:
    """Calls ``tell(how, name, digest)`` once for each file or variable. Paths are absolute.

    Attributes:
        counts_code: Whether a Python file that runs is told of.
        written: The paths that this process has written.
        shell: What shells have run for the attempt. It grows by the processes that this one starts.
    """

    def __init__(self, terms: Terms, tell: Callable[[str, str, str], None]) -> None:
        self.terms = terms
        self.scope = Scope(terms)
        self.counts_code = True
        self.written: set[str] = set()
        self.shell = terms.shell
        self._tell = tell
        self._seen: set[str] = set()
        self._read_json, self._written_json = JsonAllowance(), JsonAllowance()
        self._last_source: tuple[str, str | None] | None = None
        self._variables: set[str] = set()
        self._line_that_lists: tuple[object, int] | None = None

    # Files

    def used(self, path: str, copy: str | None = None) -> None:
        """Tell that a file runs or is read, from ``copy`` if that is given."""
        if path in self._seen:
            return
        self._seen.add(path)
        name = self.scope.name_of(path)
        if name is None or (path.endswith(".py") and not self.counts_code):
            return
        if copy is None and not exists(self.terms.frozen_path(name)):
            if path.endswith(SETTINGS) and self.terms.is_new(path):  # Some trial has just made it.
                if is_written_by(self.shell, path) or may_be_written_by(self.shell, path):
                    self.wrote(path)
                return
            if not exists(path) or not self._read_json.admit(path):
                return
        text = read_small(copy or path)
        if text is not None:
            self._tell(SERVED if copy else LIVE, name, raw_digest(text))

    def used_as_named(self, word: str) -> None:
        """Tell of a file that an unwatched program was given. It counts wherever it lies."""
        path = os.path.abspath(word)
        if not os.path.isfile(path) or is_library(path) or is_in(path, self.terms.trials):
            return
        text = read_small(path)
        if path.endswith(".json") and self.terms.is_new(path):
            self.wrote(path)
        elif text is not None:
            self._tell(LIVE, file_name(path, self.terms.root), raw_digest(text))

    def opened_source(self, path: str, copy: str | None) -> None:
        """Remember a Python file that is read as text. It counts only if it is compiled next."""
        self._last_source = path, copy

    def count_code(self) -> None:
        """From now on, tell of each Python file that runs."""
        self.counts_code = True
        self._seen = {path for path in self._seen if not path.endswith(".py")}

    def wrote(self, path: str) -> None:
        """Tell that the trial writes a file, and take it out of the copy for all trials."""
        if path in self.written:
            return
        self.written.add(path)
        self._seen.add(path)
        name = self.scope.name_of(path)
        if name is None:
            return
        try:
            os.unlink(self.terms.frozen_path(name))
        except OSError:
            if not self._written_json.admit(path):
                return
        self._tell(WRITTEN, name, "")

    # Environment variables

    def read_variable(self, name: str, frame: FrameType | None) -> None:
        """Tell of a variable, if the code in ``frame`` that reads it is the project's."""
        if name in self._variables:
            return
        frame = _reader_of_variables(frame)
        if frame is None or (frame.f_code, frame.f_lineno) == self._line_that_lists:
            return
        if str(frame.f_globals.get("__name__")).partition(".")[0] in FOREIGN_PACKAGES:
            return
        file = frame.f_code.co_filename
        is_script = frame.f_globals.get("__name__") == "__main__" and not is_library(file)
        if is_script or (os.path.isabs(file) and self.scope.name_of(file)):
            self._variables.add(name)
            self._tell(VARIABLE, name, "")

    def list_variables(self, frame: FrameType | None) -> None:
        """Remember a line such as ``dict(os.environ)``, which reads all and depends on none."""
        frame = _reader_of_variables(frame)
        self._line_that_lists = (frame.f_code, frame.f_lineno) if frame else None

    # Python's audit events, which also show what goes past the replaced ``open``

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        """Take one of the ``AUDIT_EVENTS``."""
        if event == "open":
            self._hear_open(args[0], flags=args[2])
        elif event == "os.remove":
            self._hear_change(args[0], dir_fd=args[1])
        elif event == "os.rename":
            self._hear_change(args[1], dir_fd=args[3])
        elif event == "exec" and not args[0].co_filename.startswith("<"):
            self.used(os.path.abspath(args[0].co_filename))
        elif event == "compile":
            self._hear_compile(*args)
        elif event == "os.system":
            self._hear_process(["sh", args[0]])
        elif event == "subprocess.Popen":
            self._hear_process(args[1])

    def _hear_open(self, file: Any, flags: int) -> None:
        path = os.fsdecode(file)
        if not path.endswith(SERVED_KINDS) or type(file) is OwnRead:
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.wrote(os.path.abspath(path))
        elif not path.endswith(".py"):
            self.used(os.path.abspath(path))

    def _hear_change(self, file: Any, dir_fd: int) -> None:
        path = os.fsdecode(file)
        # shutil.rmtree names each file from its own folder, and not from the working one.
        is_elsewhere = dir_fd >= 0 and not os.path.isabs(path)
        if path.endswith(SERVED_KINDS) and not is_elsewhere:
            self.wrote(os.path.abspath(path))

    def _hear_compile(self, source: object, file: object) -> None:
        """Notice ``exec(open(path).read())``, and configs that are Python files."""
        if self._last_source and str(file).startswith("<") and isinstance(source, bytes):
            path, copy = self._last_source
            self._last_source = None
            text = read_small(copy or path) if self.scope.name_of(path) else None
            if text is not None and text.split() == source.split():
                self.used(path, copy)

    def _hear_process(self, arguments: list[Any]) -> None:
        command = " ".join(map(os.fsdecode, arguments))
        scripts = [os.path.abspath(w) for w in command.split() if w.endswith(SHELL_SCRIPTS)]
        texts = [os.fsdecode(read_small(script) or b"") for script in scripts]
        self.shell = "\n".join([self.shell, command, *texts])[-MAX_SHELL_CHARACTERS:]
        for script in scripts:
            self.used(script)


def _reader_of_variables(frame: FrameType | None) -> FrameType | None:
    """Return the first frame that is not one of the layers of ``os.getenv``."""
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", "posixpath"):
        frame = frame.f_back
    return frame
