"""What a strategy is: it decides which trials run, and leaves the rest to the ``Agenda``."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from lightning_qdaq.store.events import Dropped, Proposal, RanAhead
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.text import counted


@dataclass(frozen=True, slots=True)
class Define:
    """These trials belong to the results, as pending ones until they are run."""

    trials: Sequence[TrialSpec]


@dataclass(frozen=True, slots=True)
class Run:
    """These trials run in this order, except for those that the folder holds already.

    Attributes:
        keeps_pruned: Whether one that was pruned stays so. Otherwise it goes on.
    """

    trials: Sequence[TrialSpec]
    keeps_pruned: bool = False


Decision = Define | Run | Dropped | Proposal | RanAhead


@dataclass(frozen=True, slots=True)
class Savings:
    """What did not have to run. Those of several contests add up, and print as a sentence.

    Attributes:
        dropped: How many of the ``rows``.
        saved: How many of the ``planned`` trials.
        cut_short: How many contests ``max_trials`` has ended.
    """

    rows: int = 0
    dropped: int = 0
    planned: int = 0
    saved: int = 0
    pruned: int = 0
    cut_short: int = 0

    def __add__(self, other: Savings) -> Savings:
        return Savings(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        sentences = []
        if self.dropped:
            gains = []
            if self.saved:
                share = self.saved / self.planned
                gains.append(f"saved {self.saved:,} of {self.planned:,} trials ({share:.0%})")
            if self.pruned:
                gains.append(f"ended {counted(self.pruned, 'trial')} early")
            sentences.append(
                f"Dropped {self.dropped:,} of {counted(self.rows, 'configuration')}, which "
                f"{' and '.join(gains) or 'saved no trial'}."
            )
        if self.cut_short:
            sentences.append("It has reached max_trials; a call with a higher limit goes on.")
        return " ".join(sentences)


class Strategy(abc.ABC):
    """Decides which trials run. It reads the sweep's state, and writes nothing.

    Retries are not its concern.
    """

    @abc.abstractmethod
    def decide(self) -> list[Decision]:
        """Return what follows from the trials that have finished so far.

        It is called at the start and after every change, again and again until it returns nothing.
        By each call, the earlier decisions have been recorded.
        """

    def finished(self, trial: TrialSpec) -> None:  # noqa: B027
        """Note that ``trial`` has ended and has no retry left, or that the folder held it already.

        That may be a trial that someone cancelled before it was asked for. If someone lets a trial
        run again, this is called again.
        """

    @property
    def remaining(self) -> int:
        """The most trials that it may still ask for."""
        return 0

    def can_fill_lane(self) -> bool:
        """Return whether it has a use for a lane that would idle. It is asked at every tick."""
        return False

    def fill_lane(self) -> list[Decision]:
        """Return a use for a lane that is free now: a proposal, or a trial that is not due yet."""
        return []

    def should_prune(self, trial: TrialSpec) -> bool:
        """Return whether to end a running trial, which has just reported the monitor."""
        return False

    def foreseeable(self) -> list[TrialSpec]:
        """Return the trials that it may yet ask for."""
        return []

    def savings(self) -> Savings:
        return Savings()
