"""An attempt under way, and what its outcome means in the light of all that happened to it."""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_qdaq.outcomes import Reason
from lightning_qdaq.store.events import Cause, Outcome
from lightning_qdaq.store.record import Record
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.scheduling.health import SlotKey

# An interruption uses no retry. After so many in a row with no new report, the trial is to blame.
_MAX_INTERRUPTIONS = 5
_LEAST_FREE_BYTES = 2**16


@dataclass
class ActiveAttempt:
    """An attempt under way.

    Attributes:
        forced: Whether it was last told to stop at once; ``None`` if it was not told to stop.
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


@dataclass
class _Interruptions:
    """How often in a row a trial was interrupted, and the longest that its history has been."""

    count: int = 0
    reports: int = 0


class OutcomeJudge:
    """Decides which outcome is recorded for an attempt, given the one that its runner reported.

    Args:
        needs_number: Whether a trial must return its score, as under a search with no monitor.
    """

    def __init__(self, *, needs_number: bool) -> None:
        self._needs_number = needs_number
        self._interruptions: dict[str, _Interruptions] = {}

    def judge(self, attempt: ActiveAttempt, outcome: Outcome, *, signalled: bool) -> Outcome:
        """Return the outcome to record. ``signalled`` says that the launcher was told to stop."""
        if outcome.status == "completed" and self._needs_number and outcome.score is None:
            error = "A search needs a score: return a number, or set monitor."
            return Outcome("failed", error=error)
        if outcome.status in ("completed", "pruned"):
            return outcome
        if attempt.record.mark == "cancelled":
            return Outcome("cancelled")
        # Pre-emption signals every process, and a trial may die of that in any manner.
        if signalled and outcome.status == "failed":
            return Outcome("interrupted")
        if attempt.cause:
            outcome = _with_cause(outcome, attempt.cause)
        was_told_to_stop = signalled or attempt.forced is not None
        if outcome.status == "interrupted" and not was_told_to_stop:
            return self._fail_if_stuck(attempt, outcome)
        return outcome

    def _fail_if_stuck(self, attempt: ActiveAttempt, interruption: Outcome) -> Outcome:
        streak = self._interruptions.setdefault(attempt.trial.id, _Interruptions())
        if attempt.record.length > streak.reports:
            streak.count = 0
            streak.reports = attempt.record.length
        streak.count += 1
        if streak.count < _MAX_INTERRUPTIONS:
            return interruption
        why = f"It was interrupted {streak.count} times in a row, with no new report."
        error = f"{interruption.error} {why}" if interruption.error else why
        return replace(interruption, status="failed", error=error)


def _with_cause(outcome: Outcome, cause: Cause) -> Outcome:
    """Return the outcome of an attempt that had announced why it would fail."""
    if cause.reason is not Reason.HOPELESS:
        return Outcome("interrupted", error=cause.text, reason=cause.reason)
    if cause.text in (outcome.error or ""):
        return replace(outcome, reason=cause.reason)
    return replace(outcome, error=f"{cause.text}\n\n{outcome.error}", reason=cause.reason)


def is_disk_full(folder: Path) -> bool:
    """Return whether the disk is full. A trial that failed of that may not have said so."""
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.total > 0 and usage.free < _LEAST_FREE_BYTES  # Some mounts report no size.
    return False
