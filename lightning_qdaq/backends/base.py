"""What the scheduler asks of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

from lightning_qdaq.worker.messages import Assignment, Outcome, Progress, Report, Verdict


@dataclass(frozen=True)
class Lane:
    """A place for one trial at a time. A slot has ``trials_per_device`` of them.

    Attributes:
        slot: Its devices, as results show them.
        gpus: What ``CUDA_VISIBLE_DEVICES`` calls its GPUs.
    """

    index: int
    slot: list[int | str]
    gpus: tuple[str, ...] = ()


class Listener(Protocol):
    """Hears of the trials, by the index of their lane, during ``start`` and ``wait``."""

    def on_progress(self, lane: int, message: Progress) -> bool:
        """Return whether to prune, if ``message`` is a report that awaits a verdict."""

    def on_outcome(self, lane: int, outcome: Outcome) -> None:
        """Called once for each ``start``, when the lane is empty again."""


def deliver(listener: Listener, lane: int, message: Progress) -> Verdict | None:
    """Tell ``listener`` of progress, and return the answer if the trial is waiting for one."""
    prune = listener.on_progress(lane, message)
    return Verdict(prune) if isinstance(message, Report) and message.awaits_verdict else None


class Backend(ABC):
    """Runs attempts. Which to run, whether to retry and what to record is not its concern."""

    @abstractmethod
    def take(self) -> Lane | None:
        """A lane whose devices are now the sweep's, if one can be had without waiting."""

    @abstractmethod
    def start(self, lane: Lane, assignment: Assignment, listener: Listener) -> None:
        """Begin an attempt on the lane that ``take`` has just returned."""

    @abstractmethod
    def wait(self, timeout: float, listener: Listener) -> None:
        """Tell ``listener`` what has happened, waiting at most ``timeout`` seconds for it."""

    @abstractmethod
    def rest(self) -> None:
        """Nothing is left to start for now: let go of devices that no trial runs on."""

    @abstractmethod
    def stop(self, *, force: bool) -> None:
        """End the running attempts as ``"interrupted"``: gracefully, or at once."""

    @abstractmethod
    def close(self) -> None:
        """End all that the backend started, and wait until it is gone."""

    @abstractmethod
    def obstacles(self) -> list[str]:
        """What keeps idle lanes from being taken, in words."""

    def on_signal(self, number: int) -> None:  # noqa: B027
        """Called in the launcher's signal handler, for a backend whose ``start`` blocks."""
