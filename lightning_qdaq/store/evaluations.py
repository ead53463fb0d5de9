"""Read what ``evaluate`` has measured.

Each evaluation is a sweep of its own, in ``evaluations/NAME`` within the sweep's folder. Its trials
have the ids of those that they evaluate, and each says which checkpoint it was given.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_qdaq.errors import FolderError
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import Event, Outcome, Subject, TrialEvent
from lightning_qdaq.store.journal import read_events
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState

_CLOCKS = ("epoch", "step")


@dataclass(frozen=True, slots=True)
class Measurement:
    """What one completed run of an evaluation reported."""

    trial_id: str
    subject: Subject
    metrics: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Evaluation:
    """One function's measurements. Where two of a trial have the same metric, the later holds."""

    name: str
    measurements: list[Measurement]


def subject_of(trial: TrialResult, checkpoint: Path, root: Path) -> Subject:
    """Return the description of the checkpoint of a trial, whose sweep lies in ``root``."""
    status = checkpoint.stat()
    return Subject(
        training=_training(trial),
        checkpoint=_stored_path(checkpoint, root),
        score=repr(trial.score),
        size=status.st_size,
        modified=status.st_mtime_ns,
    )


def still_holds(subject: Subject, trial: TrialResult, root: Path) -> bool:
    """Return whether what was measured of ``subject`` describes the trial as it is now.

    It still does once the checkpoint is deleted. It does not if the trial was trained again, or if
    another monitor or score has made another of its checkpoints the scored one.
    """
    if trial.status != "completed" or _training(trial) != subject["training"]:
        return False
    if trial.checkpoint is None or repr(trial.score) == subject["score"]:
        return True
    return _stored_path(trial.checkpoint, root) == subject["checkpoint"]


def read_evaluations(root: Path) -> list[Evaluation]:
    """Return the evaluations of the sweep in ``root``, in the order in which they were begun."""
    found = []
    for journal in (root / paths.EVALUATIONS).glob(f"*/{paths.JOURNAL}"):
        try:
            events = read_events(journal)
        except FolderError:
            if (journal.parent / paths.LAUNCHER_LOCK).exists():
                raise
            continue  # The user's own file, where the sweep's folder is the project's.
        state = SweepState(journal.parent)
        ended: list[Record] = []
        state.replay(_noting_ended(events, state, ended))
        if state.calls:
            found.append((state.calls[0].time, _evaluation(state, ended)))
    return [evaluation for _, evaluation in sorted(found, key=lambda pair: pair[0])]


def _noting_ended(
    events: Iterable[Event | int], state: SweepState, ended: list[Record]
) -> Iterator[Event | int]:
    """Pass the events on, and add to ``ended`` the record of each run that ends.

    The state itself forgets a record when its trial starts afresh.
    """
    for event in events:
        match event:
            case TrialEvent(fact=Outcome()) if event.id in state.records:
                ended.append(state.records[event.id])
        yield event


def _evaluation(state: SweepState, ended: list[Record]) -> Evaluation:
    """Join the runs of the latest code with what earlier code reported under other names.

    Two functions can have one name, as lambdas do, and the second must not erase the first's
    metrics. A name that the latest code reports comes from it alone, so that no column mixes the
    values of two versions.
    """
    name = state.root.name
    current = [record for record in state.records.values() if not state.code.changes(record)]
    latest = list(_measurements(current, name))
    renewed = {metric for each in latest for metric in each.metrics}
    earlier = []
    for each in _measurements(ended, name):
        metrics = {metric: v for metric, v in each.metrics.items() if metric not in renewed}
        earlier.append(Measurement(each.trial_id, each.subject, metrics))
    return Evaluation(name, [*earlier, *latest])


def _measurements(records: Iterable[Record], name: str) -> Iterator[Measurement]:
    for record in records:
        if record.status != "completed" or record.trial.evaluates is None:
            continue
        metrics = {metric: value for entry in record.history for metric, value in entry.items()}
        for clock in _CLOCKS:
            metrics.pop(clock, None)
        if record.returned is not None:
            metrics[name] = record.returned
        yield Measurement(record.trial.id, record.trial.evaluates, metrics)


def _training(trial: TrialResult) -> float:
    return trial.spans[-1].start if trial.spans else 0.0


def _stored_path(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
