"""Join what ``evaluate`` has measured to the metrics of the trials."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.labels import some
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.store.evaluations import Evaluation, read_evaluations, still_holds
from lightning_qdaq.text import counted, printable


def with_evaluations(
    trials: Sequence[TrialResult], design: Design
) -> tuple[list[TrialResult], Design]:
    """Return the trials and their design with the evaluations that their folders hold now."""
    joined = _join([*trials, *design.confirming], design)
    return joined[: len(trials)], replace(design, confirming=tuple(joined[len(trials) :]))


def unevaluated(trials: Sequence[TrialResult]) -> list[str]:
    """Return a warning if some trials were evaluated, and others cannot be."""
    metrics = dict.fromkeys(name for trial in trials for name in trial.evaluated)
    names = [
        trial.name
        for trial in trials
        if trial.status == "completed" and not trial.checkpoint and not trial.evaluated
    ]
    if not metrics or not names:
        return []
    text = (
        f"{counted(len(names), 'trial')} ({some(names)}) had no checkpoint to evaluate, and so "
        f"no {some(list(metrics), ', ')}. They saved none, or keep or qdaq clean has deleted it."
    )
    return [printable(text)]


def _join(trials: Sequence[TrialResult], design: Design) -> list[TrialResult]:
    """Return the trials with their evaluations.

    A name that any of the trials has already, from its training or from an earlier evaluation, gets
    the evaluation's name as a prefix in all of them. So one name always means one thing.
    """
    joined = [_without_evaluations(trial) for trial in trials]
    by_name: dict[str, list[tuple[Path, Evaluation]]] = defaultdict(list)
    for root in design.roots:
        for evaluation in read_evaluations(root):
            by_name[evaluation.name].append((root, evaluation))
    if not by_name:
        return joined

    places = {(design.root_of(trial), trial.id): place for place, trial in enumerate(joined)}
    taken = {metric for trial in joined for metric in trial.metrics}
    for name, evaluations in by_name.items():
        added: set[str] = set()
        for root, evaluation in evaluations:
            for measured in evaluation.measurements:
                place = places.get((root, measured.trial_id))
                if place is not None and still_holds(measured.subject, joined[place], root):
                    metrics = {_free(key, name, taken): v for key, v in measured.metrics.items()}
                    joined[place] = _with_metrics(joined[place], metrics)
                    added.update(metrics)
        taken |= added
    return joined


def _free(metric: str, evaluation: str, taken: Collection[str]) -> str:
    while metric in taken:
        metric = f"{evaluation}.{metric}"
    return metric


def _with_metrics(trial: TrialResult, metrics: dict[str, Any]) -> TrialResult:
    # They were measured with the scored weights, so they stand beside the score too.
    return replace(
        trial,
        metrics=trial.metrics | metrics,
        best_metrics=trial.best_metrics | metrics,
        evaluated=tuple(dict.fromkeys((*trial.evaluated, *metrics))),
    )


def _without_evaluations(trial: TrialResult) -> TrialResult:
    if not trial.evaluated:
        return trial

    def own(metrics: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in metrics.items() if name not in trial.evaluated}

    return replace(
        trial, metrics=own(trial.metrics), best_metrics=own(trial.best_metrics), evaluated=()
    )
