"""Tell a limit on submitted jobs that will lift from one that never will."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from lightning_qdaq.backends.slurm.commands import QueueRow

_LIMIT = re.compile(r"(Max|Grp)Submit")
_SHARED_LIMIT = re.compile(r"GrpSubmit|SubmitJobs?PerAc")
# A job may leave the queue between a refusal and the look at it.
_MOST_FUTILE_TRIES = 3
_SHARED_PATIENCE_SECONDS = 3600.0


def is_submit_limit(error: str) -> bool:
    return bool(_LIMIT.search(error))


class SubmitLimit:
    """A limit that ``sbatch`` keeps naming. It lifts only when a job that counts towards it ends.

    Attributes:
        is_shared: Other users' jobs count too.
    """

    def __init__(self, error: str, now: float) -> None:
        self.is_shared = bool(_SHARED_LIMIT.search(error))
        self._error = error
        self._futile_tries = 0
        self._last_own_job = now

    def is_hopeless(self, queue: Sequence[QueueRow], now: float, *, has_own_jobs: bool) -> bool:
        """Judge by the jobs in the queue after one more refusal."""
        launchers_job = os.environ.get("SLURM_JOB_ID")  # It will not end while the sweep waits.
        may_lift = any(not row.has_ended and row.id != launchers_job for row in queue)
        self._futile_tries = 0 if may_lift else self._futile_tries + 1
        if has_own_jobs:
            self._last_own_job = now
        # There is no telling whether the others' jobs are those that count.
        is_overdue = self.is_shared and now - self._last_own_job > _SHARED_PATIENCE_SECONDS
        return is_overdue or self._futile_tries >= _MOST_FUTILE_TRIES

    def __str__(self) -> str:
        return (
            f"{self._error}\nNo job in the queue is making room, so the sweep does not wait. Often "
            "the account is missing or may not submit: check slurm['account'] and slurm['qos']."
        )
