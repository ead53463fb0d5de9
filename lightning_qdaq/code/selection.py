"""Choose the files to freeze: the project's source and settings, and never its data.

Files are chosen by suffix and size, not by git, so untracked files are among them. A file that
this misses is frozen when a trial first uses it.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

import pathspec

from lightning_qdaq.code import overlay
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.system.origin import code_folder, looks_like_credentials

IGNORE_FILE = ".qdaqignore"
MAX_FILES = 20_000
MAX_BYTES = 200_000_000
_SOURCE = (".py", *overlay.SHELL_SCRIPTS)
_MAX_JSON_FILES = 500  # Further ones are most likely data.
# A folder with no source among so many entries, or that has more other things than this, is data.
_MAX_LISTED, _MAX_OTHER_ENTRIES = 3_000, 200
_NOT_SOURCE = frozenset(
    {"__pycache__", "node_modules", "site-packages", "dist-packages"}
    | {"lightning_logs", "wandb", "mlruns", "mlartifacts", "multirun", "ray_results"}
)
# What marks a folder as an environment, another sweep, or the output of a Hydra program.
_MARKS = frozenset({"pyvenv.cfg", "conda-meta", "journal.jsonl", ".hydra"})
_SWEEPS_OWN = frozenset(
    {
        "trials",
        "replaced",
        "jobs",
        "evaluations",
        "launcher.json",
        "hydra-jobs.json",
        "multirun.yaml",
    }
)
_DATA_FOLDERS = frozenset({"data", "dataset", "datasets", "annotations", "labels"})
_CREDENTIALS_MODULE = re.compile(r"(.*_)?(secrets?|credentials?|passwords?|api_?keys?)\.py")


_Entries = dict[str, os.DirEntry[str]]


class Selection:
    """The rules for the project in ``root``, whose sweep writes into ``out``."""

    def __init__(self, root: str, out: str | None) -> None:
        self._root, self._out = root, out
        patterns = overlay.read_small(os.path.join(root, IGNORE_FILE)) or b""
        lines = patterns.decode("utf-8-sig", errors="replace").splitlines()
        try:
            self._ignored = pathspec.GitIgnoreSpec.from_lines(lines) if lines else None
        except ValueError as error:
            raise ArgumentError(f"{IGNORE_FILE} has a line that is no pattern: {error}") from None

    def admits(self, name: str) -> bool:
        """Return whether the file with this name from the root may be stored."""
        if self._is_ignored(name) or is_credentials(name):
            return False
        if name.endswith(".json"):
            return _DATA_FOLDERS.isdisjoint(name.split(os.sep)[:-1]) or _is_among_configs(name)
        return True

    def scan(self, import_path: Iterable[str]) -> list[str]:
        """Return the names of the files in the project, beside the script and on ``import_path``.

        Raises:
            ArgumentError: They are more than a copy may hold.
        """
        names: dict[str, None] = {}
        size = json_files = 0
        visited: set[str] = set()
        for top in (self._root, str(code_folder()), *_project_folders(import_path)):
            for name, entry in self._files_below(top, visited):
                try:
                    file_size = entry.stat().st_size
                except OSError:  # It has just been deleted.
                    continue
                if not name.endswith(".py") and file_size > overlay.MAX_SETTINGS_BYTES:
                    continue
                if name.endswith(".json"):
                    json_files += 1
                    if json_files > _MAX_JSON_FILES:
                        continue
                names[name] = None
                size += file_size
                if len(names) > MAX_FILES or size > MAX_BYTES:
                    raise self._too_large(names)
        return list(names)

    def _files_below(self, top: str, visited: set[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield the shallowest first."""
        # Not all that lies below these is one project.
        is_shared = top in (os.sep, "/tmp", tempfile.gettempdir(), os.path.expanduser("~"))
        pending = deque([top])
        while pending:
            folder = pending.popleft()
            real = os.path.realpath(folder)
            if real in visited:
                continue
            visited.add(real)
            entries = _list(folder, is_top=folder == top)
            if folder != top and self._is_skipped(folder, entries, is_shared):
                continue
            prefix = os.path.dirname(overlay.file_name(os.path.join(folder, "_"), self._root))
            has_data_json = _count(entries, (".json",)) > overlay.MAX_JSON_IN_FOLDER
            for entry in map(entries.__getitem__, sorted(entries)):
                name = os.path.join(prefix, entry.name)
                if entry.name.startswith(".") or (real == self._out and _is_sweeps_own(entry.name)):
                    continue
                if folder == top and overlay.is_installed(entry.path):
                    continue
                if entry.is_dir():
                    if entry.name not in _NOT_SOURCE and not self._is_ignored(name + os.sep):
                        pending.append(entry.path)
                elif entry.name.endswith((*_SOURCE, *overlay.SETTINGS)) and entry.is_file():
                    is_data = has_data_json and name.endswith(".json")
                    links_to_secret = entry.is_symlink() and is_credentials(os.readlink(entry))
                    if not is_data and not links_to_secret and self.admits(name):
                        yield name, entry

    def _is_skipped(self, folder: str, entries: _Entries, is_shared: bool) -> bool:
        if entries.keys() & _MARKS and os.path.realpath(folder) != self._out:
            return True
        if is_shared:
            return "__init__.py" not in entries
        if _count(entries, _SOURCE):
            return False
        settings = _count(entries, overlay.SETTINGS) - _count(entries, (".json",))
        if os.path.islink(folder) and not settings:  # Most likely to a data set on another disk.
            return True
        return len(entries) - settings > _MAX_OTHER_ENTRIES

    def _is_ignored(self, name: str) -> bool:
        return self._ignored is not None and self._ignored.match_file(name)

    def _too_large(self, names: Iterable[str]) -> ArgumentError:
        fullest = Counter(name.partition(os.sep)[0] for name in names).most_common(1)[0][0]
        return ArgumentError(
            f"The project in {self._root} has more source and settings than a sweep freezes: over "
            f"{MAX_FILES:,} files or {MAX_BYTES // 1_000_000} MB. Most are in {fullest}. List "
            f"what to leave out in a file {IGNORE_FILE} there, as in .gitignore, or start the "
            "sweep from a smaller folder."
        )


def is_credentials(name: str) -> bool:
    if name.endswith(_SOURCE):  # `secret_sharing.py` and `aws/train.py` are code.
        return _CREDENTIALS_MODULE.fullmatch(os.path.basename(name).lower()) is not None
    return looks_like_credentials(name)


def _is_among_configs(name: str) -> bool:
    return any(part.startswith("conf") for part in name.split(os.sep))


def _is_sweeps_own(name: str) -> bool:
    return name in _SWEEPS_OWN or name.startswith(("request-", "answer-"))


def _list(folder: str, *, is_top: bool) -> _Entries:
    """Return a folder's entries, but only the first of a large one that shows no source."""
    with suppress(OSError), os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in itertools.islice(listing, _MAX_LISTED)}
        if is_top or _count(entries, _SOURCE):
            entries |= {entry.name: entry for entry in listing}
        return entries
    return {}


def _count(names: Iterable[str], suffixes: Iterable[str]) -> int:
    joined = "/".join(names) + "/"  # A data set has too many names to ask each.
    return sum(joined.count(f"{suffix}/") for suffix in suffixes)


def importable_from(import_path: Iterable[str]) -> list[str]:
    """Return an import path for the project's modules, those of editable installs too."""
    editable = list(_editable_packages())
    folders = [folder for folder in _project_folders(import_path) if folder not in editable]
    return list(dict.fromkeys([*folders, *map(os.path.dirname, editable)]))


def _project_folders(import_path: Iterable[str]) -> Iterator[str]:
    """Yield the folders that imports are served from, apart from those of libraries."""
    commands = os.path.dirname(sys.executable)
    for entry in (*import_path, *_editable_packages()):
        folder = os.path.abspath(entry)
        packages = (os.path.join(folder, name) for name in overlay.FOREIGN_PACKAGES)
        is_library = overlay.is_library(folder) or any(map(os.path.isdir, packages))
        if not is_library and folder != commands and os.path.isdir(folder):
            overlay.installed_in(folder)  # It may hold libraries beside the user's code.
            yield folder


def _editable_packages() -> Iterator[str]:
    """Yield the folders that setuptools' editable finders map packages to."""
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            mapping = getattr(module, "MAPPING", {})
            if mapping.keys().isdisjoint(overlay.FOREIGN_PACKAGES):
                yield from mapping.values()
