"""The state of a sweep, as it follows from its events: the same when running and when loaded."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_qdaq.code.frozen import FrozenCopy
from lightning_qdaq.code.history import CodeHistory
from lightning_qdaq.code.overlay import PROJECT
from lightning_qdaq.errors import warn
from lightning_qdaq.objective import Objective
from lightning_qdaq.outcomes import Consequence, Origin, Reason, Span, TrialResult
from lightning_qdaq.store import events, paths
from lightning_qdaq.store.events import Call, Event, Fact, Outcome, TrialEvent
from lightning_qdaq.store.exchange import handover
from lightning_qdaq.store.exchange.jobs import JobFolder
from lightning_qdaq.store.history import History, monitored, near_miss
from lightning_qdaq.store.identity import decode
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.scoring import weights
from lightning_qdaq.store.scoring.scores import Score, score_of
from lightning_qdaq.store.scoring.seeding import RandomStates


@dataclass(frozen=True, slots=True)
class ShelvedRecord:
    """What other code has made of a trial. Its files are in its folder, unless ``moved_to``."""

    record: Record
    moved_to: str | None


class SweepState:
    """What a folder holds.

    Attributes:
        undefined: Trials whose defining line is damaged. Defining them again restores them.
        shelved: The records of each trial that no longer count, oldest first.
        origins: Where each call's code comes from, by the call's index.
        runnables: Likewise, how to run its trials again.
        proposals: What each group's search has drawn. Without ``by`` the group is ``""``.
        dropped: Why the latest call ran no more seeds of a configuration, by its id.
        ran_ahead: The trials whose scores the latest call's race did not need.
        finished: How the latest call ended, if it has, and could say so.
        damage: A warning for each line of the journal that could not be read.
        is_call_lost: Such a line follows the latest call that can be read. It may have been a
            later call, or a score, so the ranking is in doubt.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.calls: list[Call] = []
        self.records: dict[str, Record] = {}
        self.undefined: dict[str, Record] = {}
        self.proposals: dict[str, list[dict[str, Any]]] = {}
        self.dropped: dict[str, str] = {}
        self.ran_ahead: set[str] = set()
        self.finished: events.Finished | None = None
        self.damage: list[str] = []
        self.is_call_lost = False
        self.code = CodeHistory()
        self.shelved: dict[str, list[ShelvedRecord]] = {}
        self.origins: dict[int, events.Frozen] = {}
        self.runnables: dict[int, events.Runnable] = {}
        self._sources: dict[int, Path] = {}  # By the call. Paths are slow to build.
        self.random_states = RandomStates(self.records)

    @property
    def objective(self) -> Objective:
        """What the latest call ranks by."""
        return self.calls[-1].objective if self.calls else Objective()

    def replay(self, journal: Iterable[Event | int]) -> None:
        """Apply a journal's events. A damaged line is there as its number."""
        for number, event in enumerate(journal, start=2):
            try:
                if isinstance(event, int):
                    self._note_damage(event)
                else:
                    self.apply(event)
            except (LookupError, TypeError, ValueError):
                self._note_damage(number)

    def apply(self, event: Event) -> None:
        if not self.calls and not isinstance(event, Call):
            self._begin(Call("", 0.0, None, None, 0, {}))  # Its own line is damaged.
        match event:
            case TrialEvent():
                record = self.records.get(event.id) or self._undefined(event.id)
                record.apply(event.fact, event.time, len(self.calls) - 1)
                self._follow_code(record, event.fact)
                if isinstance(event.fact, events.Reseeded):
                    self.random_states.add(event.id, event.fact)
            case events.Definition():
                record = self.undefined.pop(event.id, Record(event))
                record.trial = event
                self.records[event.id] = record
            case events.Proposal():
                self.proposals.setdefault(event.group, []).append(event.params)
            case events.Dropped() if event.reason:
                self.dropped |= dict.fromkeys(event.configs, event.reason)
            case events.Dropped():
                for config in event.configs:
                    self.dropped.pop(config, None)
            case events.RanAhead() if event.in_vain:
                self.ran_ahead.update(event.trials)
            case events.RanAhead():
                self.ran_ahead.difference_update(event.trials)
            case events.Finished():
                self.finished = event
            case events.Frozen():
                self.origins[len(self.calls) - 1] = event
            case events.Runnable():
                self.runnables[len(self.calls) - 1] = event
            case events.Edited():
                self.code.edit(event.code)
            case events.Shelved():
                shelved = ShelvedRecord(self.records.pop(event.id), event.moved_to)
                self.shelved.setdefault(event.id, []).append(shelved)
            case events.Restored():
                self.records[event.id] = self.shelved[event.id].pop(event.index).record
            case Call() if self.calls and event.uid == self.calls[-1].uid:
                self.code.edit(event.code)  # Formats 1 and 2 record an edit as the call again.
            case Call():
                self._begin(event)

    def _follow_code(self, record: Record, fact: Fact) -> None:
        if record.attempts:
            attempt = record.attempts[-1]
            attempt.code = attempt.code or self.code.begin_attempt()
            if isinstance(fact, events.Used):
                attempt.code = self.code.add_used(attempt.code, fact.code)

    def _begin(self, call: Call) -> None:
        self.dropped, self.ran_ahead, self.finished = {}, set(), None
        if self.calls and call.monitor != self.calls[-1].monitor:
            # A trial that lacked only a mistyped monitor has completed after all.
            for record in self.records.values():
                if record.is_unscored and _has_monitor(record, call.monitor):
                    record.attempts[-1].status = "completed"
                    record.error = record.reason = None
        self.code.begin_call(len(self.calls), call.code, is_older=call.format < 3)
        self.calls.append(call)
        if call.uid:  # It is no stand-in.
            self.is_call_lost = False

    def _undefined(self, trial_id: str) -> Record:
        if trial_id not in self.undefined:
            folder = paths.find_trial_folder(self.root, trial_id)
            self.undefined[trial_id] = Record(
                events.Definition(trial_id, "", "", 0, {}, folder, None)
            )
        return self.undefined[trial_id]

    def _note_damage(self, line: int) -> None:
        if line > 1:
            self.is_call_lost = True
        self.damage.append(
            f"Line {line} of {self.root / paths.JOURNAL} is damaged, and is left out. The same "
            "call again makes up for a trial or a setting that it held."
        )
        warn(self.damage[-1])

    def event(self, record: Record, fact: Fact, now: float) -> TrialEvent:
        """Return ``fact`` as the journal keeps it."""
        if isinstance(fact, events.BestSaved):
            fact = replace(fact, path=self._relative(fact.path))
        elif isinstance(fact, events.Weights):
            twin = fact.twin and self._relative(fact.twin)
            fact = replace(fact, path=self._relative(fact.path), twin=twin)
        elif isinstance(fact, Outcome) and fact.status == "completed" and fact.score is None:
            monitor = self.objective.monitor
            if monitor and not _has_monitor(record, monitor):
                error = _lack_of(monitor, record.history)
                fact = Outcome("failed", error=error, reason=Reason.NO_SCORE)
        return TrialEvent(record.trial.id, now, fact)

    def _relative(self, path: str) -> str:
        real = Path(os.path.realpath(path))
        return (real.relative_to(self.root) if real.is_relative_to(self.root) else real).as_posix()

    def closing_events(self) -> Iterator[Event]:
        """Yield the events that end what a dead launcher left open. Apply each before the next.

        A supervisor that lost its launcher has saved what it could not hand over. So an attempt
        that had completed stays completed, and the history of one that resumes has no gap.
        """
        for record in (*self.records.values(), *self.undefined.values()):
            if record.status != "running":
                continue
            job = JobFolder.of(self.root, record.trial.dir, len(record.attempts))
            if job.ticket():  # A cluster's job outlives its launcher, and may not have ended.
                for now, news in job.story():
                    yield self.event(record, news, now)
                continue
            saved = handover.load(self.folder(record), len(record.attempts))
            progress, outcome, now = saved or ([], Outcome("interrupted"), record.attempts[-1].end)
            for fact in (*progress, outcome):
                if not isinstance(fact, events.Unrecorded):
                    yield self.event(record, fact, now)

    def folder(self, record: Record) -> Path:
        return self.root / record.trial.dir

    def log(self, record: Record) -> Path | None:
        return self.root.joinpath(record.trial.dir, record.trial.log) if record.trial.log else None

    def last_checkpoint(self, record: Record) -> Path | None:
        """Return the newest checkpoint from which an attempt may go on, of any stage."""
        return weights.last_checkpoint(self.root, record) if record.attempts else None

    def score(self, record: Record, objective: Objective | None = None) -> Score:
        """Return the trial's score under ``objective``, which is by default the latest call's."""
        objective = objective or self.objective
        # Another metric than the call's also takes the place of a returned number.
        counts = objective.monitor == self.objective.monitor or objective.score == "returned"
        returned = record.returned if counts else None
        score = score_of(record, objective, returned, is_released=self.is_released(record))
        if any(doubt.about.consequence is Consequence.NO_SCORE for doubt in record.doubts):
            return replace(score, value=None, last=None)
        return score

    def is_released(self, record: Record) -> bool:
        """Return whether a release with an older format ran the trial's last attempt."""
        return self._last_call(record).format < events.FORMAT

    def _last_call(self, record: Record) -> Call:
        return self.calls[record.attempts[-1].call if record.attempts else -1]

    def result(
        self,
        record: Record,
        params: dict[str, Any] | None = None,
        *,
        objective: Objective | None = None,
    ) -> TrialResult:
        """Return what is known of ``record``.

        Args:
            params: The caller's own objects, where it has them.
            objective: By default that of the latest call.
        """
        objective = objective or self.objective
        if record.is_unscored and monitored(record.history, objective.monitor):
            # It lacked only the sweep's own monitor.
            completed = replace(record.attempts[-1], status="completed")
            record = replace(record, attempts=[*record.attempts[:-1], completed], error=None)
        history, attempts = record.history, record.attempts
        metrics = {name: value for entry in history for name, value in entry.items()}
        score = self.score(record, objective)
        ran = self._last_call(record)
        as_run = (objective.monitor, objective.mode) == (ran.monitor, ran.mode)
        checkpoint, other_weights = weights.scored_checkpoint(
            self.root, record, score.index, objective, as_run=as_run
        )
        if record.returned is not None and score.value == record.returned:
            other_weights = None  # A returned number need not belong to any one report.
        found = (self.random_states.doubt(record), score.doubt, other_weights)
        doubts = [*record.doubts, *filter(None, found)]
        phases: dict[str, float] = {}
        for attempt in attempts:
            for name, seconds in (attempt.phases or {}).items():
                phases[name] = phases.get(name, 0.0) + seconds
        trial = record.trial
        return TrialResult(
            id=trial.id,
            name=trial.name,
            config_id=trial.config,
            params=dict(params) if params else {k: decode(v) for k, v in trial.params.items()},
            seed=trial.seed,
            status=record.status,
            dir=self.folder(record),
            slot=list(attempts[-1].slot) if attempts else None,
            attempts=len(attempts),
            seconds=sum(attempt.end - attempt.start for attempt in attempts),
            history=history,
            metrics=metrics,
            score=score.value,
            best_metrics=dict(metrics) if score.index is None else score.metrics(record),
            checkpoint=checkpoint,
            log=self.log(record),
            error=record.error,
            phases=phases,
            spans=tuple(Span(a.slot, a.lane, a.call, a.start, a.end, a.status) for a in attempts),
            stale=bool(self.code.changes(record)),
            peak_memory=max(filter(None, (a.peak_memory for a in attempts)), default=None),
            warnings=tuple(doubt.text for doubt in doubts),
            doubts=tuple(doubt.about for doubt in doubts),
            last_score=score.last,
            origin=self.origin(record),
        )

    def frozen_copy(self, call: int) -> FrozenCopy | None:
        """Return the copy of the project that a call has run, if it has kept one."""
        frozen = self.origins.get(call)
        if frozen is None:
            return None
        return FrozenCopy(frozen.root, self.root / paths.CODE / frozen.copy)

    def origin(self, record: Record) -> Origin:
        if not record.attempts or record.attempts[-1].call not in self.origins:
            return Origin()
        attempt = record.attempts[-1]
        frozen, machine = self.origins[attempt.call], attempt.machine or events.Placed(None, None)
        if attempt.call not in self._sources:
            self._sources[attempt.call] = self.root / paths.CODE / frozen.copy / PROJECT
        return Origin(
            command=attempt.command.arguments if attempt.command else None,
            has_secrets=bool(attempt.command and attempt.command.has_secrets),
            source=self._sources[attempt.call],
            commit=frozen.commit,
            packages=frozen.packages,
            host=machine.host or frozen.host,
            gpu=machine.gpu,
        )

    def touch_running(self) -> None:
        """Count the attempts that are running as lasting until now."""
        for record in self.records.values():
            if record.status == "running":
                record.attempts[-1].end = time.time()


def _has_monitor(record: Record, monitor: str | None) -> bool:
    return monitor is None or bool(monitored(record.history, monitor))


def _lack_of(monitor: str, history: History) -> str:
    """Return the error of a trial that has ended without a value for the monitor."""
    names = dict.fromkeys(name for entry in history for name in entry)
    error = f"The trial neither reported the monitor {monitor!r} nor returned a number. "
    error += f"It reported: {', '.join(names) or 'nothing'}."
    meant = near_miss(monitor, names)
    if meant:
        error += f" With monitor={meant!r}, the same call ranks it and trains nothing again."
    elif not names:
        error += (
            " Log it with self.log in a Trainer, or call current_trial().report(...). For a "
            "program that only prints or saves its results, give the Command scrape={...} or "
            "metrics_file=..."
        )
    return error
