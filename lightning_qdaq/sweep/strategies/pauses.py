"""The first trials of a contest under ``prune``: when one pauses, and when it goes on."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lightning_qdaq.objective import Objective
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.candidates import Candidate
from lightning_qdaq.sweep.strategies.budget import Budget
from lightning_qdaq.sweep.strategies.pruning import CHECKS, Pruner
from lightning_qdaq.text import counted


class Pauses:
    """Applies the rule of ``prune`` to a contest's records, within its budget.

    Attributes:
        rows: Those whose first trial is pruned now, by their ids.
    """

    def __init__(self, objective: Objective, state: SweepState, budget: Budget) -> None:
        self.rows: dict[str, Candidate] = {}
        self._objective = objective
        self._state = state
        self._budget = budget
        self._pruner = Pruner(objective)

    def follow(self, row: Candidate) -> Sequence[float]:
        """Catch up with the row's first trial, and return its values of the monitor."""
        return self._pruner.follow(row.id, self._record(row)).values

    def note_end(self, row: Candidate) -> None:
        """Note that the row's first trial has paused, completed or failed."""
        self.follow(row)
        record = self._record(row)
        if record.status == "pruned":
            self.rows[row.id] = row
            return
        score = self._state.score(record).value if record.status == "completed" else None
        if score is not None and math.isfinite(score):
            self._pruner.finish(row.id, self._objective.as_loss(score))
        else:
            self._pruner.forget(row.id)

    def is_past_last_pause(self, row: Candidate) -> bool:
        """Return whether the running trial has come further than it had when it last paused."""
        record = self._record(row)
        pauses = [attempt.length for attempt in record.attempts if attempt.status == "pruned"]
        return record.length > max(pauses, default=0)

    def is_at_check(self, row: Candidate) -> bool:
        return self._pruner.is_at_check(row.id)

    def has_checks_ahead(self, row: Candidate) -> bool:
        return self._pruner.has_checks_ahead(row.id)

    def should_pause(self, row: Candidate, unstarted: int, unfunded: int) -> bool:
        """Judge a trial that is at a check.

        Args:
            unstarted: How many rows have yet to begin.
            unfunded: How many of those the budget has not counted yet.
        """
        needed_to_try_all = 1 + CHECKS[0] * (unfunded - 1)
        if unfunded and self._budget.left < needed_to_try_all:
            return True
        return not self._pruner.promising([row.id], unstarted)

    def promising(self) -> list[Candidate]:
        """Return the paused rows that deserve to go on, the most promising first."""
        return [self.rows[name] for name in self._pruner.promising(sorted(self.rows))]

    def can_afford(self, row: Candidate) -> bool:
        """Return whether the budget allows the paused row's first trial to run to its end."""
        done = self._budget.share(self._record(row)) if self._has_checkpoint(row) else 0.0
        return 1 - done <= self._budget.left

    def resume(self, row: Candidate) -> None:
        del self.rows[row.id]
        self._budget.reserve_rest(self._record(row), has_checkpoint=self._has_checkpoint(row))

    def explain(self, row: Candidate) -> str:
        return f"far behind after {counted(self._pruner.reports(row.id), 'report')}"

    def _record(self, row: Candidate) -> Record:
        return self._state.records[row.first.id]

    def _has_checkpoint(self, row: Candidate) -> bool:
        return self._state.last_checkpoint(self._record(row)) is not None
