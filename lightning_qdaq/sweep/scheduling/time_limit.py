"""Apply ``max_time``."""

from __future__ import annotations

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.store.exchange import jobs
from lightning_qdaq.sweep.scheduling.scheduler import Scheduler
from lightning_qdaq.text import show_duration


class TimeLimit:
    """A periodic task of the scheduler's, which ends the sweep as ``qdaq stop --now`` does."""

    def __init__(self, scheduler: Scheduler, seconds: float, began: float) -> None:
        self._scheduler = scheduler
        self._seconds = seconds
        self._deadline = began + seconds
        self._has_struck = False

    def __call__(self) -> None:
        scheduler = self._scheduler
        if self._has_struck or scheduler.clock() < self._deadline:
            return
        if not scheduler.running and not scheduler.waiting_count:
            return  # The sweep has ended just in time.
        self._has_struck = True
        scheduler.was_told_to_stop = True
        scheduler.folder.ownership.announce("stopping")
        scheduler.view.say(f"max_time is over after {show_duration(self._seconds)}.")
        try:
            scheduler.runner.check_can_stop()
        except ArgumentError:  # A trial in the launcher's own process runs to its end.
            return
        jobs.order_stop(scheduler.folder.root)
        scheduler.stop_attempts(list(scheduler.running))
