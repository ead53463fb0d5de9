"""Where a sweep's time went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.text import counted, show_duration, show_slot


@dataclass(frozen=True, slots=True)
class Stay:
    """One attempt, on a clock that starts at 0 and stands still between calls.

    Attributes:
        place: Which of the places that have the same ``slot`` it took, from 0.
    """

    trial: TrialResult
    slot: tuple[int | str, ...]
    place: int
    call: int
    start: float
    end: float
    status: str


@dataclass(frozen=True, slots=True)
class DeviceTime:
    """How much one GPU or CPU slot was used.

    Attributes:
        name: Such as ``GPU 1`` or ``cpu #2``.
        busy: The seconds in which at least one trial ran on it.
        share: ``busy`` as a fraction of the length of the calls that used it.
        attempts: How many attempts ran on it.
    """

    name: str
    busy: float
    share: float
    attempts: int


@dataclass(frozen=True, slots=True, repr=False)
class TimeReport:
    """Shows as two tables in a terminal and a notebook.

    Attributes:
        seconds: From the first trial's start to the last one's end, summed over ``calls``.
        calls: How many calls into the sweep's folder ran these trials.
        devices: One entry per GPU and per CPU slot.
        phases: Seconds per phase, summed over the ``timed`` trials that had a ``Timer``.
    """

    seconds: float
    calls: int
    devices: list[DeviceTime]
    phases: dict[str, float]
    timed: int

    def __repr__(self) -> str:
        return "\n\n".join(table.to_text() for table in self._tables()) or "No trial has run."

    def _repr_html_(self) -> str | None:
        return "".join(table.to_html() for table in self._tables()) or None

    def _tables(self) -> list[Table]:
        return [table for table in (device_table(self), phase_table(self)) if table.rows]


def call_limits(stays: Iterable[Stay]) -> dict[int, tuple[float, float]]:
    """Return each call's first start and last end."""
    limits: dict[int, tuple[float, float]] = {}
    for stay in stays:
        start, end = limits.get(stay.call, (stay.start, stay.end))
        limits[stay.call] = min(start, stay.start), max(end, stay.end)
    return limits


def timeline(trials: Iterable[TrialResult]) -> list[Stay]:
    calls = defaultdict(list)
    for trial in trials:
        for span in trial.spans:
            calls[span.call].append((trial, span))
    stays: list[Stay] = []
    for call, attempts in sorted(calls.items()):
        shift = max((stay.end for stay in stays), default=0.0)
        first = min(span.start for _, span in attempts)
        # A lane's number depends on the call's list of devices; its order within a slot does not.
        lanes = defaultdict(set)
        for _, span in attempts:
            lanes[tuple(span.slot)].add(span.lane)
        for trial, span in attempts:
            slot = tuple(span.slot)
            start = shift + (span.start - first)
            end = start + max(0.0, span.end - span.start)  # The wall clock can be set back.
            place = sorted(lanes[slot]).index(span.lane)
            # To the attempt itself, being cancelled may have looked like any interruption.
            is_cut = span is trial.spans[-1] and span.status == "interrupted"
            status = "cancelled" if is_cut and trial.status == "cancelled" else span.status
            stays.append(Stay(trial, slot, place, call, start, end, status))
    return stays


def place_names(stays: Iterable[Stay]) -> dict[tuple[tuple[int | str, ...], int], str]:
    """Return a name for each slot and place, GPUs first and in order."""
    places = {(stay.slot, stay.place) for stay in stays}
    ordered = sorted(places, key=lambda key: ([(isinstance(d, str), d) for d in key[0]], key[1]))
    return {
        (slot, place): show_slot(slot) + (f" #{place + 1}" if (slot, 1) in places else "")
        for slot, place in ordered
    }


def measure_time(trials: Sequence[TrialResult]) -> TimeReport:
    stays = timeline(trials)
    lengths = {call: end - start for call, (start, end) in call_limits(stays).items()}
    devices = []
    for name, used in _by_device(stays).items():
        busy = _covered(used)
        offered = sum(lengths[call] for call in {stay.call for stay in used})
        devices.append(DeviceTime(name, busy, busy / offered if offered else 0.0, len(used)))
    phases: dict[str, float] = {}
    for trial in trials:
        for phase, seconds in trial.phases.items():
            phases[phase] = phases.get(phase, 0.0) + seconds
    timed = sum(bool(trial.phases) for trial in trials)
    return TimeReport(sum(lengths.values()), len(lengths), devices, phases, timed)


def device_table(report: TimeReport) -> Table:
    rows = [
        [device.name, show_duration(device.busy), f"{device.share:.0%}", f"{device.attempts:,}"]
        for device in report.devices
    ]
    calls = f" in {report.calls} calls, without the time between them" if report.calls > 1 else ""
    notes = [f"Trials ran for {show_duration(report.seconds)}{calls}."]
    if not report.phases:
        notes.append("A Timer among a trial's callbacks adds the phases of its training.")
    return Table(["device", "busy", "share", "attempts"], rows, {1, 2, 3}, notes)


def phase_shares(report: TimeReport) -> list[float]:
    total = sum(report.phases.values()) or 1.0
    return [seconds / total for seconds in report.phases.values()]


def phase_table(report: TimeReport) -> Table:
    rows = [
        [phase, show_duration(seconds), f"{share:.1%}"]
        for (phase, seconds), share in zip(report.phases.items(), phase_shares(report), strict=True)
    ]
    note = f"Summed over the {counted(report.timed, 'trial')} that had a Timer."
    return Table(["phase", "time", "share"], rows, {1, 2}, [note])


def _by_device(stays: Sequence[Stay]) -> dict[str, list[Stay]]:
    """Return the attempts on each GPU, whichever slots include it, and on each CPU slot."""
    gpus = defaultdict(list)
    names = place_names(stays)
    others: dict[str, list[Stay]] = {name: [] for name in names.values()}
    for stay in stays:
        indices = [device for device in stay.slot if isinstance(device, int)]
        for index in indices:
            gpus[index].append(stay)
        if not indices:
            others[names[stay.slot, stay.place]].append(stay)
    named = {show_slot([index]): used for index, used in sorted(gpus.items())}
    return named | {name: used for name, used in others.items() if used}


def _covered(stays: Iterable[Stay]) -> float:
    total = reached = 0.0
    for stay in sorted(stays, key=lambda stay: stay.start):
        total += max(0.0, stay.end - max(stay.start, reached))
        reached = max(reached, stay.end)
    return total
