"""Run an attempt on the frozen copy, and tell the launcher what it uses as it first uses each."""

from __future__ import annotations

import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_qdaq.code import commands, modules, overlay, units
from lightning_qdaq.code.overlay import Overlay, Terms, Usage
from lightning_qdaq.code.units import StoredFingerprint

Send = Callable[[StoredFingerprint], object]

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
_FILE_CLOCK_TICK = 0.01  # A file's time may lag behind the clock by this much.
_PREFIXES = {
    overlay.SERVED: units.USED,
    overlay.LIVE: units.USED_LIVE,
    overlay.WRITTEN: units.USED,
    overlay.VARIABLE: units.READ,
}


@dataclass(frozen=True)
class FrozenCode:
    """What a call's trials must know of its code.

    Attributes:
        root: The project's folder.
        copy: The folder of the frozen copy.
        is_program: Whether the trials run a ``Command``.
        shell: What a shell may run of it.
        inherited: The project's modules that the launcher has loaded, and that a trial may use
            though no import statement of its code names them.
        is_remote: Whether trials may run on other machines than the launcher.
    """

    root: str
    copy: str
    is_program: bool = False
    shell: str = ""
    inherited: tuple[str, ...] = ()
    is_remote: bool = False

    def terms(self, trial_folder: Path, notes: Path, shell: str = "") -> Terms:
        trials, since = str(trial_folder.parent), time.time() - _FILE_CLOCK_TICK
        return Terms(
            self.root, self.copy, trials, str(notes), since, shell[-overlay.MAX_SHELL_CHARACTERS :]
        )


class _Watch:
    """Passes on the notes of the processes that the trial starts."""

    def __init__(self, terms: Terms, send: Send) -> None:
        self._terms, self._send = terms, send
        self._bytes_read = 0
        self._told: set[tuple[str, str]] = set()

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """Return the variables to add to ``given``, so that each Python below has the overlay."""
        path = os.pathsep.join(filter(None, [_STARTUP, given.get("PYTHONPATH")]))
        return {overlay.TERMS_VARIABLE: str(self._terms), "PYTHONPATH": path}

    def pass_on_notes(self) -> None:
        with suppress(FileNotFoundError), io.FileIO(self._terms.notes) as file:
            file.seek(self._bytes_read)
            *notes, _ = file.readall().split(b"\0")
            for note in notes:
                self._bytes_read += len(note) + 1
                how, digest, name = os.fsdecode(note).split(" ", 2)
                self._tell(how, name, digest)

    def _tell(self, how: str, name: str, digest: str) -> None:
        if (how, name) not in self._told:
            self._told.add((how, name))
            digest = units.WRITTEN if how == overlay.WRITTEN else digest
            self._send({_PREFIXES.get(how, how) + name: [name, digest]})


class FunctionWatch(_Watch):
    """Serves and watches this process, its forks and the Pythons that it starts, until closed.

    Modules do not count while the function is being loaded, since a fresh process then imports all
    that the launcher had. Call ``begin`` when the function is about to run.
    """

    def __init__(self, code: FrozenCode, trial_folder: Path, rank: int, send: Send) -> None:
        # An attempt that is killed leaves this file, and the next one passes it on.
        super().__init__(code.terms(trial_folder, trial_folder / f".used-{rank}"), send)
        self._code, self._pid = code, os.getpid()
        self._wired: list[ModuleType] = []
        variables = self.environment(os.environ)
        self._replaced = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        self._overlay = Overlay(self._terms, self._tell_from_any_process)
        self._overlay.usage.counts_code = False
        overlay.start(self._overlay)

    def begin(self) -> None:
        self._overlay.usage.count_code()
        # Under the inline backend, earlier trials have loaded modules too.
        imported = (loader.name for loader, _ in overlay.loaded_texts.values())
        self._wire({*self._code.inherited, *imported})

    def close(self) -> None:
        overlay.stop()
        for module in self._wired:
            module.__class__ = ModuleType
        for name, value in self._replaced.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if os.getpid() == self._pid and os.path.exists(self._terms.notes):
            with suppress(OSError):  # The function may have closed every descriptor.
                self.pass_on_notes()
                os.unlink(self._terms.notes)

    def _tell_from_any_process(self, how: str, name: str, digest: str) -> None:
        if threading.current_thread().name.startswith("qdaq "):
            return  # Under the inline backend, that is the launcher at its own files.
        if os.getpid() == self._pid:
            self._tell(how, name, digest)
        else:  # A fork shares the socket, and must not write to it.
            self._terms.write_note(how, name, digest)

    def _wire(self, names: Iterable[str]) -> None:
        """Importing a module that is loaded opens no file, so notice its first use."""
        self._wired = [sys.modules[n] for n in names if type(sys.modules.get(n)) is ModuleType]
        if not self._wired:
            return
        tell = self._tell_from_any_process

        class Wired(ModuleType):
            def __getattribute__(self, name: str) -> Any:
                contents = super().__getattribute__("__dict__")
                if name in contents and not name.startswith("__"):
                    self.__class__ = ModuleType  # type: ignore[assignment]
                    tell(units.LOADED, contents["__name__"], "")
                return ModuleType.__getattribute__(self, name)

            def __reduce__(self) -> tuple[Any, ...]:
                return import_module, (self.__name__,)

        for module in self._wired:
            module.__class__ = Wired


class ProgramWatch(_Watch):
    """Serves and watches each Python process of a program that is given ``environment``.

    Of any other program, only the files that its ``arguments`` name are known.

    Args:
        scratch: A private folder that lasts as long as the program.
        startup: Further code for each Python process to run before the program's first line.
    """

    def __init__(
        self,
        code: FrozenCode,
        trial_folder: Path,
        scratch: Path,
        arguments: Sequence[str],
        send: Send,
        startup: bytes = b"",
    ) -> None:
        has_shell = not commands.starts_python(arguments)
        shell = code.shell if has_shell else ""
        super().__init__(code.terms(trial_folder, scratch / "notes", shell), send)
        if startup:
            (scratch / overlay.STARTUP).write_bytes(startup)
        self._usage = Usage(self._terms, self._tell)
        words = commands.words_of(arguments)
        self._named = [
            w for w in words if w.endswith((*commands.NAMED_SUFFIXES, *overlay.SETTINGS))
        ]
        for word in words:
            if word.startswith("@"):  # How argparse is given a file of arguments.
                self._usage.used_as_named(word[1:])
        for word in self._named:
            is_read_by_shell = has_shell and not word.endswith((".json", ".py"))
            if is_read_by_shell and not overlay.is_written_by(shell, word):
                self._usage.used_as_named(word)

    def finish(self) -> None:
        """The program has succeeded. What it was named, and Python has not read, it read itself."""
        self.pass_on_notes()
        told = {name for _, name in self._told}
        for word in self._named:
            is_untold = overlay.file_name(word, self._terms.root) not in told
            if is_untold and not overlay.is_written_by(self._terms.shell, word):
                self._usage.used_as_named(word)


def watch_from_now() -> None:
    """Start the overlay in a program that was started without the ``PYTHONPATH`` for it."""
    late = overlay.start_in_program()
    if late:
        script = getattr(sys.modules["__main__"], "__file__", None)
        for path in filter(None, (script, *modules.loaded().values())):
            late.usage.used(os.path.abspath(path))
