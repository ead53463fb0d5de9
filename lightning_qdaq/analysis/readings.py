"""Which of a trial's numbers stands for a metric."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal

from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.labels import row_names
from lightning_qdaq.analysis.ranking import Reading, Row, rank, read_score
from lightning_qdaq.analysis.values import CLOCKS, as_number, numeric_metrics
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.objective import Objective
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.text import printable

At = Literal["last", "best"]


def score_name(trials: Iterable[TrialResult], monitor: str | None) -> str:
    """Return the monitor's name, unless the scores are numbers that the function returned."""
    if monitor is None:
        return "score"
    returned = any(
        trial.score is not None
        and not math.isnan(trial.score)
        and trial.score != as_number(trial.best_metrics.get(monitor))
        for trial in trials
    )
    return "score" if returned else monitor


def ranking_notes(
    trials: Sequence[TrialResult], rows: Sequence[Row], objective: Objective, design: Design
) -> list[str]:
    """Return the sentences below a ranking that say what it is ranked by."""
    if all(trial.score is None for trial in trials):
        return []
    if not objective.has_direction:
        return ["Not ranked: pass mode='min' or mode='max' to say which score is better."]
    end = "highest" if objective.mode == "max" else "lowest"
    notes = [f"Ranked by mean {score_name(trials, objective.monitor)}, {end} first."]
    if objective.score == "mean":
        notes.append(f"A trial's score is the mean of each fit's best {objective.monitor}.")
    elif objective.score in ("last", 1):
        notes.append(f"A trial's score is its last {objective.monitor}.")
    elif isinstance(objective.score, int):
        last = f"its last {objective.score} values of {objective.monitor}"
        notes.append(f"A trial's score is the mean of {last}.")
    is_out_of_order = any(below.is_ahead_of(above) for above, below in pairwise(rows))
    if is_out_of_order and any(row.has_lost_seed for row in rows):
        notes.append(
            "A row that lacks a seed is placed by the worst that its mean may be, and leads only "
            "if most of its seeds completed."
        )
    other = _winner_by_last_value(trials, rows, objective, design)
    if other is not None:
        notes.append(
            f"A trial's score is its best {objective.monitor}. With score='last', "
            f"{printable(row_names(rows)[other])} would win."
        )
    return notes


def _winner_by_last_value(
    trials: Sequence[TrialResult], rows: Sequence[Row], objective: Objective, design: Design
) -> int | None:
    """Return the place of the row that would win under ``score="last"``, if it is not the first."""
    if len(rows) < 2 or all(trial.last_score in (None, trial.score) for trial in trials):
        return None
    by_last = [t if t.last_score is None else replace(t, score=t.last_score) for t in trials]
    others = rank(by_last, objective.mode, design)
    winner, former = design.config(others[0].trials[0]), design.config(rows[0].trials[0])
    former_mean = next(row.mean for row in others if design.config(row.trials[0]) == former)
    if not objective.is_better(others[0].mean, than=former_mean):
        return None
    return next(i for i, row in enumerate(rows) if design.config(row.trials[0]) == winner)


def check_metric(metric: str, known: Sequence[str]) -> None:
    if metric not in known:
        listed = printable(", ".join(known))
        way_out = f"Choose one of: {listed}." if known else "None has reported any number."
        raise ArgumentError(f"No trial has reported a number for {metric!r}. {way_out}")


def readings(
    trials: Sequence[TrialResult], monitor: str | None, metric: object, at: At
) -> tuple[dict[str, Reading], list[str]]:
    """Return how to read each metric that a caller has asked for, and notes on that."""
    names = [metric] if isinstance(metric, str) or metric is None else metric
    if not (isinstance(names, list | tuple) and names) or (
        metric is not None and not all(isinstance(name, str) for name in names)
    ):
        raise ArgumentError(f"metric is a metric's name or a list of names, not {metric!r}.")
    known = [] if metric is None else numeric_metrics(trials)
    found: dict[str, Reading] = {}
    for name in names:
        if name is None or (name == "score" and name not in known):
            found[score_name(trials, monitor)] = read_score
        else:
            check_metric(name, known)
            found[name] = _reading(name, "best" if name == monitor else at, monitor)
    others = [name for name, read in found.items() if read is not read_score and name != monitor]
    return found, _best_notes(trials, monitor, others) if at == "best" and monitor else []


def _reading(name: str, at: At, monitor: str | None) -> Reading:
    if at == "last":
        return lambda trial: trial.metrics.get(name)

    def read(trial: TrialResult) -> object:
        value = _beside_score(trial, name)
        return trial.metrics[name] if value is None and _is_final(trial, name, monitor) else value

    return read


def _beside_score(trial: TrialResult, name: str) -> object:
    """Return the metric at the score's report, or at another with the same epoch and step."""
    scored = trial.best_metrics
    if name in scored:
        return scored[name]
    for report in reversed(trial.history):
        shared = [clock for clock in CLOCKS if clock in report and clock in scored]
        if name in report and shared and all(report[clock] == scored[clock] for clock in shared):
            is_comparable = "epoch" in shared or _count_the_same_steps(trial, name)
            return report[name] if is_comparable else None
    return None


def _count_the_same_steps(trial: TrialResult, name: str) -> bool:
    """Return whether ``step`` means the same for the metric as for the score.

    TensorBoard calls every position a step, also where a loss is logged by iteration and an
    accuracy by epoch. The one then ends far beyond the other.
    """
    scored = set(trial.best_metrics).difference(CLOCKS)
    stepped = [report for report in trial.history if isinstance(report.get("step"), int | float)]
    ends = [
        max((report["step"] for report in stepped if not names.isdisjoint(report)), default=0)
        for names in ({name}, scored)
    ]
    return bool(max(ends) + 1 < 2 * (min(ends) + 1))


def _is_final(trial: TrialResult, name: str, monitor: str | None) -> bool:
    """Return whether it has one value, from after training, as a test score has."""
    places = [index for index, report in enumerate(trial.history) if name in report]
    return len(places) == 1 and not any(monitor in r for r in trial.history[places[0] :])


def _best_notes(trials: Sequence[TrialResult], monitor: str, names: Sequence[str]) -> list[str]:
    final = []
    for name in names:
        apart = [t for t in trials if name in t.metrics and _beside_score(t, name) is None]
        if any(_is_final(trial, name, monitor) for trial in apart):
            final.append(name)
        elif len(apart) == sum(name in trial.metrics for trial in trials):
            raise ArgumentError(
                f"No trial reported {name!r} together with its best {monitor!r}. "
                "Report the two in one call or with the same epoch, or use at='last'."
            )
    scored = [name for name in names if name not in final]
    return [
        *([f"At the best {monitor}: {', '.join(scored)}."] if scored else []),
        *([f"Reported only after training: {', '.join(final)}."] if final else []),
    ]
