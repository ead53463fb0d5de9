"""Tell the project's files from those of libraries, the system, caches and the sweep itself."""

from __future__ import annotations

import itertools
import os
import sys

from .files import exists, file_name, is_in, is_library
from .terms import Terms

# Never the user's, even when they are installed from a checkout.
FOREIGN_PACKAGES = (
    *("lightning_qdaq", "lightning", "pytorch_lightning", "torch", "ray"),
    "_qdaq_overlay",  # This package, in a program that has loaded it by its path.
)
# Labels and annotations are JSON too. Many of them, in a folder or in all, are taken for data.
MAX_JSON_IN_FOLDER, _MAX_JSON = 200, 50

_FOREIGN = (*FOREIGN_PACKAGES, "lightning_qdaq.callbacks", "lightning_qdaq.datamodules")
_SYSTEM = ("/etc", "/usr", "/var", "/proc", "/sys", "/dev", "/run", "/tmp", "/private")
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_CHECKOUT = os.path.dirname(_PACKAGE)
_HYDRA_PLUGIN = os.path.join(_CHECKOUT, "hydra_plugins", "qdaq_launcher.py")
_MAX_REMEMBERED = 10_000


class Scope:
    """Names the project's files."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._temporary = os.environ.get("TMPDIR") or "/tmp"
        self._locks = os.environ.get("QDAQ_LOCK_DIR") or "/tmp"  # The queue's notes are JSON.
        self._names: dict[str, str | None] = {}

    def name_of(self, path: str) -> str | None:
        """Return the name of the file at the absolute ``path``, if it is the project's."""
        if path not in self._names:
            if len(self._names) > _MAX_REMEMBERED:
                self._names.clear()
            self._names[path] = self._find_name(path)
        return self._names[path]

    def _find_name(self, path: str) -> str | None:
        if is_library(path) or is_in(path, self._terms.copies):
            return None
        name = file_name(path, self._terms.root)
        if exists(self._terms.frozen_path(name)):
            return name
        folders = [part for part in name.split(os.sep)[:-1] if part != os.pardir]
        if any(part.startswith((".", "torchinductor_")) for part in folders):  # A cache.
            return None
        real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        return None if any(is_in(real, place) for place in self._foreign_places()) else name

    def _foreign_places(self) -> list[str]:
        out = os.path.dirname(self._terms.copies)
        shared = [*_SYSTEM, sys.prefix, self._temporary, self._locks, out, self._terms.trials]
        # A project may well lie in /usr/src, in /tmp or in the sweep's folder.
        places = [folder for folder in shared if not is_in(self._terms.root, folder)]
        places += [os.path.join(sys.prefix, "bin"), _PACKAGE, _HYDRA_PLUGIN]
        for package in _FOREIGN:
            places += map(os.path.realpath, getattr(sys.modules.get(package), "__path__", ()))
        return places


class JsonAllowance:
    """Takes a trial's first few JSON files for settings, and the rest for data."""

    def __init__(self) -> None:
        self._left = _MAX_JSON
        self._is_crowded: dict[str, bool] = {}

    def admit(self, path: str) -> bool:
        """Return whether a file is no data. One of JSON then uses up a place."""
        if not path.endswith(".json"):
            return True
        if self._left <= 0:
            return False
        folder = os.path.dirname(path)
        if folder not in self._is_crowded:
            with os.scandir(folder) as entries:
                first = itertools.islice(entries, 10 * MAX_JSON_IN_FOLDER)
                count = sum(entry.name.endswith(".json") for entry in first)
            self._is_crowded[folder] = count > MAX_JSON_IN_FOLDER
        if self._is_crowded[folder]:
            return False
        self._left -= 1
        return True
