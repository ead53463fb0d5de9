"""Serve a process's imports and ``open()`` from the frozen copy, and tell what it uses.

Every path stays as it is: only the bytes come from the copy. Follow one ``open("a.yaml")``:

1. ``patches`` has replaced ``open``, and passes the path to the active ``Overlay``.
2. ``scope`` says whether the file is the project's, and gives its name.
3. ``serving`` looks that name up in the copy, whose file is then opened in its place.
4. ``usage`` tells the launcher that the trial has used the file.

``terms`` holds what the launcher gives an attempt, and ``program`` starts all this in a Python that
a trial has started. That may be any Python from 3.8 on, without ``lightning_qdaq``, so it loads
this folder by its path. Hence these modules import each other relatively, import only a little of
the standard library, and hold their own uses of private interfaces.
"""

from .files import (
    COPIES,
    MAX_SETTINGS_BYTES,
    OUTSIDE,
    PROJECT,
    SETTINGS,
    SHELL_SCRIPTS,
    file_name,
    installed_in,
    is_in,
    is_installed,
    is_library,
    place_in_copy,
    raw_digest,
    read_small,
)
from .patches import loaded_texts, start, stop
from .program import PDB_VARIABLE, STARTUP, start_in_program
from .scope import FOREIGN_PACKAGES, MAX_JSON_IN_FOLDER
from .serving import Overlay
from .shell import MAX_SHELL_CHARACTERS, is_written_by
from .terms import TERMS_VARIABLE, Terms
from .usage import LIVE, SERVED, VARIABLE, WRITTEN, Usage

__all__ = [
    "COPIES",
    "FOREIGN_PACKAGES",
    "LIVE",
    "MAX_JSON_IN_FOLDER",
    "MAX_SETTINGS_BYTES",
    "MAX_SHELL_CHARACTERS",
    "OUTSIDE",
    "PDB_VARIABLE",
    "PROJECT",
    "SERVED",
    "SETTINGS",
    "SHELL_SCRIPTS",
    "STARTUP",
    "TERMS_VARIABLE",
    "VARIABLE",
    "WRITTEN",
    "Overlay",
    "Terms",
    "Usage",
    "file_name",
    "installed_in",
    "is_in",
    "is_installed",
    "is_library",
    "is_written_by",
    "loaded_texts",
    "place_in_copy",
    "raw_digest",
    "read_small",
    "start",
    "start_in_program",
    "stop",
]
