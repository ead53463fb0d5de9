"""What a sweep returns."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from lightning_qdaq import checks
from lightning_qdaq.analysis.bound import Standard
from lightning_qdaq.analysis.comparison import Comparison, choose_pair, describe_confirmation
from lightning_qdaq.analysis.curves import curve_metrics, learning_curves
from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.display.ranking_table import Ranking
from lightning_qdaq.analysis.doubts import find_doubts, require_winner
from lightning_qdaq.analysis.labels import count_statuses
from lightning_qdaq.analysis.ranking import Row, best_trial, rank, showing
from lightning_qdaq.analysis.readings import At, check_metric, ranking_notes, readings, score_name
from lightning_qdaq.analysis.records import csv_text, data_frame, trial_columns, write_file
from lightning_qdaq.analysis.summary import Summary
from lightning_qdaq.analysis.timing import TimeReport, measure_time
from lightning_qdaq.analysis.verdict import Verdict
from lightning_qdaq.errors import ArgumentError, QdaqError
from lightning_qdaq.objective import Objective, ScoreRule
from lightning_qdaq.outcomes import Mode, TrialResult
from lightning_qdaq.text import printable

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class SweepResults(Sequence[TrialResult]):
    """The trials of a sweep, in the order of the grid.

    Attributes:
        monitor: The metric that ranks trials, if there is one.
        mode: ``"min"`` if a lower score is better, ``"max"`` if a higher one is, or ``None``.
        objective: The two, together with the sweep's ``score``.
        out: The sweep's folder, or ``None`` for jobs that were started without one.

    Example:
        >>> from lightning_qdaq import run_sweep
        >>> results = run_sweep(
        ...     lambda trial: (trial.params["x"] - 2) ** 2,
        ...     {"x": [1, 2, 3]},
        ...     mode="min",
        ...     devices=["cpu"],
        ...     progress=False,
        ... )
        >>> results.best_params
        {'x': 2}
    """

    def __init__(
        self,
        trials: Sequence[TrialResult],
        *,
        monitor: str | None,
        mode: Mode | None,
        out: Path | None,
        design: Design | None = None,
        score: ScoreRule | None = None,
    ) -> None:
        self._trials = tuple(trials)
        self._design = design or Design()
        self.monitor = monitor
        self.mode = mode
        self.objective = Objective(monitor, mode, score)
        self.out = out

    def __len__(self) -> int:
        return len(self._trials)

    @overload
    def __getitem__(self, index: int) -> TrialResult: ...

    @overload
    def __getitem__(self, index: slice) -> SweepResults: ...

    def __getitem__(self, index: int | slice) -> TrialResult | SweepResults:
        if isinstance(index, slice):
            return self._with(self._trials[index], replace(self._design, confirming=()))
        return self._trials[index]

    def __repr__(self) -> str:
        where = "" if self.out is None else f" in {str(self.out)!r}"
        return f"<SweepResults{where}: {count_statuses(self) or 'no trials'}>"

    def summary(
        self,
        metric: str | Sequence[str] | None = None,
        *,
        at: At = "last",
        over: str | Sequence[str] | None = None,
    ) -> Summary:
        """Return a row per configuration, best mean score first, that prints as a table.

        Args:
            metric: One or several to show instead of the score. The order stays, so that a test
                metric never chooses the winner.
            at: ``"last"`` takes each metric's last value, and ``"best"`` its value at the report
                that gave the score. For ``monitor`` it is always the best.
            over: Parameters to leave out, such as ``"fold"``: a seed's value is its mean over
                them. By default the sweep's own; ``[]`` gives each value its row.
        """
        checks.one_of("at", at, ("last", "best"))
        design = self._design if over is None else replace(self._design, over=self._over(over))
        shown, remarks = readings(self._trials, self.monitor, metric, at)
        rows = rank(self._trials, self.mode, design)
        notes = ranking_notes(self._trials, rows, self.objective, design)
        if design.over:
            notes.append(f"A seed's value is its mean over {', '.join(design.over)}.")
        doubts = find_doubts(self._trials, rows, design)
        return Summary(
            Ranking(
                tuple(showing(rows, shown)),
                range(1, len(rows) + 1),
                tuple(shown),
                (*notes, *remarks),
                tuple(doubts),
                self._confirmed(),
            )
        )

    def compare(
        self,
        a: Row | Mapping[str, Any] | None = None,
        b: Row | Mapping[str, Any] | None = None,
        *,
        metric: str | None = None,
        at: At = "last",
        paired: bool = False,
    ) -> Comparison:
        """Return ``a`` minus ``b`` with its interval and p-value, which prints as a sentence.

        Where a side was picked by its score on these same seeds, both allow for that.

        Args:
            a: A row of ``summary()``, or parameters, which stand for the best row that has them. By
                default the sweep's winner.
            b: Likewise. By default the baseline, or else the runner-up.
            metric: By default the score.
            at: As in ``summary``.
            paired: Use the paired t-test over the seeds that both rows have, and not Welch's.
        """
        checks.one_of("at", at, ("last", "best"))
        checks.flag("paired", paired)
        if metric is not None:
            checks.metric_name("metric", metric)
        if a is None or b is None:
            require_winner(self._trials, self.objective)
        design = self._design
        # A row of summary(over=...) is measured against one that is a mean over the same.
        if given := next((row for row in (a, b) if isinstance(row, Row)), None):
            design = replace(design, over=given.over)
        pair = choose_pair(rank(self._trials, self.mode, design), design, a, b)
        trials = [*self._trials, *(trial for row in (pair.a, pair.b) for trial in row.trials)]
        ((name, read),) = readings(trials, self.monitor, metric, at)[0].items()
        return Comparison.of(pair, name, read, paired=paired)

    @property
    def verdict(self) -> Verdict:
        """How sure it is that the first row is the best. It prints as one sentence."""
        self.objective.require_direction("verdict")
        return Verdict.of(self._rows(), score_name(self._trials, self.monitor))

    @property
    def warnings(self) -> list[str]:
        """All that casts doubt on the results. Each names the trials and the remedy."""
        return find_doubts(self._trials, self._rows(), self._design)

    @cached_property
    def confirmation(self) -> SweepResults:
        """The trials that ``confirm`` ran on new seeds; none without it. They rank nothing."""
        return self._with(self._design.confirming, self._confirming)

    @property
    def baseline(self) -> Row | None:
        """The row of the sweep's baseline, if it has one."""
        return next((row for row in self.summary() if row.baseline), None)

    @property
    def best_params(self) -> dict[str, Any]:
        """The parameters of the best configuration."""
        return dict(self._best_row().params)

    @property
    def best(self) -> TrialResult:
        """The best trial of the best configuration."""
        return best_trial(self._best_row(), self.objective.require_direction("best"))

    @property
    def failed(self) -> list[TrialResult]:
        """The trials whose status is ``"failed"`` or ``"timeout"``."""
        return [trial for trial in self._trials if trial.has_failed]

    def time_report(self) -> TimeReport:
        """Return each device's busy share, and the phases of the trials that had a ``Timer``."""
        return measure_time(self._trials)

    def to_pandas(self) -> pandas.DataFrame:
        """Return a row per trial, with a column per parameter and per metric's last value.

        A name that is taken gets the prefix ``params.`` or ``metrics.``. Needs pandas.
        """
        return data_frame(trial_columns(self._trials)).astype({"score": float})

    def to_csv(self, path: str | os.PathLike[str]) -> Path:
        """Write the table of ``to_pandas`` to ``path``, and return that. Needs no pandas.

        Text that a spreadsheet would run as a formula gets a leading apostrophe.
        """
        return write_file(path, csv_text(trial_columns(self._trials)))

    def plot(self, metric: str | None = None, *, ax: Axes | None = None) -> Figure:
        """Draw each configuration's learning curve: the mean over seeds, in a band of one std.

        ``metric`` is by default the monitor, else the first metric reported. The best seven
        configurations have a colour and the others are grey. Returns the figure.
        """
        known = curve_metrics(self._trials, self.monitor)
        if metric is None and not known:
            raise QdaqError(
                "There are no curves to plot: no trial has reported a metric. "
                "Call self.log() in the model, or trial.report()."
            )
        metric = known[0] if metric is None else metric
        check_metric(metric, known)
        from lightning_qdaq.analysis.display.plots import plot_curves

        return plot_curves(learning_curves(self.summary(), metric), ax)

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report to ``path`` as one page that needs no other file, and return the path."""
        from lightning_qdaq.analysis.display.page import render_page

        return write_file(path, render_page(self))

    @cached_property
    def _confirming(self) -> Design:
        design = self._design
        order = [design.config(row.trials[0]) for row in self._rows()] if design.confirming else []
        design = replace(design, dropped={}, standard=Standard(), ran_ahead=(), warnings=())
        return replace(design, confirming=(), confirmed=tuple(order))

    def _with(self, trials: Sequence[TrialResult], design: Design) -> SweepResults:
        return SweepResults(
            trials,
            monitor=self.monitor,
            mode=self.mode,
            out=self.out,
            design=design,
            score=self.objective.score,
        )

    def _rows(self) -> list[Row]:
        return rank(self._trials, self.mode, self._design)

    def _best_row(self) -> Row:
        require_winner(self._trials, self.objective)
        for row in self._rows():
            if row.n:
                return row
        state = count_statuses(self) or "no trials"
        way_out = " Each trial in .failed has its .error and .log." if self.failed else ""
        whole = " a seed with all values of over" if self._design.over else ""
        raise QdaqError(
            f"There is no best trial, because none has completed{whole} ({state}).{way_out}"
        )

    def _over(self, over: str | Sequence[str]) -> tuple[str, ...]:
        known = list(dict.fromkeys(name for trial in self._trials for name in trial.params))
        names = tuple(over) if isinstance(over, list | tuple) else (over,)
        for name in names:
            if name not in known:
                choice = printable(", ".join(known)) or "none"
                raise ArgumentError(
                    f"over names {name!r}, which is no parameter. Choose from: {choice}."
                )
        return tuple(dict.fromkeys(map(str, names)))

    def _confirmed(self) -> Comparison | str | None:
        fresh, design = self.confirmation, self._confirming
        rows = rank(fresh, self.mode, design)
        return describe_confirmation(rows, design, score_name(fresh, self.monitor))
