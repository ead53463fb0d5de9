"""``qdaq report``."""

from __future__ import annotations

from pathlib import Path

from lightning_qdaq.analysis.loading import load_results
from lightning_qdaq.errors import FolderError
from lightning_qdaq.objective import ScoreRule
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.system.files import tail
from lightning_qdaq.text import printable

_SIGNATURE = "<footer>Written by lightning-qdaq"


def execute(
    folders: list[Path],
    output: Path | None,
    monitor: str | None,
    mode: Mode | None,
    score: ScoreRule | None,
    by: list[str] | None,
) -> int:
    results = load_results(*folders, monitor=monitor, mode=mode, score=score, by=by)
    page = results.save_html(output or _default_page(folders[0]))
    print(printable(f"Wrote {page}"))
    return 0


def _default_page(folder: Path) -> Path:
    """Return the page in the sweep's folder, unless that is a file of the user's."""
    page = folder / "report.html"
    if page.exists() and _SIGNATURE not in tail(page, 200):
        raise FolderError(
            f"{page} is no report of a sweep. Pass --output with another path, or move it away."
        )
    return page
