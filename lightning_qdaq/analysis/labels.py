"""Trials and rows in words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from lightning_qdaq.analysis.ranking import Row
from lightning_qdaq.analysis.values import parameter_columns, varied
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.text import printable


def count_statuses(trials: Iterable[TrialResult]) -> str:
    """Return a text such as ``5 completed, 1 failed``."""
    counts = Counter(trial.status for trial in trials)
    return ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))


def row_names(rows: Sequence[Row]) -> list[str]:
    """Return the parameters that set each row apart, and the folder of its code if that does."""
    columns = varied(parameter_columns([row.params for row in rows]))

    def name(index: int, row: Row) -> str:
        words = [f"{key}={cells[index]}" for key, cells in columns.items() if key in row.params]
        text = " ".join(words) or row.trials[0].name
        return printable(f"{text} in {row.code}" if row.code else text)

    return [name(index, row) for index, row in enumerate(rows)]


def row_labels(rows: Sequence[Row]) -> list[str]:
    """Return each row's rank and name."""
    return [f"{rank}. {name}" for rank, name in enumerate(row_names(rows), 1)]


def some(names: Sequence[str], separator: str = "; ", *, most: int = 3) -> str:
    """Return the first few names, and how many more there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(names[:most]) + rest
