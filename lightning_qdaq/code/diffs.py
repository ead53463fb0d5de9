"""Show how files differ from a frozen copy."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable

from lightning_qdaq.code import digests, overlay
from lightning_qdaq.code.frozen import FrozenCopy
from lightning_qdaq.redaction import redact_text


def diff_to_today(files: Iterable[tuple[FrozenCopy, str]], root: str) -> str:
    """Return a unified diff from each copy's file of that name to the one in ``root``.

    A name that its copy lacks is passed over. Secrets are redacted.
    """
    parts: dict[str, None] = {}
    for copy, name in sorted(set(files), key=lambda file: (file[1], file[0].folder)):
        before = copy.text(name)
        if before is None:
            continue
        now = overlay.read_small(os.path.join(root, name))
        if now is None and name.startswith(os.pardir):  # It has not moved with the project.
            now = overlay.read_small(os.path.join(copy.root, name))
        if now != before:
            parts[_unified(name, before, now)] = None
    return redact_text("".join(parts))


def config_files(copy: FrozenCopy) -> list[str]:
    """Return the files that Hydra may have composed a job's config from."""
    return [name for name in copy.names() if name.endswith(".yaml")]


def edited_config_files(copy: FrozenCopy, root: str) -> list[str]:
    def is_edited(name: str) -> bool:
        before, now = copy.text(name) or b"", overlay.read_small(os.path.join(root, name)) or b""
        return before != now and digests.of_file(name, before) != digests.of_file(name, now)

    return list(filter(is_edited, config_files(copy)))


def _unified(name: str, before: bytes, now: bytes | None) -> str:
    target = os.devnull if now is None else f"b/{name}"
    lines = difflib.unified_diff(_lines(before), _lines(now or b""), f"a/{name}", target)
    ended = (n if n.endswith("\n") else f"{n}\n\\ No newline at end of file\n" for n in lines)
    return "".join(ended) or f"--- a/{name}\n+++ {target}\n"


def _lines(text: bytes) -> list[str]:
    return [line.decode(errors="backslashreplace") for line in text.splitlines(keepends=True)]
