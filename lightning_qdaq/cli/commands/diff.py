"""``qdaq diff``."""

from __future__ import annotations

import sys
from pathlib import Path

from lightning_qdaq.store.folder import read_state
from lightning_qdaq.sweep.versions.stored import diff_of_results
from lightning_qdaq.text import printable


def execute(folder: Path) -> int:
    diff = diff_of_results(read_state(folder.resolve()))
    # Only a terminal obeys control characters. Elsewhere the diff must still apply as a patch.
    print(printable(diff, keep="\n\t") if sys.stdout.isatty() else diff, end="")
    return 1 if diff else 0
