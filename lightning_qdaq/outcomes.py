"""What is known of a trial, frozen at one moment."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Mode = Literal["min", "max"]
Status = Literal[
    "pending", "running", "completed", "pruned", "failed", "timeout", "interrupted", "cancelled"
]
FAILED: tuple[Status, ...] = ("failed", "timeout")


class Reason(str, enum.Enum):
    """Why an attempt ended badly, where that changes what follows."""

    NO_SPACE = "no space"  # The disk is full, which ends the sweep.
    RESTART = "restart"  # It must start afresh, which uses no retry.
    HOPELESS = "hopeless"  # A retry would fail in the same way.
    NO_SCORE = "no score"  # It ran to its end, but has no value for the monitor.
    KILLED = "killed"  # By SIGKILL: the kernel or a person, and never a GPU.


class Consequence(enum.Enum):
    """What a doubt does to a trial's place in the ranking."""

    NOTE = enum.auto()  # Nothing.
    ONE_SEED = enum.auto()  # The seeds of a configuration that have the doubt count as one.
    NO_SCORE = enum.auto()  # It has no score.


class DoubtKind(str, enum.Enum):
    """What is in doubt about a trial."""

    NOTE = "note"  # Something to know, which leaves the score right.
    OTHER_WEIGHTS = "other weights"  # The checkpoint is not that of the score.
    RELEASED_SCORE = "released score"  # A release stored a score that would now be another.
    SAME_RANDOM_STATE = "same random state"  # Another seed trained from it too.
    UNCLEAR_SCORE = "unclear score"  # The argument ``score`` must say which value is meant.
    UNSOUND = "unsound"  # The reports may not be those of one whole run.

    @property
    def consequence(self) -> Consequence:
        return _CONSEQUENCES.get(self, Consequence.NOTE)


_CONSEQUENCES = {
    DoubtKind.SAME_RANDOM_STATE: Consequence.ONE_SEED,
    DoubtKind.UNCLEAR_SCORE: Consequence.NO_SCORE,
    DoubtKind.UNSOUND: Consequence.NO_SCORE,
}


@dataclass(frozen=True, slots=True)
class Span:
    """One attempt's stay on a slot.

    Attributes:
        slot: The devices, in the caller's numbering.
        lane: Which of the sweep's places for a trial it took, from 0. It tells apart slots that
            look alike, such as two of ``"cpu"``, and trials that share a slot.
        call: Which call into the sweep's folder ran it, from 0.
        start: Seconds since the epoch.
        end: Likewise; the last sign of life if the attempt has not ended.
        status: How it ended.
    """

    slot: list[int | str]
    lane: int
    call: int
    start: float
    end: float
    status: Status


@dataclass(frozen=True, slots=True)
class Origin:
    """What a trial's last attempt ran, and where. What a folder does not know is ``None``.

    Attributes:
        command: Its command line, with secrets masked; ``None`` for a function.
        source: A folder with the project's files as the trial saw them.
        commit: The project's git commit. ``source`` has what was not committed too.
        packages: The version of Python and of each package in the launcher's environment.
        host: The name of the machine.
        gpu: The model of its GPUs; ``None`` on the CPU.
        has_secrets: Whether its program was given a token or password, which its log may show.
    """

    command: list[str] | None = None
    source: Path | None = None
    commit: str | None = None
    packages: dict[str, str] | None = field(default=None, repr=False)
    host: str | None = None
    gpu: str | None = None
    has_secrets: bool = field(default=False, repr=False)


@dataclass(frozen=True, slots=True)
class TrialResult:
    """The record of one trial.

    Attributes:
        id: Follows from ``params`` and ``seed`` alone.
        name: A readable name.
        config_id: The same for all seeds of one configuration.
        dir: Its folder, or ``None`` for a job that was started without ``out``.
        slot: The devices of its last attempt, or ``None`` before the first.
        attempts: How many attempts have started.
        seconds: The time that all of them took.
        history: A dict per report. Those of a Trainer have ``epoch`` and ``step``.
        metrics: The last value of each metric.
        score: What it is ranked by, as the sweep's ``score`` chooses it.
        best_metrics: The report that gave the score; without one, ``metrics``.
        checkpoint: The weights that gave the score. If they were not saved, the last checkpoint.
        log: The file with its output.
        error: The traceback, or what ended the trial.
        phases: Seconds per phase of training, if it had a ``Timer``.
        spans: Where and when each attempt ran.
        stale: Whether other code than that of the latest call had a part in it.
        origin: Its command, source, commit, packages, host and GPU.
        peak_memory: The most bytes that it held on one GPU, or ``None`` if that is not known.
        warnings: What casts doubt on it.
        doubts: The kind of each of the ``warnings``.
        last_score: Its score under ``score="last"``, if by default it is the monitor's best value.
        evaluated: The names among ``metrics`` that ``evaluate`` has added.
    """

    id: str
    name: str
    config_id: str = field(repr=False)
    params: dict[str, Any]
    seed: int
    status: Status
    dir: Path | None = field(default=None, repr=False)
    slot: list[int | str] | None = None
    attempts: int = 0
    seconds: float = field(default=0.0, repr=False)
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    metrics: dict[str, Any] = field(default_factory=dict, repr=False)
    score: float | None = None
    best_metrics: dict[str, Any] = field(default_factory=dict, repr=False)
    checkpoint: Path | None = field(default=None, repr=False)
    log: Path | None = field(default=None, repr=False)
    error: str | None = field(default=None, repr=False)
    phases: dict[str, float] = field(default_factory=dict, repr=False)
    spans: tuple[Span, ...] = field(default=(), repr=False)
    stale: bool = field(default=False, repr=False)
    peak_memory: int | None = field(default=None, repr=False)
    warnings: tuple[str, ...] = field(default=(), repr=False)
    doubts: tuple[DoubtKind, ...] = field(default=(), repr=False)
    last_score: float | None = field(default=None, repr=False)
    evaluated: tuple[str, ...] = field(default=(), repr=False)
    origin: Origin = field(default=Origin(), repr=False)

    @property
    def has_failed(self) -> bool:
        """Whether its status is ``"failed"`` or ``"timeout"``."""
        return self.status in FAILED
