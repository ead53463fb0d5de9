"""Play a table of learning curves to a sweep's own plan, strategy and ranking, on one slot.

There is no process and no file, so a sweep of 200 trials takes a few hundredths of a second.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from lightning_qdaq import SweepResults
from lightning_qdaq.analysis.loading import results_of
from lightning_qdaq.options import Options
from lightning_qdaq.store.events import Call, Event, Fact, Outcome, Report, Start, TrialEvent
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.plan import Plan, make_plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.strategies import make_agenda
from lightning_qdaq.sweep.strategies.agenda import Agenda

# By configuration, seed and epoch. Higher is better, and a trial's score is its highest value.
Curves = Sequence[Sequence[Sequence[float]]]


@dataclass(frozen=True)
class Played:
    """How a sweep of a table has ended.

    Attributes:
        compute: Its cost as a share of the full grid's. A pruned trial counts by its epochs.
        winner: The index of the first row.
        dropped: The indices of the rows that got no more seeds; ``pruned`` are among them.
    """

    results: SweepResults
    compute: float
    winner: int
    dropped: frozenset[int]
    pruned: frozenset[int]


class _State(SweepState):
    """The state of trials that save a checkpoint whenever they are pruned."""

    def last_checkpoint(self, record: Record) -> Path | None:
        return self.root if record.attempts else None


class _Folder:
    def __init__(self) -> None:
        self.root = Path("/nonexistent")
        self.state = _State(self.root)

    def record(self, events: Iterable[Event]) -> None:
        for event in events:
            self.state.apply(event)


def score(seeds: Sequence[Sequence[float]]) -> float:
    """Return a row's mean score."""
    return statistics.fmean(map(max, seeds))


def grid_winner(table: Curves) -> int:
    return max(range(len(table)), key=lambda row: score(table[row]))


def play(table: Curves, *, margin: float | None = None, **choices: Any) -> Played:
    """Sweep the table. ``margin`` and ``choices`` are arguments of ``run_sweep``."""
    seeds = choices.pop("seeds", range(len(table[0])))
    baseline = choices.pop("baseline", {}).get("row")
    plan = _plan(len(table), seeds, baseline, **choices)
    options = replace(plan.options, margin=margin)
    plan = replace(plan, options=options)
    folder = _Folder()
    call = Call(
        uid="",
        time=0.0,
        monitor="y",
        mode="max",
        threads=1,
        code={},
        baselines=plan.baselines,
        races=options.race or options.prune,
        seeds=len(plan.seeds),
        is_sequential=options.race or options.max_trials is not None,
        margin=options.margin_in_use,
    )
    folder.record([call])
    agenda = make_agenda(plan, cast(SweepFolder, folder))
    cost = 0.0
    while trial := agenda.next():
        curve = table[trial.params["row"]][trial.seed]
        if not (options.prune and trial.seed == 0):
            curve = [max(curve)]  # No rule looks at more than its score.
        cost += _train(folder, agenda, trial, curve) / len(curve)
        agenda.finished(trial)

    results = results_of(folder.state, {t.id: t.params for t in agenda.trials.values()}, None)
    dropped = (t for t in results if t.config_id in folder.state.dropped)
    return Played(
        results,
        compute=cost / (len(table) * len(plan.seeds)),
        winner=results.best_params["row"],
        dropped=frozenset(trial.params["row"] for trial in dropped),
        pruned=frozenset(trial.params["row"] for trial in results if trial.status == "pruned"),
    )


@functools.cache
def _plan(rows: int, seeds: Any, baseline: int | None, **choices: Any) -> Plan:
    if baseline is not None:
        choices["baseline"] = {"row": baseline}
    grid = {"row": range(rows)}
    options = Options(print, grid, seeds=seeds, devices=["cpu"], monitor="y", mode="max", **choices)
    return make_plan(options)


def _train(folder: _Folder, agenda: Agenda, trial: TrialSpec, curve: Sequence[float]) -> int:
    """Report the curve from where the trial paused, and return how many epochs that took."""

    def tell(fact: Fact) -> None:
        folder.record([TrialEvent(trial.id, 0.0, fact)])

    first = folder.state.records[trial.id].length
    tell(Start(["cpu"], 0, first > 0))
    for epoch in range(first, len(curve)):
        tell(Report(epoch, {"y": curve[epoch]}))
        if len(curve) > 1 and agenda.should_prune(trial):
            tell(Outcome("pruned"))
            return epoch + 1 - first
    tell(Outcome("completed"))
    return len(curve) - first
