"""The kinds of file that are frozen, their names, and reading them past the overlay."""

from __future__ import annotations

import io
import os
import stat
import sys
from contextlib import suppress

SETTINGS = (".yaml", ".yml", ".json", ".toml", ".cfg", ".conf", ".ini", ".gin", ".jsonnet")
SHELL_SCRIPTS = (".sh", ".bash")
SERVED_KINDS = (*SETTINGS, ".py")
MAX_SETTINGS_BYTES = 1_000_000
COPIES = ".code"  # In the sweep's folder.
# In each copy: the files below the project's root, and those from elsewhere.
PROJECT, OUTSIDE = "project", "outside"

# Python's own functions, which see the disk as it is while ``patches`` has replaced them.
real_open, real_open_code, real_stat, real_access = io.open, io.open_code, os.stat, os.access

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_installed: dict[str, set[str]] = {}


class OwnRead(str):
    """A path that this package reads, and the trial does not."""


def exists(path: str) -> bool:
    return real_access(path, os.F_OK)


def read_small(path: str) -> bytes | None:
    """Return what really lies at ``path``; nothing if it is missing, a pipe, or large settings."""
    with suppress(OSError, ValueError):
        status = real_stat(path)
        is_small = path.endswith(".py") or status.st_size <= MAX_SETTINGS_BYTES
        if stat.S_ISREG(status.st_mode) and is_small:
            with io.FileIO(OwnRead(path)) as file:
                return file.readall()
    return None


def raw_digest(text: bytes) -> str:
    import hashlib

    return hashlib.sha256(text).hexdigest()[:16]


def is_in(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def is_library(path: str) -> bool:
    return is_installed(path) or is_in(path, _STANDARD_LIBRARY)


def is_installed(path: str) -> bool:
    """Return whether an installer has put it there, also as ``pip install --target`` does."""
    if "site-packages" in path or "dist-packages" in path:
        return True
    for folder in (*sys.path, *_installed):
        if isinstance(folder, str) and folder and path.startswith(folder + os.sep):
            top = path[len(folder) + 1 :].partition(os.sep)[0]
            if top in installed_in(folder):
                return True
    return False


def installed_in(folder: str) -> set[str]:
    """Return the entries of a folder that the records of its distributions list.

    From then on ``is_installed`` knows them, also if only a program has the folder on its path.
    """
    if folder not in _installed:
        tops = _installed[folder] = set()
        with suppress(OSError):
            for entry in os.listdir(folder):
                if entry.endswith(".dist-info"):
                    with suppress(OSError), io.FileIO(f"{folder}/{entry}/RECORD") as record:
                        lines = os.fsdecode(record.readall()).splitlines()
                        tops.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return _installed[folder]


def file_name(path: str, root: str) -> str:
    """Return the name by which a sweep knows a file: its path from the project's ``root``."""
    path = os.path.abspath(path)
    if not is_in(path, root):  # It may still lead there, through a link.
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return os.path.relpath(path, root)


def place_in_copy(name: str) -> str:
    """Return where a copy keeps a file. Those above the root lie by how far above they are."""
    parts = name.split(os.sep)
    levels = parts.count(os.pardir)
    return os.sep.join([OUTSIDE, str(levels), *parts[levels:]] if levels else [PROJECT, name])
