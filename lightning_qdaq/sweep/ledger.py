"""The state of a sweep, as it follows from its events: the same when running and when loaded."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_qdaq.outcomes import Mode, Span, Status, TrialResult
from lightning_qdaq.sweep.code import Fingerprint, changed_files
from lightning_qdaq.sweep.journal import Event
from lightning_qdaq.sweep.values import decode
from lightning_qdaq.worker import unrecorded
from lightning_qdaq.worker.messages import (
    BestCheckpoint,
    Outcome,
    Phases,
    Progress,
    Report,
    Resumed,
)
from lightning_qdaq.worker.session import BEST_CHECKPOINT, CHECKPOINTS, LAST_CHECKPOINT


@dataclass(frozen=True)
class Call:
    """One call into the folder."""

    monitor: str | None
    mode: Mode
    threads: int
    code: Fingerprint


@dataclass(slots=True)
class Attempt:
    slot: list[int | str]
    lane: int
    call: int
    start: float
    end: float
    status: Status = "running"
    phases: dict[str, float] | None = None


@dataclass(slots=True)
class Record:
    """All that is known of one trial.

    Attributes:
        params: Encoded.
        dir: Relative to the sweep's folder, as ``checkpoint`` is unless it lies outside.
        entries: The history, and beyond ``length`` what an attempt may yet resume past.
        origin: The first of the attempts whose work is part of the result.
    """

    id: str
    config_id: str
    name: str
    seed: int
    params: dict[str, Any]
    dir: str
    log: str | None
    attempts: list[Attempt] = field(default_factory=list)
    entries: list[dict[str, Any]] = field(default_factory=list)
    length: int = 0
    origin: int = 0
    returned: float | None = None
    error: str | None = None
    checkpoint: str | None = None

    @property
    def status(self) -> Status:
        return self.attempts[-1].status if self.attempts else "pending"

    @property
    def is_kept(self) -> bool:
        return self.status in ("completed", "pruned")

    @property
    def history(self) -> list[dict[str, Any]]:
        return [entry for entry in self.entries[: self.length] if entry]


class Ledger:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.uid = ""
        self.calls: list[Call] = []
        self.records: dict[str, Record] = {}
        self.proposals: list[dict[str, Any]] = []
        self._changes: dict[int, list[str]] = {}

    def replay(self, events: Iterable[Event]) -> None:
        skipped = 0
        for event in events:
            try:
                self.apply(event)
            except (LookupError, TypeError, ValueError):
                skipped += 1
        if skipped:
            message = f"{skipped} event(s) in the journal of {self.root} are damaged, and left out."
            warnings.warn(message, stacklevel=2)

    def apply(self, event: Event) -> None:
        kind = event["event"]
        if kind == "call":
            self.uid, self._changes = self.uid or event["uid"], {}
            self.calls.append(Call(*(event[key] for key in ("monitor", "mode", "threads", "code"))))
        elif kind == "proposal":
            self.proposals.append(event["params"])
        elif kind == "trial":
            fields = (
                event[key] for key in ("id", "config", "name", "seed", "params", "dir", "log")
            )
            self.records[event["id"]] = Record(*fields)
        elif kind == "start":
            record, now = self.records[event["id"]], event["time"]
            if not event["checkpoint"]:
                record.origin, record.checkpoint = len(record.attempts), None
            record.error = record.returned = None
            record.attempts.append(
                Attempt(event["slot"], event["lane"], len(self.calls) - 1, now, now)
            )
        else:
            _advance(self.records[event["id"]], event)

    def progress_event(self, record: Record, message: Progress, now: float) -> Event | None:
        about = {"id": record.id, "time": now}
        if isinstance(message, Report):
            return {"event": "report", **about, "index": message.index, "metrics": message.metrics}
        if isinstance(message, Resumed):
            return {"event": "resume", **about, "count": message.count}
        if isinstance(message, Phases):
            return {"event": "phases", **about, "seconds": message.seconds}
        if isinstance(message, BestCheckpoint):
            path = Path(os.path.realpath(message.path))
            path = path.relative_to(self.root) if path.is_relative_to(self.root) else path
            return {"event": "checkpoint", **about, "path": path.as_posix()}
        return None

    def end_event(self, record: Record, outcome: Outcome, now: float) -> Event:
        """A trial that completes without the score that the sweep ranks by has failed."""
        status, error, monitor = outcome.status, outcome.error, self.calls[-1].monitor
        unscored = status == "completed" and outcome.score is None
        if unscored and monitor and not monitored(record.history, monitor):
            reported = ", ".join(dict.fromkeys(name for entry in record.history for name in entry))
            status = "failed"
            error = (
                f"The trial neither reported the monitor {monitor!r} nor returned a number. "
                f"It reported: {reported or 'nothing'}."
            )
        ending = {"status": status, "score": outcome.score, "error": error}
        return {"event": "end", "id": record.id, "time": now, **ending}

    def closing_events(self) -> Iterator[Event]:
        """What a dead launcher left open. Apply each event before asking for the next.

        A keeper that lost its launcher has saved what it could not hand over. So an attempt that
        had completed stays completed, and the history of one that resumes has no gap.
        """
        for record in self.records.values():
            if record.status != "running":
                continue
            saved = unrecorded.load(self.root / record.dir, len(record.attempts))
            progress, outcome, now = saved or ([], Outcome("interrupted"), record.attempts[-1].end)
            for message in progress:
                if event := self.progress_event(record, message, now):
                    yield event
            yield self.end_event(record, outcome, now)

    def last_checkpoint(self, record: Record) -> Path | None:
        path = os.path.join(self.root, record.dir, CHECKPOINTS, LAST_CHECKPOINT)
        return Path(path) if record.attempts and os.path.isfile(path) else None

    def changes(self, record: Record, code: Fingerprint | None = None) -> list[str]:
        """The files in which ``code``, or the latest call's, differs from what made the record."""
        files: list[str] = []
        for attempt in record.attempts[record.origin :]:
            if code is not None:
                files += changed_files(self.calls[attempt.call].code, code)
                continue
            if attempt.call not in self._changes:
                before, now = self.calls[attempt.call].code, self.calls[-1].code
                self._changes[attempt.call] = changed_files(before, now)
            files += self._changes[attempt.call]
        return files

    def result(self, record: Record, params: dict[str, Any] | None = None) -> TrialResult:
        """``params`` are the caller's own objects, where it has them."""
        call, history, attempts = self.calls[-1], record.history, record.attempts
        metrics = {name: value for entry in history for name, value in entry.items()}
        best = best_entry(history, call.monitor, call.mode)
        score = record.returned
        if score is None and best is not None and call.monitor:
            score = float(best[call.monitor])
        phases: dict[str, float] = {}
        for attempt in attempts:
            for name, seconds in (attempt.phases or {}).items():
                phases[name] = phases.get(name, 0.0) + seconds
        folder = self.root / record.dir
        return TrialResult(
            id=record.id,
            name=record.name,
            config_id=record.config_id,
            params=dict(params) if params else {k: decode(v) for k, v in record.params.items()},
            seed=record.seed,
            status=record.status,
            dir=folder,
            slot=list(attempts[-1].slot) if attempts else None,
            attempts=len(attempts),
            seconds=sum(attempt.end - attempt.start for attempt in attempts),
            history=history,
            metrics=metrics,
            score=score,
            best_metrics=dict(best or metrics),
            checkpoint=self._checkpoint(record),
            log=folder / record.log if record.log else None,
            error=record.error,
            phases=phases,
            spans=tuple(Span(a.slot, a.lane, a.call, a.start, a.end, a.status) for a in attempts),
            stale=bool(self.changes(record)),
        )

    def _checkpoint(self, record: Record) -> Path | None:
        folder = f"{self.root}/{record.dir}/{CHECKPOINTS}"
        candidates = [os.path.join(self.root, record.checkpoint)] if record.checkpoint else []
        if os.path.isdir(folder):
            candidates += [f"{folder}/{BEST_CHECKPOINT}", f"{folder}/{LAST_CHECKPOINT}"]
        return next((Path(path) for path in candidates if os.path.exists(path)), None)

    def touch_running(self) -> None:
        """Count the attempts that are running as lasting until now."""
        for record in self.records.values():
            if record.status == "running":
                record.attempts[-1].end = time.time()


def _advance(record: Record, event: Event) -> None:
    kind, attempt = event["event"], record.attempts[-1]
    attempt.end = event["time"]
    if kind == "report":
        # Reports that a power cut took leave a gap, which stays empty and unseen.
        index = event["index"]
        record.entries += [{} for _ in range(index + 1 - len(record.entries))]
        record.entries[index], record.length = event["metrics"], index + 1
    elif kind == "resume":
        record.length = event["count"]
        record.origin = min(record.origin, max(len(record.attempts) - 2, 0))
    elif kind == "phases":
        attempt.phases = event["seconds"]
    elif kind == "checkpoint":
        record.checkpoint = event["path"]
    elif kind == "end":
        attempt.status = event["status"]
        record.returned, record.error = event["score"], event["error"]


def monitored(history: list[dict[str, Any]], monitor: str | None) -> list[dict[str, Any]]:
    """The entries that have a number for ``monitor``."""
    return [entry for entry in history if isinstance(entry.get(monitor or ""), int | float)]


def is_scored_outside_fit(record: Record, call: Call) -> bool:
    """Whether a report that is no ``fit``'s, such as a baseline, beats all those that are."""
    history, monitor = record.history, call.monitor
    fitted = best_entry([e for e in history if {"epoch", "step"} <= e.keys()], monitor, call.mode)
    best = best_entry(history, monitor, call.mode)
    if not (monitor and fitted and best) or record.returned is not None:
        return False
    return best is not fitted and not math.isclose(best[monitor], fitted[monitor], rel_tol=1e-4)


def best_entry(
    history: list[dict[str, Any]], monitor: str | None, mode: Mode
) -> dict[str, Any] | None:
    """The first with the best value; one with NaN only if all have it."""
    if monitor is None:
        return None
    sign = 1 if mode == "min" else -1
    entries = monitored(history, monitor)
    return min(entries, key=lambda e: (math.isnan(e[monitor]), sign * e[monitor]), default=None)
