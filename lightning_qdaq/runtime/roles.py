"""What runs on a slot: a sweep's trial, a job of ``start``, or the ranks of ``launch``."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta

from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.runtime.values import as_number
from lightning_qdaq.snapshot.pickling import serialize
from lightning_qdaq.store.events import Outcome

Reporting = Callable[[Mapping[str, object]], None]


@dataclass(frozen=True)
class Role:
    """A trial: a rank per device, which sees only the slot's GPUs. The other roles vary it.

    Attributes:
        lasts: Whether it has a folder and a log of its own, from which a later call goes on.
        masks: Whether the GPUs outside the slot are hidden from it.
        has_trial: Whether ``current_trial()`` gives one.
        is_ranked: Whether what it reports or returns can be a score.
        group_timeout: How long its ranks wait for each other.
    """

    noun: str = "trial"
    lasts: bool = True
    masks: bool = True
    has_trial: bool = True
    is_ranked: bool = True
    group_timeout: timedelta = timedelta(minutes=30)

    def world_size(self, slot: Sequence[int | str]) -> int:
        return len(slot)

    def seed(self, seed: int, rank: int) -> int:
        return seed

    def variables(self, group: dict[str, object]) -> dict[str, object]:
        """Its environment variables, given those by which its ranks would find each other."""
        # For one rank too: else Lightning starts ranks by running the script again.
        loopback = "lo" if sys.platform == "linux" else "lo0"
        return group | {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback)}

    def completed(self, value: object, report: Reporting) -> Outcome:
        """The outcome of rank 0, whose function has returned ``value``."""
        if isinstance(value, Mapping):
            report(value)
        elif (score := as_number(value)) is not None:
            return Outcome("completed", score=float(score))
        elif value is not None:
            raise TrialFailure(
                f"The trial returned a {type(value).__name__}, which cannot be recorded. Return a "
                "number, a dict of metrics or nothing, and save anything else in trial.dir."
            )
        return Outcome("completed")

    def failed(self, outcome: Outcome, error: Exception) -> Outcome:
        return outcome


@dataclass(frozen=True)
class JobRole(Role):
    """One process that sees the GPUs that the caller sees, and writes to the terminal."""

    noun: str = "job"
    lasts: bool = False
    masks: bool = False

    def world_size(self, slot: Sequence[int | str]) -> int:
        return 1

    def variables(self, group: dict[str, object]) -> dict[str, object]:
        # The job picks its GPU by index, so CUDA must count as NVML does.
        return {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}


@dataclass(frozen=True)
class GroupRole(Role):
    """Plain ranks, each with a random state of its own, that hand back a value or an exception."""

    lasts: bool = False
    has_trial: bool = False

    def seed(self, seed: int, rank: int) -> int:
        return seed + rank

    def completed(self, value: object, report: Reporting) -> Outcome:
        try:
            return Outcome("completed", value=serialize(value))
        except Exception as error:
            message = f"The value that rank 0 returned cannot be pickled: {error}"
            raise TrialFailure(message) from error

    def failed(self, outcome: Outcome, error: Exception) -> Outcome:
        with suppress(Exception):  # The traceback alone will do.
            return replace(outcome, value=serialize(error))
        return outcome
