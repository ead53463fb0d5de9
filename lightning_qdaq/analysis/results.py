"""What a sweep returns."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from lightning_qdaq import checks
from lightning_qdaq.analysis.comparison import Comparison, choose_pair
from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.display.curves import curve_metrics, curve_panels
from lightning_qdaq.analysis.display.paper_table import PaperTable, make_paper_table
from lightning_qdaq.analysis.display.records import (
    csv_text,
    data_frame,
    params_json,
    row_json,
    trial_columns,
    trial_json,
    verdict_json,
    write_file,
)
from lightning_qdaq.analysis.display.summary import Summary, summarize
from lightning_qdaq.analysis.display.timing import TimeReport, measure_time
from lightning_qdaq.analysis.doubts import require_winner
from lightning_qdaq.analysis.evaluations import unevaluated
from lightning_qdaq.analysis.groups import Group, Study
from lightning_qdaq.analysis.labels import count_statuses, some
from lightning_qdaq.analysis.ranking import Row, best_trial, rank
from lightning_qdaq.analysis.readings import At, check_metric, readings
from lightning_qdaq.analysis.verdict import Verdict
from lightning_qdaq.errors import ArgumentError, QdaqError, SweepError
from lightning_qdaq.objective import Objective, ScoreRule
from lightning_qdaq.outcomes import Mode, TrialResult
from lightning_qdaq.text import printable
from lightning_qdaq.trial import Trial

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Names = str | Sequence[str]


class SweepResults(Sequence[TrialResult]):
    """The trials of a sweep, in the order of the grid.

    Attributes:
        monitor: The metric that ranks trials, if there is one.
        mode: ``"min"`` if a lower score is better, ``"max"`` if a higher one is, or ``None``.
        objective: The two, together with the sweep's ``score``.
        by: The parameters whose values make the groups; none if the sweep is one contest.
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
        self.by = self._design.by
        self.out = out
        self._study = Study(self._trials, self._design, self.objective)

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

    # Parts of the results

    def where(self, params: Mapping[str, Any] | None = None, /, **more: Any) -> SweepResults:
        """Return the results of the trials that have these parameters, with their confirmation.

        A class or a function may be given by its name. An unknown name or value is an error.
        """
        if not isinstance(params, Mapping | None):
            raise ArgumentError(
                f"where takes parameters, as in where(lr=0.1) or where({{'lr': 0.1}}), not "
                f"{params!r}."
            )
        part = self._study.where({**(params or {}), **more})
        return self._with(part.trials, part.design)

    @property
    def groups(self) -> list[SweepResults]:
        """The results of each group, in the order of the grid. Without ``by`` there is one."""
        if len(self._study.groups) == 1:
            return [self]
        return [self._with(group.trials, group.design) for group in self._study.groups]

    @property
    def group_params(self) -> dict[str, Any]:
        """The values of ``by``, for results that are one group."""
        return dict(self._only_group("group_params").params)

    @cached_property
    def confirmation(self) -> SweepResults:
        """The trials that ``confirm`` ran on new seeds; none without it. They rank nothing."""
        order = [config for g in self._study.groups for config in g.confirmation.design.confirmed]
        return self._with(self._design.confirming, self._design.of_confirmation(order))

    @property
    def failed(self) -> list[TrialResult]:
        """The trials whose status is ``"failed"`` or ``"timeout"``."""
        return [trial for trial in self._trials if trial.has_failed]

    # Who won

    def summary(
        self, metric: Names | None = None, *, at: At = "last", over: Names | None = None
    ) -> Summary:
        """Return a row per configuration, best mean score first, that prints as a table.

        Under ``by`` the rows come group by group.

        Args:
            metric: One or several to show instead of the score. The order stays, so that a test
                metric never chooses the winner.
            at: ``"last"`` takes each metric's last value, and ``"best"`` its value at the report
                that gave the score. For ``monitor`` it is always the best.
            over: Parameters to leave out, such as ``"fold"``: a seed's value is its mean over
                them. By default the sweep's own; ``[]`` gives each value its row.
        """
        checks.one_of("at", at, ("last", "best"))
        study = self._study
        if over is not None:
            study = study.averaged_over(study.parameter_names("over", over))
        return summarize(study, metric, at, [*study.doubts, *self._unevaluated])

    @property
    def verdict(self) -> Verdict:
        """How sure it is that the first row is the best. It prints as one sentence."""
        self.objective.require_direction("verdict")
        return self._only_group("verdict").verdict

    @property
    def verdict_lines(self) -> list[str]:
        """Each group's verdict as a sentence, after the group's name. Empty if nothing ranks."""
        return self._study.verdict_lines

    @property
    def winners(self) -> list[Row]:
        """The first row of each group. A group without any finite score has none."""
        self.objective.require_direction("winners")
        require_winner(self._trials, self.objective)
        return [row for row in summarize(self._study, None, "last", ()) if row.leads]

    @property
    def best_params(self) -> dict[str, Any]:
        """The parameters of the best configuration."""
        return dict(self._best_row("best_params").params)

    @property
    def best(self) -> TrialResult:
        """The best trial of the best configuration."""
        return best_trial(self._best_row("best"), self.objective.require_direction("best"))

    @property
    def baseline(self) -> Row | None:
        """The row of the sweep's baseline, if it has one."""
        rows = [row for row in summarize(self._study, None, "last", ()) if row.baseline]
        if len(rows) > 1:
            self._only_group("baseline")
        return rows[0] if rows else None

    @property
    def warnings(self) -> list[str]:
        """All that casts doubt on the results. Each names the trials and the remedy."""
        return [*self._study.doubts, *self._unevaluated]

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
                default the sweep's winner. With several groups, both sides must be given.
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
            self._only_group("default pair to compare")
            require_winner(self._trials, self.objective)
        design = self._design
        # A row of summary(over=...) is measured against one that is a mean over the same.
        given_rows = [side for side in (a, b) if isinstance(side, Row)]
        if given_rows:
            design = replace(design, over=given_rows[0].over)
        pair = choose_pair(rank(self._trials, self.mode, design), design, a, b)
        trials = [*self._trials, *pair.a.trials, *pair.b.trials]
        ((name, read),) = readings(trials, self.monitor, metric, at)[0].items()
        return Comparison.of(pair, name, read, paired=paired)

    # For the paper

    def table(
        self,
        rows: Names,
        columns: Names | None = None,
        *,
        metric: str | None = None,
        mode: Mode | None = None,
        at: At = "last",
        mean_rank: bool = False,
    ) -> PaperTable:
        """Return the paper's table, which prints and exports as a summary does.

        A cell is the configuration with the best *score* among those that fit it. It shows
        ``metric``, from the configuration's confirming seeds if it has them.

        Args:
            rows: The parameter, or the parameters, whose values make the rows.
            columns: Likewise. Without any, the table has one column.
            metric: By default the score.
            mode: The metric's direction, for bold and for ranks. It may be left out if the metric's
                name and the monitor's differ only by ``val`` and ``test``.
            at: As in ``summary``.
            mean_rank: Add a column with each row's mean rank over the columns.
        """
        checks.one_of("at", at, ("last", "best"))
        checks.flag("mean_rank", mean_rank)
        if metric is not None:
            checks.metric_name("metric", metric)
        if mode is not None:
            checks.one_of("mode", mode, ("min", "max"))
        return make_paper_table(self._study, rows, columns, metric, mode, at, mean_rank=mean_rank)

    def plot(
        self,
        metric: str | None = None,
        *,
        ax: Axes | Iterable[Axes] | None = None,
        by: Names | None = None,
    ) -> Figure:
        """Draw learning curves, each the mean over seeds in a band of one standard deviation.

        A panel that holds one group shows all of its configurations, the best seven in colour. One
        that holds several shows each group's winner. Colours are the same in all panels.

        Args:
            metric: By default the monitor, else the first metric reported.
            ax: Where to draw: one Matplotlib ``Axes`` for each panel. By default a new figure.
            by: Draw a panel for each value of this parameter.
        """
        names = self._study.parameter_names("by", by)
        known = curve_metrics(self._trials, self.monitor)
        if metric is None and not known:
            raise QdaqError(
                "There are no curves to plot: no trial has reported a metric. "
                "Call self.log() in the model, or trial.report()."
            )
        metric = known[0] if metric is None else metric
        check_metric(metric, known)
        from lightning_qdaq.analysis.display.plots import plot_curves

        return plot_curves(curve_panels(self._study, metric, names), ax)

    def evaluate(
        self, fn: Callable[[Trial], object], *, name: str | None = None, **options: Any
    ) -> SweepResults:
        """Add metrics to the completed trials, from their checkpoints, and return the new results.

        ``fn`` runs through the device queue for each trial that has a checkpoint, confirming ones
        too, and finds the scored weights in ``trial.checkpoint``. What it reports or returns joins
        the trial's metrics, in the folder too. Scores and rankings stay as they are. A second call
        runs only what is missing, or whose checkpoint or code has changed.

        Args:
            fn: A function of the trial, or a ``Command``.
            name: Tells evaluations apart; by default the function's name. It also names a number
                that ``fn`` returns, and prefixes a metric whose name the trials have already.
            **options: As in ``run_sweep``: ``devices``, ``trials_per_device``, ``timeout``,
                ``stall``, ``retries``, ``on_failure``, ``on_change``, ``threads``,
                ``min_free_fraction``, ``backend``, ``slurm`` and ``progress``.

        Raises:
            SweepError: Evaluations failed. Its ``results`` has the metrics of the others.
        """
        # The one place where results start work, and so import from the layer above them.
        from lightning_qdaq.sweep.evaluation import run_evaluation

        evaluated = run_evaluation(self._trials, self._design, fn, name, options)
        results = self._with(evaluated.trials, evaluated.design)
        if evaluated.failures:
            raise SweepError(evaluated.failures, results)
        return results

    # Exports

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

    def to_dict(self, metric: Names | None = None) -> dict[str, Any]:
        """Return what ``qdaq status --json`` prints of the results. NaN becomes ``None``."""
        is_judged = bool(self._study.verdict_lines)
        groups = [
            {
                "params": params_json(group.params),
                "verdict": verdict_json(group.verdict) if is_judged else None,
            }
            for group in self._study.groups
        ]
        return {
            "verdict": groups[0]["verdict"] if len(groups) == 1 else None,
            "by": list(self.by),
            "groups": groups if self.by else [],
            "trials": [trial_json(trial) for trial in self._trials],
            "summary": [row_json(row) for row in self.summary(metric)],
            "warnings": self.warnings,
            "confirmation": self.confirmation.to_dict() if self.confirmation else None,
        }

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a report to ``path`` as one page that needs no other file, and return the path."""
        from lightning_qdaq.analysis.report.page import render_page

        return write_file(path, render_page(self._study, self.warnings, self.out))

    @property
    def _unevaluated(self) -> list[str]:
        return unevaluated([*self._trials, *self._design.confirming])

    def _with(self, trials: Sequence[TrialResult], design: Design) -> SweepResults:
        return SweepResults(
            trials,
            monitor=self.monitor,
            mode=self.mode,
            out=self.out,
            design=design,
            score=self.objective.score,
        )

    def _only_group(self, what: str) -> Group:
        groups = self._study.groups
        if len(groups) == 1:
            return groups[0]
        raise ArgumentError(
            printable(
                f"These results have {len(groups):,} groups ({some([g.name for g in groups])}), "
                f"and each has its own {what}. Pick one with where({groups[0].as_arguments}), or "
                "see winners and table()."
            )
        )

    def _best_row(self, what: str) -> Row:
        group = self._only_group(what)
        require_winner(self._trials, self.objective)
        completed = [row for row in group.rows if row.n]
        if len(completed) > 1 and not math.isfinite(completed[0].score.mean):
            raise QdaqError(
                "There is no winner: every configuration has a seed without a finite score. "
                "Their logs may show where they diverged."
            )
        if completed:
            return completed[0]
        state = count_statuses(self) or "no trials"
        way_out = " Each trial in .failed has its .error and .log." if self.failed else ""
        whole = " a seed with all values of over" if self._design.over else ""
        raise QdaqError(
            f"There is no best trial, because none has completed{whole} ({state}).{way_out}"
        )
