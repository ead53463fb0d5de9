"""The strategy that runs every trial."""

from __future__ import annotations

from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.strategies.base import Decision, Define, Run, Strategy


class Grid(Strategy):
    """Runs the plan's trials in order; under ``max_time``, one seed of each before the next."""

    def __init__(self, plan: Plan, state: SweepState) -> None:
        trials = plan.trials
        if plan.options.max_time is not None:
            seeds = dict.fromkeys(trial.seed for trial in trials)
            places = {seed: place for place, seed in enumerate(seeds)}
            trials = sorted(trials, key=lambda trial: places[trial.seed])
        # A grid fills in what `prune` left out, but a search's verdicts hold.
        run = Run(trials, keeps_pruned=bool(state.proposals))
        self._decisions: list[Decision] = [Define(plan.trials), run]

    def decide(self) -> list[Decision]:
        decisions, self._decisions = self._decisions, []
        return decisions
