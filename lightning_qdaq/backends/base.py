"""What a sweep asks of a backend: its rules (``Backend``), and running attempts (``Runner``)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.options import Options
from lightning_qdaq.runtime.messages import Assignment, PruneVerdict, Setup
from lightning_qdaq.runtime.roles import Role
from lightning_qdaq.store.events import Outcome, Progress, Report
from lightning_qdaq.text import show_slot


@dataclass(frozen=True)
class Lane:
    """A place for one trial at a time. A slot has ``trials_per_device`` of them.

    Attributes:
        slot: Its devices, as results show them.
        gpus: What ``CUDA_VISIBLE_DEVICES`` calls its GPUs.
        place: Where they are, in words, if ``slot`` is only a request.
    """

    index: int
    slot: list[int | str]
    gpus: tuple[str, ...] = ()
    place: str = ""


@dataclass(frozen=True)
class LaneRequest:
    """What a trial asks of its lane.

    Attributes:
        avoid: Slots that it must not get, each as the tuple of its devices.
        memory: Under ``trials_per_device="auto"``, the bytes that it is expected to hold on each
            GPU. ``None`` asks for a slot to itself.
    """

    avoid: frozenset[tuple[int | str, ...]] = frozenset()
    memory: int | None = None


class Listener(Protocol):
    """Hears of the trials, by the index of their lane, during ``start`` and ``wait``."""

    def on_progress(self, lane: int, message: Progress) -> bool:
        """Return whether to prune, if ``message`` is a report that awaits a verdict."""

    def on_outcome(self, lane: int, outcome: Outcome) -> None:
        """Called once for each ``start``, when the lane is empty again."""

    def do_housekeeping(self) -> None:
        """For a runner whose ``start`` blocks: call it a few times a second meanwhile."""


def deliver(listener: Listener, lane: int, message: Progress) -> PruneVerdict | None:
    """Tell ``listener`` of progress, and return the answer if the trial is waiting for one."""
    prune = listener.on_progress(lane, message)
    return PruneVerdict(prune) if isinstance(message, Report) and message.awaits_verdict else None


class Runner(ABC):
    """Runs attempts. Which to run, whether to retry and what to record is not its concern."""

    @abstractmethod
    def take(self, request: LaneRequest) -> Lane | None:
        """Return a lane that suits ``request``, whose devices are now the sweep's. Do not wait."""

    @abstractmethod
    def start(self, lane: Lane, assignment: Assignment, listener: Listener) -> None:
        """Begin an attempt on the lane that ``take`` has just returned."""

    @abstractmethod
    def wait(self, timeout: float, listener: Listener) -> None:
        """Tell ``listener`` what has happened, waiting at most ``timeout`` seconds for it."""

    @abstractmethod
    def rest(self) -> None:
        """Let go of devices that no trial runs on, since nothing is left to start for now."""

    @abstractmethod
    def stop(self, lane: int, *, force: bool) -> None:
        """End the lane's attempt as ``"interrupted"``: gracefully, or at once."""

    @abstractmethod
    def close(self) -> None:
        """End all that it started, and wait until it is gone."""

    @abstractmethod
    def obstacles(self) -> list[str]:
        """Say what keeps idle lanes from being taken."""

    def use(self, devices: object) -> list[Slot]:
        """Take lanes of these slots from now on, and return them. Running attempts go on."""
        raise ArgumentError("This backend cannot change its slots during a sweep.")

    def is_retired(self, lane: int) -> bool:
        """Whether ``use`` has given up the slot of a lane that is running."""
        return False

    def check_can_stop(self) -> None:  # noqa: B027
        """Raise ``ArgumentError`` with the reason, if ``stop`` cannot end a running attempt."""

    def on_signal(self, number: int) -> None:  # noqa: B027
        """Called in the launcher's signal handler, for a runner whose ``start`` blocks."""


class Backend(ABC):
    """A place where trials can run, and what it makes of a sweep's options.

    Attributes:
        is_in_process: Whether the function is called in this process, and writes to its terminal.
        has_jobs: Whether attempts outlive the launcher, so that a later call takes them up.
        forks_launcher: Whether trials may descend from a fork of this process.
        passes_variables: Whether trials get this process's environment variables.
        own_options: The options of a sweep that only this backend takes.
        slots: What ``devices`` means here. It may be empty until ``connected``.
    """

    is_in_process = False
    has_jobs = False
    forks_launcher = False
    passes_variables = True
    own_options: tuple[str, ...] = ()

    def __init__(self, options: Options) -> None:
        self.options = options
        self.slots = self.check()

    @abstractmethod
    def check(self) -> list[Slot]:
        """Refuse options that it cannot honour, and return the slots. It must start nothing."""

    def check_yaml_numbers(self) -> None:  # noqa: B027
        """Refuse options that YAML 1.1, which Hydra reads, may have taken for another number."""

    def inheritance_obstacle(self) -> str | None:
        """Return why trials need a snapshot of this process, as a clause, or ``None``."""
        return "they run on a cluster"

    def describe(self) -> str:
        """Say where the trials would run, for a dry run."""
        return "; ".join(show_slot(slot.devices) for slot in self.slots)

    @contextmanager
    def connected(self, size: int) -> Iterator[None]:
        """Surrounds the whole of a sweep of at most ``size`` trials."""
        yield

    @abstractmethod
    def default_threads(self, size: int, role: Role) -> int:
        """Return PyTorch's threads per process, in a sweep of at most ``size`` trials."""

    @abstractmethod
    def open(self, setup: Setup, out: Path) -> Runner:
        """Start what it takes to run the attempts of the sweep in the folder ``out``."""

    @staticmethod  # noqa: B027
    def review_jobs(root: Path) -> None:
        """With no launcher in ``root``: note there what has become of this backend's jobs."""

    @staticmethod
    def end_jobs(root: Path, trials: Collection[str] | None) -> int:
        """With no launcher in ``root``: end the jobs of these trials, or all, and say how many."""
        return 0
