"""The loop that hands trials to free lanes, records what comes back, and decides on retries."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, replace

from lightning_qdaq.backends.base import Backend, Lane
from lightning_qdaq.devices.leases import POLL_SECONDS
from lightning_qdaq.sweep.announcements import warn
from lightning_qdaq.sweep.changes import heed_edits
from lightning_qdaq.sweep.folder import SweepFolder
from lightning_qdaq.sweep.journal import unwritable
from lightning_qdaq.sweep.ledger import Record, is_scored_outside_fit
from lightning_qdaq.sweep.plan import Plan
from lightning_qdaq.sweep.progress import ProgressView
from lightning_qdaq.sweep.signals import Interrupts
from lightning_qdaq.sweep.space import TrialSpec
from lightning_qdaq.sweep.supply import Supply
from lightning_qdaq.worker.command import Command
from lightning_qdaq.worker.messages import Assignment, Notice, Outcome, Progress, Report
from lightning_qdaq.worker.packing import pack

# How often a trial may lose its keeper, which costs no retry, before it is taken for the cause.
_MAX_LOSSES = 5
_OUTSIDE_FIT = (
    "A trial's score comes from outside fit, such as from validate(), so it is not that of the "
    "trial's checkpoint. Log such values under another name, or return the score."
)


@dataclass(frozen=True)
class _Running:
    trial: TrialSpec
    record: Record


class Scheduler:
    """Runs ``supply`` on ``backend``.

    Attributes:
        last_outcome: Of the attempt that ended last.
    """

    def __init__(
        self, plan: Plan, folder: SweepFolder, supply: Supply, backend: Backend, view: ProgressView
    ) -> None:
        self.last_outcome: Outcome | None = None
        self.interrupts = Interrupts(backend.on_signal)
        self._plan = plan
        self._folder = folder
        self._supply = supply
        self._backend = backend
        self._view = view
        self._running: dict[int, _Running] = {}
        self._failures: Counter[str] = Counter()
        self._losses: Counter[str] = Counter()
        self._notices: set[str] = set()
        self._gave_up = False

    def run(self) -> None:
        """Return when no trial runs, and none is left or the sweep was told to stop."""
        stops_sent: set[bool] = set()
        while True:
            self._fill_lanes()
            self._folder.sync()
            if not self._running and not self._wants_lanes:
                return
            if self._is_stopping and (force := self.interrupts.insisted) not in stops_sent:
                if self.interrupts.received and not stops_sent:
                    self._view.say("Stopping the running trials. Ctrl-C ends them at once.")
                stops_sent.add(force)
                self._backend.stop(force=force)
            self._view.tick(self._supply.remaining, self._backend.obstacles())
            self._backend.wait(POLL_SECONDS, self)

    @property
    def _is_stopping(self) -> bool:
        return self._gave_up or bool(self.interrupts.received)

    @property
    def _wants_lanes(self) -> bool:
        return self._supply.remaining > 0 and not self._is_stopping

    def _fill_lanes(self) -> None:
        while self._wants_lanes and (lane := self._backend.take()):
            if trial := self._supply.next():
                self._start(lane, trial)
                if lane.index not in self._running:  # It has run inline.
                    self._folder.sync()
        if not self._wants_lanes:
            self._backend.rest()

    def _start(self, lane: Lane, trial: TrialSpec) -> None:
        if isinstance(self._plan.function, Command):
            self._view.clear()
            heed_edits(self._folder, self._plan.function, self._plan.options.on_change)
        ledger = self._folder.ledger
        record = ledger.records[trial.id]
        folder = ledger.root / record.dir
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable(folder, error) from error
        resumes = ledger.last_checkpoint(record) is not None
        where = {"slot": lane.slot, "lane": lane.index, "checkpoint": resumes}
        self._folder.record([{"event": "start", "id": trial.id, "time": time.time(), **where}])
        assignment = Assignment(
            id=trial.id,
            name=trial.name,
            seed=trial.seed,
            attempt=len(record.attempts),
            dir=folder,
            log=folder / record.log if record.log else None,
            cargo=pack((trial.params, trial.function)),
            marks=[
                {k: entry[k] for k in ("step", "epoch") if isinstance(entry.get(k), int | float)}
                for entry in record.entries[: record.length]
            ],
            slot=lane.slot,
            gpus=lane.gpus,
        )
        self._running[lane.index] = _Running(trial, record)
        self._view.started(record, self._supply.remaining)
        self._backend.start(lane, assignment, self)

    def on_progress(self, lane: int, message: Progress) -> bool:
        running = self._running[lane]
        if event := self._folder.ledger.progress_event(running.record, message, time.time()):
            self._folder.record([event])
        if isinstance(message, Notice):
            self._warn_once(message.text)
        if not isinstance(message, Report):
            return False
        self._view.reported(running.record)
        return message.awaits_verdict and self._supply.should_prune(running.trial)

    def on_outcome(self, lane: int, outcome: Outcome) -> None:
        running = self._running.pop(lane)
        trial, record = running.trial, running.record
        self.last_outcome = outcome = self._judge(trial, outcome)
        self._folder.record([self._folder.ledger.end_event(record, outcome, time.time())])
        if record.checkpoint and is_scored_outside_fit(record, self._folder.ledger.calls[-1]):
            self._warn_once(_OUTSIDE_FIT)
        again = record.status == "interrupted"
        if record.status in ("failed", "timeout"):
            self._failures[trial.id] += 1
            again = self._failures[trial.id] <= self._plan.options.retries
            self._gave_up |= not again and self._plan.options.on_failure == "stop"
        if again:
            self._supply.again(trial)
        else:
            self._supply.finished(trial)
        self._view.ended(record, self._supply.remaining, again=again and not self._is_stopping)

    def _warn_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            self._view.clear()
            warn(text)

    def _judge(self, trial: TrialSpec, outcome: Outcome) -> Outcome:
        if self.interrupts.received and outcome.status == "failed":
            # Pre-emption signals every process, and a trial may die of that in any manner.
            return Outcome("interrupted")
        if outcome.status == "interrupted" and not self._is_stopping:
            self._losses[trial.id] += 1
            if self._losses[trial.id] >= _MAX_LOSSES:
                return replace(outcome, status="failed")
        options = self._plan.options
        needs_number = options.search and not options.monitor
        if needs_number and outcome.status == "completed" and outcome.score is None:
            return Outcome(
                "failed", error="A search needs a score: return a number, or set monitor."
            )
        return outcome
