"""``qdaq report``."""

from __future__ import annotations

from pathlib import Path

from lightning_qdaq.analysis.loading import load_results
from lightning_qdaq.objective import ScoreRule
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.text import printable


def execute(
    folders: list[Path],
    output: Path | None,
    monitor: str | None,
    mode: Mode | None,
    score: ScoreRule | None,
    by: list[str] | None,
) -> int:
    results = load_results(*folders, monitor=monitor, mode=mode, score=score, by=by)
    page = results.save_html(output or folders[0] / "report.html")
    print(printable(f"Wrote {page}"))
    return 0
