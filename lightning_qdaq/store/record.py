"""All that is known of one trial, as it follows from its events."""

from __future__ import annotations

from dataclasses import dataclass, field

from lightning_qdaq.code.history import AttemptCode
from lightning_qdaq.outcomes import FAILED, Reason, Status
from lightning_qdaq.store import events
from lightning_qdaq.store.history import History, within_floats


@dataclass(slots=True)
class Attempt:
    slot: list[int | str]
    lane: int
    call: int
    start: float
    end: float
    status: Status = "running"
    phases: dict[str, float] | None = None
    place: events.Running | None = None
    peak_memory: int | None = None
    code: AttemptCode | None = None
    machine: events.Placed | None = None
    command: events.Invoked | None = None
    length: int = 0  # Of the history when it ended.


@dataclass(slots=True)
class Record:
    """One trial.

    Attributes:
        entries: The history, and beyond ``length`` what an attempt may yet resume past.
        sources: Where each entry that has a source comes from, by its index.
        trainings: Likewise, what each entry from outside a fit is about.
        weights: What each checkpoint holds and which attempt said so, by its path; newest last.
        origin: The first of the attempts whose work is part of the result.
        mark: What someone has made of it since its last attempt began.
    """

    trial: events.Definition
    attempts: list[Attempt] = field(default_factory=list)
    entries: History = field(default_factory=list)
    length: int = 0
    origin: int = 0
    returned: float | None = None
    error: str | None = None
    reason: Reason | None = None
    checkpoint: str | None = None
    sources: dict[int, str | None] = field(default_factory=dict)
    trainings: dict[int, str | None] = field(default_factory=dict)
    weights: dict[str, tuple[events.Weights, int]] = field(default_factory=dict)
    reseeded: events.Reseeded | None = None
    doubts: tuple[events.Doubt, ...] = ()
    mark: Status | None = None

    @property
    def status(self) -> Status:
        status = self.attempts[-1].status if self.attempts else "pending"
        if status in ("running", "completed", "pruned"):
            return status
        return self.mark or status

    @property
    def has_failed(self) -> bool:
        return self.status in FAILED

    @property
    def is_unscored(self) -> bool:
        """Whether it ran to its end, and failed only because it had no value for the monitor."""
        return self.status == "failed" and self.reason is Reason.NO_SCORE

    @property
    def is_kept(self) -> bool:
        return self.status in ("completed", "pruned")

    @property
    def history(self) -> History:
        return [entry for entry in self.entries[: self.length] if entry]

    @property
    def code(self) -> list[AttemptCode]:
        """What the attempts ran whose work is part of the result."""
        return [attempt.code for attempt in self.attempts[self.origin :] if attempt.code]

    def training_of(self, index: int) -> str | None:
        """Return a name for the training that entry ``index`` is about, if that is known."""
        source = self.sources.get(index)
        return source if events.is_of_fit(source) else self.trainings.get(index)

    def apply(self, fact: events.Fact, time: float, call: int) -> None:
        if isinstance(fact, events.Marked):
            self.mark = fact.status
            return
        if self.status != "running" and not isinstance(fact, events.Start):
            self.apply(events.Start(["?"], 0, True), time, call)  # Its own line is damaged.
        match fact:
            case events.Start():
                self._start(fact, time, call)
            case events.Report():
                self._report(fact)
            case events.Outcome():
                self.attempts[-1].status = fact.status
                self.attempts[-1].length = self.length
                self.returned, self.error, self.reason = fact.score, fact.error, fact.reason
            case events.Resumed():
                self.length = fact.count
                self.origin = min(self.origin, max(len(self.attempts) - 2, 0))
            case events.Phases():
                self.attempts[-1].phases = fact.seconds
            case events.BestSaved():
                self.checkpoint = fact.path
            case events.Weights():
                self.weights.pop(fact.path, None)
                if fact.index is not None:
                    self.weights[fact.path] = fact, len(self.attempts)
            case events.Reseeded():
                self.reseeded = fact
            case events.Running():
                attempt = self.attempts[-1]
                if attempt.place and attempt.place.waits:  # Time in a queue is not the trial's.
                    attempt.start = time
                attempt.place = fact
            case events.Placed():
                self.attempts[-1].machine = fact
            case events.Invoked():
                self.attempts[-1].command = fact
            case events.PeakMemory():
                self.attempts[-1].peak_memory = fact.bytes
            case events.Doubt() if fact not in self.doubts:
                self.doubts += (fact,)
        self.attempts[-1].end = time

    def _start(self, start: events.Start, time: float, call: int) -> None:
        if not start.checkpoint:
            self.origin = len(self.attempts)
            self.checkpoint = self.reseeded = None
            if self.attempts and self.attempts[-1].call != call:  # The cause may have been removed.
                self.doubts = ()
        if self.status == "running":  # The line of its end is damaged.
            self.attempts[-1].status = "interrupted"
        self.error = self.reason = self.returned = self.mark = None
        self.attempts.append(Attempt(start.slot, start.lane, call, time, time))

    def _report(self, report: events.Report) -> None:
        index = report.index
        if index < len(self.entries):  # What an earlier attempt saved was for the earlier entry.
            for path, (saved, attempt) in list(self.weights.items()):
                if saved.index == index and attempt < len(self.attempts):
                    del self.weights[path]
        # Reports that a power cut took leave a gap, which stays empty and unseen.
        self.entries += [{} for _ in range(index + 1 - len(self.entries))]
        self.entries[index] = {name: within_floats(v) for name, v in report.metrics.items()}
        self.length = index + 1
        if report.source or index in self.sources:
            self.sources[index] = report.source
        if report.training or index in self.trainings:
            self.trainings[index] = report.training
