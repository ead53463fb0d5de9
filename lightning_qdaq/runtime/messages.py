"""What the launcher, the supervisors and the trials say to each other."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from lightning_qdaq.code.watching import FrozenCode
from lightning_qdaq.devices.hold import HoldTerms
from lightning_qdaq.objective import Objective, ScoreRule
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.runtime.roles import Role
from lightning_qdaq.snapshot.process_state import ProcessState
from lightning_qdaq.snapshot.task import Snapshot, Task

# Downwards.


@dataclass(frozen=True)
class Rules:
    """What holds for every trial of a sweep.

    Attributes:
        out: The sweep's folder, if its results last.
    """

    role: Role
    threads: int = 1
    monitor: str | None = None
    mode: Mode | None = None
    timeout: float | None = None
    stall: float | None = None
    prunes: bool = False
    score: ScoreRule | None = None
    code: FrozenCode | None = None
    out: Path | None = None

    @property
    def objective(self) -> Objective:
        return Objective(self.monitor, self.mode, self.score)


@dataclass(frozen=True)
class Setup:
    """What a process needs once, before it can run trials.

    Attributes:
        task: The function with its program. A fork has it, and pickling makes it a snapshot.
        needs_torch: False for a ``Command``, whose program imports what it needs itself.
        guard: A file that every supervisor locks, so that the next launcher can wait for their end.
    """

    rules: Rules
    task: Task | Snapshot
    process: ProcessState
    needs_torch: bool
    guard: Path | None


@dataclass(frozen=True)
class Assignment:
    """One attempt at one trial.

    Attributes:
        arguments: What ``Task.pack_arguments`` has made of its parameters and function.
        gpus: What ``CUDA_VISIBLE_DEVICES`` calls the slot's GPUs.
        log: Where the output goes; ``None`` for the caller's terminal.
        marks: The ``epoch`` and ``step`` of each report of earlier attempts.
        evaluated: For an evaluation, the checkpoint that it is given.
        hold: Describes the open files that come with it, and lock its GPUs.
        launcher: Its pid, if it is on this machine.
    """

    id: str
    name: str
    seed: int
    attempt: int
    dir: Path
    log: Path | None
    arguments: bytes
    marks: list[dict[str, float]]
    slot: list[int | str]
    gpus: tuple[str, ...] = ()
    evaluated: Path | None = None
    hold: HoldTerms | None = None
    launcher: int | None = None


@dataclass(frozen=True)
class Stop:
    """End the trial: with a grace period, or at once."""

    force: bool = False


@dataclass(frozen=True)
class PruneVerdict:
    prune: bool


@dataclass(frozen=True)
class Measured:
    """To a rank that has told its outcome: its memory has been read, so it may exit."""


@dataclass(frozen=True)
class Recorded:
    """The last outcome is in the journal, so the supervisor may forget it."""


@dataclass(frozen=True)
class NewSupervisor:
    """Fork a supervisor for the socket that comes with this message."""


# Upwards, beside the progress and the outcome of store/events.py.


@dataclass(frozen=True)
class Ready:
    """The template, or a supervisor, is up."""

    pid: int


@dataclass(frozen=True)
class Started:
    """The function is about to be called."""
