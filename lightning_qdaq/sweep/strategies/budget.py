"""What a contest's trials have cost, and whether ``max_trials`` allows more."""

from __future__ import annotations

import math

from lightning_qdaq.store.record import Record
from lightning_qdaq.sweep.planning.plan import Plan

_ROUNDING = 1e-9


class Budget:
    """Counts in full trials. One that is under way counts in full until it has been pruned."""

    def __init__(self, limit: float | None) -> None:
        self._limit = math.inf if limit is None else limit
        self._whole: set[str] = set()
        self._entries: dict[str, int] = {}  # By trial: the entries that count by their share.
        self._all_entries = 0
        self._length = 0  # Of the longest history of a completed trial.

    @property
    def left(self) -> float:
        """How many full trials the limit still allows."""
        parts = self._all_entries / self._length if self._length else len(self._entries)
        return self._limit - len(self._whole) - parts + _ROUNDING

    def share(self, record: Record) -> float:
        """Return how much of a full trial a pruned one has done."""
        return min(record.length / self._length, 1.0) if self._length else 1.0

    def reserve(self, trial_id: str) -> None:
        """Count a trial that is about to run."""
        self._whole.add(trial_id)

    def reserve_rest(self, record: Record, *, has_checkpoint: bool) -> None:
        """Count a pruned trial that is about to go on. Without a checkpoint it starts over."""
        self.reserve(record.trial.id)
        if has_checkpoint:
            self._set_entries(record.trial.id, _entries_done_in_vain(record))

    def settle(self, record: Record) -> None:
        """Count what a trial that has ended did cost."""
        entries = _entries_done_in_vain(record)
        if record.status == "pruned":
            entries += record.length
        self._set_entries(record.trial.id, entries)
        if record.status == "pruned" or not record.attempts:
            self._whole.discard(record.trial.id)
        else:
            self._whole.add(record.trial.id)
        if record.status == "completed":
            self._length = max(self._length, record.length)

    def _set_entries(self, trial_id: str, entries: int) -> None:
        self._all_entries += entries - self._entries.pop(trial_id, 0)
        if entries:
            self._entries[trial_id] = entries


def is_capped(plan: Plan) -> bool:
    """Return whether ``max_trials`` is less than all of the contest's trials."""
    return plan.max_trials is not None and plan.max_trials < plan.ranking_size


def _entries_done_in_vain(record: Record) -> int:
    """Return how much the trial did before pauses after which it had to start over."""
    return sum(each.length for each in record.attempts[: record.origin] if each.status == "pruned")
