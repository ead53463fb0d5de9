"""Play a table of learning curves to our strategies, and to Optuna's pruners, on one slot."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import optuna

from lightning_qdaq.analysis.loading import results_of
from lightning_qdaq.analysis.summary import Summary
from lightning_qdaq.options import Options
from lightning_qdaq.store.events import Call, Event, Outcome, Report, Start, TrialEvent
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.plan import make_plan
from lightning_qdaq.sweep.strategies import make_agenda

# By configuration, seed and epoch. Higher is better, and a trial's score is its highest value.
Curves = Sequence[Sequence[Sequence[float]]]


@dataclass(frozen=True)
class Played:
    """What was spent, which configuration won, and which were cut short."""

    trials: int
    epochs: int
    winner: int
    dropped: frozenset[int] = frozenset()
    ranking: Summary | None = None


class _FolderInMemory:
    def __init__(self) -> None:
        self.root = Path("/nonexistent")
        self.state = SweepState(self.root)

    def record(self, events: Iterable[Event]) -> None:
        for event in events:
            self.state.apply(event)


def score(seeds: Sequence[Sequence[float]]) -> float:
    return statistics.fmean(map(max, seeds))


def full_grid(table: Curves) -> Played:
    curves = [curve for seeds in table for curve in seeds]
    winner = max(range(len(table)), key=lambda row: score(table[row]))
    return Played(len(curves), sum(map(len, curves)), winner)


def ours(table: Curves, **choices: Any) -> Played:
    """``choices`` are arguments of ``run_sweep``. The plan, strategy and ranking are a sweep's."""
    shape = {"grid": {"row": range(len(table))}, "seeds": range(len(table[0]))}
    plan = make_plan(Options(print, **shape, devices=["cpu"], monitor="y", mode="max", **choices))
    folder = _FolderInMemory()
    folder.record([Call("", 0.0, "y", "max", 1, {})])
    strategy = make_agenda(plan, cast(SweepFolder, folder))
    while trial := strategy.next():
        folder.record([TrialEvent(trial.id, 0.0, Start(["cpu"], 0, False))])
        outcome = Outcome("completed")
        for epoch, value in enumerate(table[trial.params["row"]][trial.seed]):
            folder.record([TrialEvent(trial.id, 0.0, Report(epoch, {"y": value}))])
            if plan.prunes and strategy.should_prune(trial):
                outcome = Outcome("pruned")
                break
        folder.record([TrialEvent(trial.id, 0.0, outcome)])
        strategy.finished(trial)
    results = results_of(folder.state, {t.id: t.params for t in strategy.trials.values()}, None)
    ranking = results.summary()
    dropped = frozenset(row.params["row"] for row in ranking if row.dropped)
    epochs = sum(len(trial.history) for trial in results)
    return Played(len(results), epochs, ranking[0].params["row"], dropped, ranking)


def median_over_epochs(table: Curves) -> Played:
    """The pruner sees the first seed's curve. A configuration that it spares gets all seeds."""
    steps = [[(value, 1) for value in seeds[0]] for seeds in table]
    return _optuna(table, steps, optuna.pruners.MedianPruner(), per_seed=False)


def median_over_seeds(table: Curves) -> Played:
    """The pruner sees the mean so far after each seed."""
    steps = [[(score(seeds[: n + 1]), len(c)) for n, c in enumerate(seeds)] for seeds in table]
    return _optuna(table, steps, optuna.pruners.MedianPruner(), per_seed=True)


def wilcoxon(table: Curves) -> Played:
    """The pruner sees each seed's score, as one of its problem instances."""
    steps = [[(max(curve), len(curve)) for curve in seeds] for seeds in table]
    return _optuna(table, steps, optuna.pruners.WilcoxonPruner(), per_seed=True)


def _optuna(
    table: Curves,
    steps: Sequence[Sequence[tuple[float, int]]],
    pruner: optuna.pruners.BasePruner,
    *,
    per_seed: bool,
) -> Played:
    """``steps`` has each configuration's reports, each with the epochs that it costs."""
    sampler = optuna.samplers.RandomSampler()
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    trials, epochs, dropped = 0, 0, set()
    for row, reports in enumerate(steps):
        trial = study.ask()
        for step, (value, _) in enumerate(reports[:-1]):
            trial.report(value, step)
            if trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                trials += step + 1 if per_seed else 1
                epochs += sum(cost for _, cost in reports[: step + 1])
                dropped.add(row)
                break
        else:
            trial.report(reports[-1][0], len(reports) - 1)
            study.tell(trial, score(table[row]))
            trials, epochs = trials + len(table[row]), epochs + sum(map(len, table[row]))
    return Played(trials, epochs, study.best_trial.number, frozenset(dropped))
