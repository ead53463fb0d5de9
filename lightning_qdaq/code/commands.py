"""What can be known of a ``Command``'s code from its template and the files that it names."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol, runtime_checkable

from lightning_qdaq.code import overlay
from lightning_qdaq.code.modules import Reader

# Not JSON, which is as often a program's output. It counts once a trial has read it.
NAMED_SUFFIXES = (".py", *overlay.SHELL_SCRIPTS, ".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin")
_MAKEFILE = "Makefile"
_PATH_IN_SHELL = re.compile(r"[\w./-]+")
_SHELL_COMMENT = re.compile(r"(?:^|\s)#.*")
_PYTHON = re.compile(r"(python|pypy)[\d.]*")
_PASSES_ON = ("env", "nice", "nohup", "time", "uv", "poetry", "pdm", "pixi", "pipenv", "run")
_IGNORES_PYTHONPATH = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")


@runtime_checkable
class Program(Protocol):
    """A ``Command``, whose code is on disk and not in this process."""

    template: list[str]
    env: dict[str, str]
    scrape: dict[str, re.Pattern[str]]
    metrics_file: str | None

    def check_program(self) -> None: ...


@dataclass(frozen=True)
class NamedFiles:
    """The files that a template names, and those that its shell scripts name in turn.

    Attributes:
        texts: Each one's text, by the word that names it.
        shell: All of the template and its shell scripts that a shell may run, without comments.
    """

    texts: dict[str, bytes]
    shell: str


def words_of(arguments: Sequence[str]) -> list[str]:
    """Return what may be a path in each argument, as in ``--config=a.yaml``."""
    return [argument.rpartition("=")[2] for argument in arguments if "\0" not in argument]


def named_files(template: Sequence[str], read: Reader) -> NamedFiles:
    shell = "" if starts_python(template) else " ".join(template)
    pending = [*_PATH_IN_SHELL.findall(shell), *reversed(words_of(template))]
    if os.path.basename(template[0]) == "make":
        pending.append(_MAKEFILE)
    texts: dict[str, bytes] = {}
    while pending:
        word = pending.pop()
        is_program = word == template[0] and os.sep in word and not os.path.isabs(word)
        is_program = is_program or word == _MAKEFILE
        if word in texts or not (is_program or word.endswith(NAMED_SUFFIXES)):
            continue
        text = read(os.path.abspath(word))
        if text is None or b"\0" in text:
            continue
        texts[word] = text
        if word.endswith(overlay.SHELL_SCRIPTS) or (is_program and shell):
            script = _SHELL_COMMENT.sub("", os.fsdecode(text))
            shell += f"\n{script}"
            pending += _PATH_IN_SHELL.findall(script)
    inputs = {word: text for word, text in texts.items() if not overlay.is_written_by(shell, word)}
    return NamedFiles(inputs, shell)


def run_modules(template: Sequence[str]) -> list[str]:
    """Return the modules that ``-m`` may run."""
    names = [after for word, after in pairwise(template) if word == "-m"]
    return [*names, *(f"{name}.__main__" for name in names)]


def starts_python(arguments: Sequence[str]) -> bool:
    """Return whether the program is a Python that will start the overlay, with no shell before."""
    words = [word for word in arguments if word not in _PASSES_ON]
    if not words:
        return False
    if _PYTHON.fullmatch(os.path.basename(words[0])):
        return not (words[1:] and _IGNORES_PYTHONPATH.fullmatch(words[1]))
    folders = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    with suppress(OSError), open(shutil.which(words[0], path=folders) or "", "rb") as file:
        first_line = file.readline(500)
        return first_line.startswith(b"#!") and b"python" in first_line
    return False
