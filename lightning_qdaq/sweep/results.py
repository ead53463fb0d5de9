"""What a sweep returns."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from lightning_qdaq.errors import QdaqError
from lightning_qdaq.outcomes import Mode, TrialResult
from lightning_qdaq.reports.summary import Row, Summary, best_trial, count_statuses, summarize
from lightning_qdaq.text import counted


class SweepResults(Sequence[TrialResult]):
    """The trials of a sweep, in the order of the grid.

    Attributes:
        monitor: The metric that ranks trials, if there is one.
        mode: ``"min"`` if a lower score is better, else ``"max"``.
        out: The sweep's folder, or ``None`` for jobs that were started without one.
    """

    def __init__(
        self, trials: Sequence[TrialResult], *, monitor: str | None, mode: Mode, out: Path | None
    ) -> None:
        self._trials = tuple(trials)
        self.monitor = monitor
        self.mode = mode
        self.out = out

    def __len__(self) -> int:
        return len(self._trials)

    @overload
    def __getitem__(self, index: int) -> TrialResult: ...

    @overload
    def __getitem__(self, index: slice) -> SweepResults: ...

    def __getitem__(self, index: int | slice) -> TrialResult | SweepResults:
        if isinstance(index, slice):
            trials = self._trials[index]
            return SweepResults(trials, monitor=self.monitor, mode=self.mode, out=self.out)
        return self._trials[index]

    def __repr__(self) -> str:
        where = "" if self.out is None else f" in {str(self.out)!r}"
        return f"<SweepResults{where}: {count_statuses(self) or 'no trials'}>"

    def summary(self, metric: str | None = None) -> Summary:
        """Return a row per configuration, best mean score first, that prints as a table.

        ``metric`` shows each trial's last value of that metric (its best, for ``monitor``)
        instead of the score. The order stays, so that a test metric never chooses the winner.
        """
        return summarize(self._trials, self.monitor, self.mode, metric)

    @property
    def best_params(self) -> dict[str, Any]:
        """The parameters of the best configuration."""
        return dict(self._best_row().params)

    @property
    def best(self) -> TrialResult:
        """The best trial of the best configuration."""
        return best_trial(self._best_row(), self.mode)

    @property
    def failed(self) -> list[TrialResult]:
        """The trials whose status is ``"failed"`` or ``"timeout"``."""
        return [trial for trial in self._trials if trial.status in ("failed", "timeout")]

    def _best_row(self) -> Row:
        for row in self.summary():
            if row.n:
                return row
        state = count_statuses(self) or counted(0, "trial")
        way_out = " Each trial in .failed has its .error and .log." if self.failed else ""
        raise QdaqError(f"There is no best trial, because none has completed ({state}).{way_out}")
