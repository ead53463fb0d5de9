"""Show how files differ from a frozen copy."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable

from lightning_qdaq.code import overlay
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


def _unified(name: str, before: bytes, now: bytes | None) -> str:
    target = os.devnull if now is None else f"b/{name}"
    lines = difflib.unified_diff(_lines(before), _lines(now or b""), f"a/{name}", target)
    ended = (n if n.endswith("\n") else f"{n}\n\\ No newline at end of file\n" for n in lines)
    return "".join(ended) or f"--- a/{name}\n+++ {target}\n"


def _lines(text: bytes) -> list[str]:
    return [line.decode(errors="backslashreplace") for line in text.splitlines(keepends=True)]
