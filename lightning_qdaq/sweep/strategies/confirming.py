"""The strategy for ``confirm``: a contest, and then its winner and the baseline on new seeds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lightning_qdaq.analysis.loading import results_of
from lightning_qdaq.errors import FolderError
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.candidates import Candidate
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.strategies.base import Decision, Run, Savings, Strategy
from lightning_qdaq.sweep.strategies.contest import Contest
from lightning_qdaq.sweep.strategies.field import was_begun

# Far from the seeds that people count up to, so that a later call can add more of those.
FIRST_SEED = 1_000_000


class Confirming(Strategy):
    """Runs a contest and confirms its winner. The baseline's new seeds fill idle lanes sooner."""

    def __init__(self, plan: Plan, state: SweepState, seeds: Sequence[int]) -> None:
        self._contest = Contest(plan, state)
        self._plan = plan
        self._state = state
        self._seeds = seeds
        self._asked: set[str] = set()
        self._is_ranked = False
        self._of_baseline: list[TrialSpec] = []
        if plan.baseline:
            self._of_baseline = self._on_new_seeds(self._contest.field.rows[plan.baseline])

    @property
    def remaining(self) -> int:
        if self._is_ranked:
            return 0
        of_winner = len(self._seeds) * self._plan.width
        return self._contest.remaining + of_winner + len(self._unasked(self._of_baseline))

    def decide(self) -> list[Decision]:
        decisions = self._contest.decide()
        if decisions or self._is_ranked:
            return decisions
        if not self._contest.is_over:
            return self._run([t for t in self._of_baseline if was_begun(self._state, t)])
        self._is_ranked = True
        winner = self._winner()
        return self._run([*self._on_new_seeds(winner), *self._of_baseline]) if winner else []

    def finished(self, trial: TrialSpec) -> None:
        if not trial.confirms:
            self._is_ranked = False  # One that was let run again may change the winner.
            self._contest.finished(trial)

    def can_fill_lane(self) -> bool:
        can_confirm = not self._is_ranked and bool(self._unasked(self._of_baseline))
        return can_confirm or self._contest.can_fill_lane()

    def fill_lane(self) -> list[Decision]:
        # Unlike a trial that runs ahead, the baseline's are never in vain.
        waiting = self._unasked(self._of_baseline)
        if waiting and not self._contest.can_propose():
            return self._run(waiting[:1])
        return self._contest.fill_lane()

    def should_prune(self, trial: TrialSpec) -> bool:
        return not trial.confirms and self._contest.should_prune(trial)

    def foreseeable(self) -> list[TrialSpec]:
        return self._contest.foreseeable()

    def savings(self) -> Savings:
        return self._contest.savings()

    def _winner(self) -> Candidate | None:
        """Return the first row of the ranking, as ``load_results`` will give it."""
        field = self._contest.field
        rows = self._contest.rows_in_grid_order()
        trials = {trial.id: trial for row in rows for trial in row.trials if field.is_taken(trial)}
        results = results_of(self._state, {key: t.params for key, t in trials.items()}, None)
        for row in results.summary():
            if row.leads:
                return field.row_of(trials[row.trials[0].id])
        return None

    def _on_new_seeds(self, row: Candidate) -> list[TrialSpec]:
        return [trial.confirming(seed) for seed in self._seeds for trial in row.seeds[0]]

    def _unasked(self, trials: Sequence[TrialSpec]) -> list[TrialSpec]:
        return list({trial.id: trial for trial in trials if trial.id not in self._asked}.values())

    def _run(self, trials: Sequence[TrialSpec]) -> list[Decision]:
        new = self._unasked(trials)
        self._asked.update(trial.id for trial in new)
        return [Run(new)] if new else []


def confirming_seeds(plan: Plan, state: SweepState) -> list[int]:
    """Return the seeds for ``confirm``. Refuse to rank by one on which the folder has confirmed."""
    trials = [record.trial for record in state.records.values()]
    confirmed = {trial.seed for trial in trials if trial.confirms}.intersection(plan.seeds)
    if confirmed:
        raise FolderError(
            f"The seed {min(confirmed)} has confirmed a winner in {state.root}, so it cannot count "
            "in the ranking. Leave it out of seeds, or pass another out."
        )
    ranking = {*plan.seeds, *(trial.seed for trial in trials if not trial.confirms)}
    unused = (seed for seed in itertools.count(FIRST_SEED) if seed not in ranking)
    return list(itertools.islice(unused, plan.options.confirm))
