"""All that the launcher, the keepers and the trials say to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from lightning_qdaq.outcomes import Mode, Status
from lightning_qdaq.worker.caller import CallerState

# What a slot runs: a trial is a rank per device that sees only the slot; a job is one process that
# sees what the caller sees; a group is like a trial, but returns a value and has no `Trial`.
Style = Literal["trial", "job", "group"]


# Downwards.


@dataclass(frozen=True)
class Rules:
    """What holds for every trial of a sweep."""

    style: Style = "trial"
    threads: int = 1
    monitor: str | None = None
    mode: Mode = "min"
    timeout: float | None = None
    prunes: bool = False
    group_timeout: timedelta = timedelta(minutes=30)


@dataclass(frozen=True)
class Setup:
    """What a process needs once, before it can run trials.

    Attributes:
        function: The packed function.
        needs_torch: False for a ``Command``, whose program imports what it needs itself.
        guard: A file that every keeper locks, so that the next launcher can wait for their end.
    """

    rules: Rules
    function: bytes
    caller: CallerState
    needs_torch: bool
    guard: Path | None


@dataclass(frozen=True)
class Assignment:
    """One attempt at one trial.

    Attributes:
        cargo: The packed parameters, and a function that replaces the sweep's or ``None``.
        gpus: What ``CUDA_VISIBLE_DEVICES`` calls the slot's GPUs.
        log: Where the output goes; ``None`` for the caller's terminal.
        marks: The ``epoch`` and ``step`` of each report of earlier attempts.
    """

    id: str
    name: str
    seed: int
    attempt: int
    dir: Path
    log: Path | None
    cargo: bytes
    marks: list[dict[str, float]]
    slot: list[int | str]
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stop:
    """End the trial: with a grace period, or at once."""

    force: bool = False


@dataclass(frozen=True)
class Verdict:
    prune: bool


@dataclass(frozen=True)
class Recorded:
    """The last outcome is in the journal, so the keeper may forget it."""


@dataclass(frozen=True)
class NewKeeper:
    """Fork a keeper for the socket that comes with this message."""


# Upwards. Each kind of progress can be applied twice to no further effect.


@dataclass(frozen=True)
class Ready:
    """The template, or a keeper, is up."""

    pid: int


@dataclass(frozen=True)
class Started:
    """The function is about to be called."""


@dataclass(frozen=True)
class Report:
    """Entry ``index`` of the history, which now ends with it."""

    index: int
    metrics: dict[str, Any]
    awaits_verdict: bool = False


@dataclass(frozen=True)
class Resumed:
    """The trial goes on from a point at which its history had ``count`` entries."""

    count: int


@dataclass(frozen=True)
class Phases:
    """This attempt's seconds per phase so far."""

    seconds: dict[str, float]


@dataclass(frozen=True)
class BestCheckpoint:
    path: str


@dataclass(frozen=True)
class Notice:
    """A warning for the person who runs the sweep."""

    text: str


@dataclass(frozen=True)
class Outcome:
    """How a rank, or a whole attempt, ended. Nothing else counts as success.

    Attributes:
        signalled: A signal that asks processes to stop, such as SIGTERM, was the cause.
        value: For a group, the packed return value or exception.
    """

    status: Status
    score: float | None = None
    error: str | None = None
    signalled: bool = False
    value: bytes | None = field(default=None, repr=False)


Progress = Report | Resumed | Phases | BestCheckpoint | Notice
