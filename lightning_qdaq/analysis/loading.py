"""``load_results``."""

from __future__ import annotations

import gc
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_qdaq import checks
from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.evaluations import with_evaluations
from lightning_qdaq.analysis.merging import FolderPart, merge
from lightning_qdaq.analysis.readings import check_metric
from lightning_qdaq.analysis.results import SweepResults
from lightning_qdaq.analysis.statistics.bound import Standard
from lightning_qdaq.analysis.values import numeric_metrics
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.objective import Objective, ScoreRule, check_score_rule
from lightning_qdaq.outcomes import DoubtKind, Mode, TrialResult
from lightning_qdaq.store.folder import read_state
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.text import printable


@contextmanager
def _without_collection() -> Iterator[None]:
    """Loading makes many objects and no garbage, so collections would only double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def load_results(
    out: str | os.PathLike[str],
    *others: str | os.PathLike[str],
    monitor: str | None = None,
    mode: Mode | None = None,
    score: ScoreRule | None = None,
    by: str | Sequence[str] | None = None,
) -> SweepResults:
    """Return the results of every trial in the sweep's folder ``out``, also while it runs.

    No user code is imported: classes, functions, enums and dataclasses come back as text.

    Args:
        others: Folders to merge with it. A trial that is in two counts once, and rows of different
            code stay apart.
        monitor: Rank by this metric, and not as the sweep did. Needs ``mode``.
        mode: ``"min"`` if a lower score is better, else ``"max"``.
        score: Which value is a trial's score, as for ``run_sweep``. By default the sweep's own.
        by: The parameters whose values make the groups. By default the sweep's own; ``[]`` ranks
            all trials together.
    """
    groups = None if by is None else checks.parameter_names("by", by)
    for folder in (out, *others):
        if not isinstance(folder, str | os.PathLike):
            raise ArgumentError(
                f"out must be a folder's path, not {folder!r}. Several go in as (*folders)."
            )
    if monitor is not None:
        checks.metric_name("monitor", monitor)
    if mode is not None:
        checks.one_of("mode", mode, ("min", "max"))
    if score is not None:
        check_score_rule("score", score)
    roots = list(dict.fromkeys(Path(folder).expanduser().resolve() for folder in (out, *others)))
    states = [state for state in map(read_state, roots) if state.calls]
    if not states:
        return _results([], Objective(monitor, mode, score), roots[0], Design())

    objective = _common_objective(states, Objective(monitor, mode, score))
    parts = [_part(state, dict.fromkeys(state.records), objective, by=groups) for state in states]
    trials, design = merge(parts) if len(parts) > 1 else (parts[0].trials, parts[0].design)
    is_new = any(state.objective.monitor != objective.monitor for state in states)
    if objective.monitor and is_new and any(trial.status == "completed" for trial in trials):
        check_metric(objective.monitor, numeric_metrics(trials))
    if groups and trials:
        known = dict.fromkeys(name for trial in trials for name in trial.params)
        checks.known_parameters("by", groups, known)
    return _results(trials, objective, roots[0], design)


def results_of(
    state: SweepState,
    trials: Mapping[str, dict[str, Any] | None],
    out: Path | None,
    *,
    by: Sequence[str] | None = None,
) -> SweepResults:
    """Return the results of ``trials``: ids, each with the caller's own parameters or ``None``.

    ``out`` is ``None`` if the folder is about to be deleted. ``by`` is by default the sweep's.
    """
    if not state.calls:
        return _results([], Objective(), out, Design())
    part = _part(state, trials, state.objective, by=by, with_paths=out is not None)
    return _results(part.trials, state.objective, out, part.design)


def _results(
    trials: Sequence[TrialResult], objective: Objective, out: Path | None, design: Design
) -> SweepResults:
    if any(DoubtKind.UNCLEAR_SCORE in trial.doubts for trial in trials):
        # The answer decides what every trial's score is, so until then none may rank.
        trials = [replace(trial, score=None, last_score=None) for trial in trials]
    trials, design = with_evaluations(trials, design)
    return SweepResults(
        trials,
        monitor=objective.monitor,
        mode=objective.mode,
        score=objective.score,
        out=out,
        design=design,
    )


def _common_objective(states: Sequence[SweepState], given: Objective) -> Objective:
    """Fill in what the caller has left open from the folders, which must agree on it."""
    stored = [state.objective for state in states]
    monitors = {given.monitor or each.monitor for each in stored}
    alike = [each for each in stored if each.monitor in monitors]
    modes = {given.mode or each.mode for each in alike} - {None}
    # A sweep's way to pick among the values holds for another metric too.
    usable = [each for each in stored if each in alike or each.score != "returned"]
    scores = {given.score or each.score for each in usable}
    if len(monitors) > 1 or len(modes) > 1 or len(scores) > 1:
        listed = "; ".join(f"{state.root} by {state.objective}" for state in states)
        way_out = "Choose a score." if len(scores) > 1 else "Choose a monitor and a mode."
        raise ArgumentError(printable(f"The folders are ranked differently: {listed}. {way_out}"))
    objective = Objective(
        monitors.pop(), next(iter(modes), given.mode), next(iter(scores), given.score)
    )
    objective.check()
    return objective


def _part(
    state: SweepState,
    wanted: Mapping[str, dict[str, Any] | None],
    objective: Objective,
    *,
    by: Sequence[str] | None,
    with_paths: bool = True,
) -> FolderPart:
    """Return the trials ``wanted`` with their design, at a cost that no other trial adds to."""
    call = state.calls[-1]
    by = call.by if by is None else by
    definitions = [state.records[key].trial for key in wanted]
    encoded = {definition.config: definition.params for definition in definitions}
    dropped = {config: state.dropped[config] for config in encoded if state.dropped.get(config)}
    trials: list[TrialResult] = []
    confirming: list[TrialResult] = []
    for key, params in wanted.items():
        record = state.records[key]
        if record.status == "pending" and not record.attempts and record.trial.config in dropped:
            continue  # An earlier call planned it, and it is no longer needed.
        trial = state.result(record, params, objective=objective)
        trial = trial if with_paths else replace(trial, dir=None, checkpoint=None)
        (confirming if record.trial.confirms else trials).append(trial)

    makers = sorted({trial.spans[-1].call for trial in (*trials, *confirming) if trial.spans})
    warnings = [text for index in (*makers, -1) for text in state.calls[index].warnings]
    if call.objective.has_direction and objective != call.objective:
        warnings += _ranked_anew(state, trials, objective, drops=bool(dropped))
    if not set(by) <= set(call.by):
        warnings += _grouped_anew(state, trials, by, drops=bool(dropped))
    if objective != call.objective:
        dropped = {}  # What fell behind by one measure may lead by another.
    ran_ahead: frozenset[str] = frozenset()
    if objective == call.objective and set(by) == set(call.by):
        ran_ahead = frozenset(key for key in wanted if key in state.ran_ahead)
    design = Design(
        baselines=frozenset((None, config) for config in call.baselines if config in encoded),
        over=tuple(name for name in call.over if name not in by),
        by=tuple(by),
        dropped={(None, config): reason for config, reason in dropped.items()},
        standard=_standard(state, objective),
        ran_ahead=ran_ahead,
        encoded=encoded,
        roots=(state.root,) if with_paths else (),
        warnings=(*state.damage, *warnings),
        confirming=tuple(confirming),
    )
    return FolderPart(state, trials, design)


def _standard(state: SweepState, objective: Objective) -> Standard:
    """Return the evidence that a lead takes, given how the folder's seeds came about."""
    call = state.calls[-1]
    # Older formats say only that the call raced or pruned.
    if call.is_sequential or (call.races and not call.seeds):
        looks = math.inf
    else:  # Whoever adds seeds to a grid has seen the ranking with fewer.
        looks = max(len({each.seeds for each in state.calls if 1 < each.seeds <= call.seeds}), 1)
    is_same_scale = objective.monitor == call.monitor or call.margin == "auto"
    return Standard(looks, call.margin if is_same_scale else None)


def _ranked_anew(
    state: SweepState, trials: Sequence[TrialResult], objective: Objective, *, drops: bool
) -> Iterator[str]:
    before = state.objective
    is_other_metric = (objective.monitor, objective.mode) != (before.monitor, before.mode)
    if is_other_metric and any(trial.checkpoint for trial in trials):
        yield (
            f"The checkpoints in {state.root.name} were kept for {before}, so they need not hold "
            "the weights that gave these scores. For those, run a new sweep with this monitor."
        )
    if drops or any(trial.status == "pruned" for trial in trials):
        yield (
            f"Rows in {state.root.name} were dropped or pruned for {before}, so they rank "
            "by the seeds that they have. To compare them all, run the sweep again without race "
            "and prune."
        )


def _grouped_anew(
    state: SweepState, trials: Sequence[TrialResult], by: Sequence[str], *, drops: bool
) -> Iterator[str]:
    was_pruned = any(trial.status == "pruned" for trial in trials)
    # A search and a limit also spend their trials where the scores of all groups together point.
    if drops or was_pruned or state.proposals or state.calls[-1].is_sequential:
        yield (
            f"The race or search in {state.root.name} was not grouped by {', '.join(by)}: it "
            "dropped, pruned or chose rows by the scores of other groups, so the groups were not "
            f"tuned alike. Run the sweep again with by={list(by)!r}, which adds what is missing."
        )
