"""Which trials run again, and where they should not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_qdaq.analysis.failures import cause_of
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.store.record import Record
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.scheduling.health import Failure, Health, SlotKey

# How long a retry waits for another of the sweep's GPUs, before it takes the one that it failed on.
_PATIENCE_SECONDS = 30.0


@dataclass
class _Failing:
    """A trial, the slot of each of its failures, and the time of the latest."""

    trial: TrialSpec
    slots: list[SlotKey] = field(default_factory=list)
    failed_at: float = 0.0


class Retries:
    """The trials that have failed or were interrupted in this call.

    Each failure uses one of the ``allowed`` retries, unless ``health`` puts it down to the GPU.
    That may turn out only later, so a trial that was given up can come back.

    Attributes:
        waiting: Those that will run again, by id, with the next one last.
    """

    def __init__(self, allowed: int) -> None:
        self.waiting: dict[str, TrialSpec] = {}
        self.health = Health(())
        self._allowed = allowed
        self._failing: dict[str, _Failing] = {}
        self._spent: set[str] = set()  # Those of them that have no retry left.
        self._excuses: dict[str, Counter[SlotKey]] = {}  # By trial, the failures due to each slot.

    def add(self, trial: TrialSpec) -> None:
        """Let ``trial`` run again, without using a retry."""
        self.waiting[trial.id] = trial

    def forget(self, trial: TrialSpec) -> None:
        """Drop a trial that has ended for good."""
        self.waiting.pop(trial.id, None)
        self._failing.pop(trial.id, None)
        self._spent.discard(trial.id)

    def use(self, slots: Iterable[SlotKey]) -> None:
        """Judge these slots afresh. The failures that are excused now stay so."""
        for key, failing in self._failing.items():
            failing.slots = list((Counter(failing.slots) - self._excused(key)).elements())
        self._excuses.clear()
        self.health = Health(slots)

    def failed(
        self, trial: TrialSpec, slot: SlotKey, record: Record, now: float
    ) -> list[TrialSpec]:
        """Count the failure that ``record`` ends with. Return the trials that now have no retry."""
        failing = self._failing.setdefault(trial.id, _Failing(trial))
        failing.slots.append(slot)
        failing.failed_at = now
        self.add(trial)
        if record.reason is not Reason.KILLED:
            error = record.error or ""
            failure = Failure.of(trial.id, trial.config_id, cause_of(error), error)
            self.health.failed(slot, failure, now)
        return self.review(trial.id)

    def review(self, *also: str) -> list[TrialSpec]:
        """Apply what is now known of the GPUs. Return the trials that now have no retry.

        Args:
            also: The ids of trials to review even if no GPU has excused them.
        """
        excused_before = self._excuses
        self._excuses = dict(self.health.excuses())
        given_up = []
        for key in dict.fromkeys([*excused_before, *self._excuses, *also]):
            failing = self._failing.get(key)
            if failing is None:
                continue
            own_failures = len(failing.slots) - self._excused(key).total()
            has_retry = own_failures <= self._allowed
            if has_retry and key in self._spent:
                self._spent.remove(key)
                self.add(failing.trial)
            elif not has_retry and key in self.waiting:
                del self.waiting[key]
                self._spent.add(key)
                given_up.append(failing.trial)
        return given_up

    def barred(self, trial: TrialSpec, now: float) -> frozenset[SlotKey]:
        """Return the slots that it must not get."""
        return self.health.avoided(now).union(self._excused(trial.id))

    def disliked(self, trial: TrialSpec) -> frozenset[SlotKey]:
        """Return the GPUs on which it has failed, if there is another."""
        slots = self._failing[trial.id].slots if trial.id in self._failing else []
        return frozenset(slots if self.health.has_choice(slots) else ())

    def is_patient(self, trial: TrialSpec, now: float) -> bool:
        """Return whether it still waits for another GPU than those on which it has failed."""
        return now - self._failing[trial.id].failed_at < _PATIENCE_SECONDS

    def _excused(self, key: str) -> Counter[SlotKey]:
        return self._excuses.get(key, Counter())
