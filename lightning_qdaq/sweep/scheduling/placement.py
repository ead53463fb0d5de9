"""Choose the next trial to start, and the lane that it starts on."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from lightning_qdaq.backends.base import Lane, LaneRequest, Runner
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.scheduling.health import SlotKey
from lightning_qdaq.sweep.scheduling.packing import Packing
from lightning_qdaq.sweep.scheduling.retries import Retries
from lightning_qdaq.sweep.strategies.agenda import Agenda, Next


@dataclass(frozen=True)
class Placement:
    """A trial, and the lane that was taken for it."""

    trial: TrialSpec
    lane: Lane


class Placer:
    """Pairs waiting trials with free lanes. Retries come before the agenda's new trials."""

    def __init__(self, runner: Runner, agenda: Agenda, retries: Retries, packing: Packing) -> None:
        self._runner = runner
        self._agenda = agenda
        self._retries = retries
        self._packing = packing

    def outlook(self) -> Next:
        """Say whether a trial could start now, may come later, or will never come."""
        if self._retries.waiting:
            return Next.TRIAL
        return self._agenda.outlook()

    def place_next(self, busy: Collection[SlotKey], now: float) -> Placement | None:
        """Take a lane for the next trial. Return ``None`` if none can start now.

        Args:
            busy: The slots on which the sweep's own trials are running.
        """
        return self._place_retry(busy, now) or self._place_new_trial(now)

    def _place_retry(self, busy: Collection[SlotKey], now: float) -> Placement | None:
        # Many retries make the same request; ask the runner once.
        refused: set[LaneRequest] = set()
        for trial in reversed(self._retries.waiting.values()):
            for request in self._requests_for_retry(trial, busy, now):
                if request in refused:
                    continue
                lane = self._runner.take(request)
                if lane is not None:
                    del self._retries.waiting[trial.id]
                    return Placement(trial, lane)
                refused.add(request)
        return None

    def _requests_for_retry(
        self, trial: TrialSpec, busy: Collection[SlotKey], now: float
    ) -> list[LaneRequest]:
        """Return what to ask for, in order: first a GPU on which the trial has not failed."""
        memory = self._packing.need(trial)
        barred = self._retries.barred(trial, now)
        failed_on = self._retries.disliked(trial)
        elsewhere = LaneRequest(barred | failed_on, memory)
        # Another GPU is worth a short wait only if one of the sweep's own trials will free it.
        another_will_free = any(slot not in failed_on for slot in busy)
        if failed_on and another_will_free and self._retries.is_patient(trial, now):
            return [elsewhere]
        return [elsewhere, LaneRequest(barred, memory)]

    def _place_new_trial(self, now: float) -> Placement | None:
        while self._agenda.outlook() is Next.TRIAL:
            request = LaneRequest(self._retries.health.avoided(now), self._memory_for_new_trial())
            lane = self._runner.take(request)
            if lane is None:
                return None
            trial = self._agenda.next()
            if trial is not None:  # A search's proposal may be one that the folder holds already.
                return Placement(trial, lane)
        return None

    def _memory_for_new_trial(self) -> int | None:
        # A retry that needs a GPU to itself would never get one while others keep joining.
        if any(self._packing.must_be_alone(trial) for trial in self._retries.waiting.values()):
            return None
        return self._packing.need(self._agenda.upcoming)
