"""Why a job has ended, from what it said, what ``squeue`` says, and what SLURM wrote in its log."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from lightning_qdaq.backends.slurm.commands import QueueRow
from lightning_qdaq.store.events import Outcome
from lightning_qdaq.system.files import tail

# All that is left of the state once squeue has forgotten the job, and all that the job can see.
_TRACES = {
    "OUT_OF_MEMORY": r"oom[-_]kill|[Ee]xceeded (job |step )?memory limit",
    "TIMEOUT": r"\*\*\* JOB .* DUE TO TIME LIMIT",
    "PREEMPTED": r"\*\*\* JOB .* DUE TO PREEMPTION",
    "NODE_FAIL": r"\*\*\* JOB .* DUE TO NODE FAILURE",
    "REQUEUED": r"\*\*\* JOB .* DUE TO JOB REQUEUE",
    "CANCELLED": r"\*\*\* JOB .* CANCELLED AT \S+( DUE to SIGNAL \w+)? \*\*\*",
}
_INTERRUPTIONS = {
    "PREEMPTED": "was pre-empted",
    "REQUEUED": "was requeued",
    "NODE_FAIL": "lost its node, which has failed",
    "BOOT_FAIL": "lost its node, which did not boot",
}
_FAILURES = {
    "OUT_OF_MEMORY": "was killed for using more memory than it had asked for. Raise slurm['mem']",
    "CANCELLED": "was cancelled from outside the sweep, with scancel or by an administrator",
    "DEADLINE": "was ended because it could not meet its deadline",
}


class EndCause(Enum):
    TIME_LIMIT = auto()
    UNFIT_NODE = auto()


@dataclass(frozen=True)
class JobEnd:
    """``cause`` is set where the launcher has more to decide than the outcome says."""

    outcome: Outcome
    cause: EndCause | None = None


def read_log(path: str | Path) -> str:
    return tail(Path(path), 4000).strip()


def explain(
    job: str, row: QueueRow | None, log: str, said: Outcome | None, *, has_run: bool
) -> JobEnd:
    """Explain the end of a job that the sweep did not stop, and whose trial did not succeed.

    Args:
        row: ``None`` if the queue does not know the job, or was not asked.
        said: The outcome that the job wrote, if it could.
        has_run: Whether it got as far as starting the trial's process.
    """
    traced = next((state for state, trace in _TRACES.items() if re.search(trace, log)), None)
    state = row.state if row else None
    if traced == "OUT_OF_MEMORY" or state in (None, "COMPLETED", "FAILED", "REQUEUED", "REVOKED"):
        state = traced or state
    who = f"SLURM job {job}"
    if state in _FAILURES:
        # The trial's error would only be about the signal.
        return JobEnd(Outcome("failed", error=f"{who} {_FAILURES[state]}."))
    if state == "TIMEOUT":
        error = f"{who} reached its time limit{f' of {row.limit}' if row else ''}."
        return JobEnd(Outcome("interrupted", error=error), EndCause.TIME_LIMIT)
    if state in _INTERRUPTIONS:
        return JobEnd(Outcome("interrupted", error=f"{who} {_INTERRUPTIONS[state]}."))
    if said:
        return JobEnd(said)
    if row is None:
        return JobEnd(Outcome("interrupted", error=f"{who} has left the queue without a result."))
    if has_run:
        error = f"{log}\n{who} died on {row.node} before its trial had ended ({row.reason})."
        return JobEnd(Outcome("failed", error=error.lstrip()))
    if log and "\n" not in log:  # The script's first line, and no complaint.
        return JobEnd(Outcome("interrupted", error=f"{who} died on {row.node} as it started."))
    if log:
        error = (
            f"{who} could not start a trial on the node {row.node}. Every node needs the "
            f"launcher's Python environment, under the same path. The job's output:\n{log}"
        )
    else:
        error = (
            f"{who} wrote nothing ({row.reason}), so the node {row.node} cannot see and write the "
            "sweep's folder. Pass an out on a filesystem that all nodes share, under the same path."
        )
    return JobEnd(Outcome("interrupted", error=error), EndCause.UNFIT_NODE)
