"""Write values and paths so that Hydra's override grammar reads them as they are."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lightning_qdaq.command.command_line import as_text

_PLAIN_WORD = re.compile(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z][A-Za-z0-9_./-]*")
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+%@:|?*$ -]+")
# Such as ckpt_path={checkpoint}, unless the template has put the value in quotes.
_UNQUOTED_OVERRIDE = re.compile(r"[+~]*\w[\w./@-]*=[^'\"]*")
_ALIASES = "aliases"  # In the sweep's folder.


def override(name: str, value: object) -> str:
    """Return the override that sets ``name`` to ``value``."""
    return f"{name}={_written(value)}"


def is_unquoted_override(word: str) -> bool:
    return _UNQUOTED_OVERRIDE.fullmatch(word) is not None


def plain_path_to(trial_folder: Path, scratch: Path) -> Path:
    """Return a path that needs no quotes, which other programs would take for part of it.

    A link in the sweep's folder is preferred, since a program may store the path.
    """
    if _PLAIN_PATH.fullmatch(str(trial_folder)):
        return trial_folder
    name = re.sub(r"[^A-Za-z0-9._-]", "_", trial_folder.name)
    lasting = trial_folder.parent.parent / _ALIASES / name
    relative = Path(os.path.relpath(trial_folder, lasting.parent))
    for link, target in ((lasting, relative), (scratch / name, trial_folder)):
        if _PLAIN_PATH.fullmatch(str(link)):
            with suppress(OSError):  # It exists already, or the file system has no links.
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(target)
            if os.path.realpath(link) == os.path.realpath(trial_folder):
                return link
    return trial_folder


def _written(value: object) -> str:
    if value is None:
        return "null"
    if type(value) in (bool, int, float):
        return repr(value).lower()
    if isinstance(value, list | tuple | range):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{_key(key)}:{_written(item)}' for key, item in value.items())}}}"
    text = as_text(value)
    if _PLAIN_WORD.fullmatch(text):
        return text
    # A backslash escapes only before a quote, the closing one included.
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), text)
    return f"'{escaped}'"


def _key(key: object) -> str:
    """Return a dict's key with escapes, since it cannot be quoted."""
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", as_text(key))
