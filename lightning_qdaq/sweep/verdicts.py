"""What an attempt's outcome means, in the light of what else has happened to it."""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_qdaq.outcomes import Reason
from lightning_qdaq.store.events import Cause, Outcome
from lightning_qdaq.store.record import Record
from lightning_qdaq.sweep.health import SlotKey
from lightning_qdaq.sweep.space import TrialSpec

# How often in a row a trial may be interrupted with no progress, which costs no retry, before it is
# taken for the cause.
_MAX_LOSSES = 5
_LEAST_FREE_BYTES = 2**16


@dataclass
class Running:
    """An attempt under way.

    Attributes:
        forced: How it was last told to stop; ``None`` if it was not.
        had_company: Whether another trial has shared its GPU.
        cause: What it has said of its coming failure.
    """

    trial: TrialSpec
    record: Record
    slot: SlotKey
    forced: bool | None = None
    had_company: bool = False
    cause: Cause | None = None

    def is_caused_by(self, reason: Reason) -> bool:
        return self.cause is not None and self.cause.reason is reason


class Verdicts:
    def __init__(self, *, needs_number: bool) -> None:
        self._needs_number = needs_number
        self._losses: dict[str, tuple[int, int]] = {}  # How many, and the history's length then.

    def judge(self, running: Running, outcome: Outcome, *, signalled: bool) -> Outcome:
        """The outcome to record. ``signalled`` says whether the launcher was told to stop."""
        if outcome.status in ("completed", "pruned"):
            if self._needs_number and outcome.status == "completed" and outcome.score is None:
                error = "A search needs a score: return a number, or set monitor."
                return Outcome("failed", error=error)
            return outcome
        if running.record.mark == "cancelled":
            return Outcome("cancelled")
        # Pre-emption signals every process, and a trial may die of that in any manner.
        if signalled and outcome.status == "failed":
            return Outcome("interrupted")
        if running.cause and running.cause.reason is not Reason.HOPELESS:
            outcome = Outcome("interrupted", error=running.cause.text)
        elif running.cause and running.cause.text not in (outcome.error or ""):
            outcome = replace(outcome, error=f"{running.cause.text}\n\n{outcome.error}")
        if outcome.status == "interrupted" and running.forced is None and not signalled:
            count, length = self._losses.get(running.trial.id, (0, 0))
            count = 1 if running.record.length > length else count + 1
            self._losses[running.trial.id] = count, max(length, running.record.length)
            if count >= _MAX_LOSSES:
                why = f"It was interrupted {count} times in a row, with no new report."
                return replace(
                    outcome, status="failed", error=f"{outcome.error or ''} {why}".strip()
                )
        return outcome


def is_disk_full(folder: Path) -> bool:
    """A trial that has failed on a full disk may not have been able to say so."""
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.total > 0 and usage.free < _LEAST_FREE_BYTES  # Some mounts report no size.
    return False
