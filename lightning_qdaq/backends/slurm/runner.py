"""The launcher's side: a job for each attempt, and what their ends mean for the sweep."""

from __future__ import annotations

import itertools
import signal
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_qdaq.backends.base import Lane, LaneRequest, Listener, Runner, deliver
from lightning_qdaq.backends.slurm.endings import EndCause, JobEnd
from lightning_qdaq.backends.slurm.fleet import Fleet, unconfirmed
from lightning_qdaq.backends.slurm.job import SlurmJob
from lightning_qdaq.backends.slurm.payload import Payload, prepare
from lightning_qdaq.backends.slurm.requests import Requests
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.errors import ArgumentError, QdaqError, warn
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.runtime.messages import Assignment, Setup
from lightning_qdaq.store import paths, program_files
from lightning_qdaq.store.events import Cause, Notice, Outcome, Report, Running
from lightning_qdaq.store.exchange.jobs import JobFolder, VerdictOrder
from lightning_qdaq.store.folder import read_state
from lightning_qdaq.store.journal import unwritable
from lightning_qdaq.text import counted, printable

_LINES = "\n"
_MOST_TIMEOUTS_WITHOUT_PROGRESS = 2  # In a row. One may be the fault of a slow node.
_CANCEL_SECONDS = 20.0
_EXIT_SECONDS = 3.0  # A job that has told its outcome is out of the queue a moment later.


@dataclass(eq=False)
class _Submission:
    """An attempt and its job.

    Attributes:
        saved: The trial's checkpoints at its start.
        reports: How long the trial's history has become.
    """

    job: SlurmJob
    assignment: Assignment
    saved: set[tuple[Path, int]]
    reports: int = 0
    place: Running | None = None


class SlurmRunner(Runner):
    def __init__(self, setup: Setup, slots: Sequence[Slot], requests: Requests, out: Path) -> None:
        self._setup, self._requests, self._out = setup, requests, out
        self._numbers = itertools.count()
        self._lanes = [Lane(next(self._numbers), slot.devices) for slot in slots]
        self._attempts: dict[int, _Submission] = {}
        self._fleet = Fleet(out)
        self._recorded: set[SlurmJob] = set()  # The journal has their end, or no use for it.
        self._furthest: dict[str, int] = {}
        self._timeouts_without_progress: Counter[str] = Counter()
        self._unfit_nodes: set[str] = set()
        self._has_run = False
        self._fault: QdaqError | None = None
        self._signal: int | None = None
        if self._fleet.jobs:
            self._end_needless_jobs()

    def take(self, request: LaneRequest) -> Lane | None:
        # A slot is a request and no GPU, so there is none to avoid.
        if self._fault or len(self._attempts) >= len(self._lanes):
            return None
        return next(lane for lane in self._lanes if lane.index not in self._attempts)

    def start(self, lane: Lane, assignment: Assignment, listener: Listener) -> None:
        folder = JobFolder.of(self._out, assignment.dir, assignment.attempt)
        known = (job for job in self._fleet.jobs if job.folder.path == folder.path)
        job = next(known, None) or self._new_job(folder, assignment)
        self._recorded.discard(job)
        self._attempts[lane.index] = _Submission(job, assignment, _saved(assignment.dir))
        furthest = self._furthest.get(assignment.id, 0)
        self._furthest[assignment.id] = max(furthest, len(assignment.marks))

    def wait(self, timeout: float, listener: Listener) -> None:
        if self._is_hung_up:
            raise QdaqError(
                "The terminal was closed. The jobs go on, and the same call takes them up."
            )
        if self._fault and not self._attempts:  # Jobs that were accepted have run to their end.
            raise self._fault
        try:
            self._fleet.step()
        except OSError as error:
            raise QdaqError(f"Cannot talk to SLURM: {error}. The jobs go on.") from error
        refusal = self._fleet.refusal
        if refusal and not self._fault:
            self._fault = ArgumentError(f"sbatch refused a job:\n{printable(refusal, keep=_LINES)}")
        lanes = len(self._attempts)
        for lane, attempt in list(self._attempts.items()):
            self._pass_on(lane, attempt, listener)
        self._discard_gone()
        if len(self._attempts) == lanes:
            time.sleep(timeout)

    def rest(self) -> None:
        """Do nothing: a job holds its GPUs only while it runs."""

    def stop(self, lane: int, *, force: bool) -> None:
        if not self._is_hung_up:
            self._attempts[lane].job.stop(force=force)

    def close(self) -> None:
        """Wait for the jobs that were told to stop. Others outlive a launcher that has failed."""
        with closing(self._fleet) as fleet:
            for job in fleet.jobs:
                if job.is_due or (self._signal and not self._is_hung_up and not job.ending):
                    job.stop(force=False)
                job.hear()
            stopped = [job for job in fleet.jobs if job.is_stopped and not job.said]
            leaving = [job for job in fleet.jobs if job.ending]
            for jobs, seconds in ((stopped, _CANCEL_SECONDS), (leaving, _EXIT_SECONDS)):
                fleet.wait_until_gone(jobs, seconds)
            self._discard_gone()
            left = [job for job in stopped if not (job.is_gone or job.said)]
            if left:
                warn(unconfirmed(left, fleet.silence))
            taken = [attempt.job for attempt in self._attempts.values()]
            others = [j for j in fleet.jobs if not (j.ending or j.is_stopped or j in taken)]
            if others:
                warn(
                    f"{counted(len(others), 'job')} of an earlier call had no part in this one, "
                    f"and will go on. `qdaq stop --now` ends the jobs of {self._out}."
                )

    def obstacles(self) -> list[str]:
        rows = (a.job.row for a in self._attempts.values() if not a.job.has_begun)
        reasons = Counter(r.reason for r in rows if r and r.is_waiting and r.reason != "None")
        return [f"queued in SLURM ({why}): {counted(n, 'job')}" for why, n in reasons.items()]

    def use(self, devices: object) -> list[Slot]:
        slots = self._requests.slots(devices)
        if isinstance(slots, str):
            raise ArgumentError("Say how many jobs: 0,1,2 is three at a time, of one GPU each.")
        others = sorted(self._lanes, key=lambda lane: lane.index not in self._attempts)
        self._lanes = []
        for slot in slots:
            known = next((lane for lane in others if lane.slot == slot.devices), None)
            if known:
                others.remove(known)
            self._lanes.append(known or Lane(next(self._numbers), slot.devices))
        return slots

    def is_retired(self, lane: int) -> bool:
        return all(each.index != lane for each in self._lanes)

    def on_signal(self, number: int) -> None:
        self._signal = self._signal or number

    @property
    def _is_hung_up(self) -> bool:
        """A dropped connection to the login node is no wish to give up places in the queue."""
        return self._signal == signal.SIGHUP

    def _end_needless_jobs(self) -> None:
        """End the jobs whose attempt the journal has closed, or whose trial has started afresh."""
        awaited = {
            JobFolder.of(self._out, record.trial.dir, len(record.attempts)).path
            for record in read_state(self._out).records.values()
            if record.status == "running" and record.mark != "cancelled"
        }
        for job in self._fleet.jobs:
            if job.folder.path not in awaited:
                job.stop(force=True)
                self._recorded.add(job)

    def _new_job(self, folder: JobFolder, assignment: Assignment) -> SlurmJob:
        payload = Payload(self._setup, assignment, self._requests.warning_signal)
        try:
            ticket, rest = prepare(folder, self._out, self._requests.name, payload)
        except OSError as error:
            raise unwritable(folder.path, error) from error
        threads = self._setup.rules.threads
        options = self._requests.arguments(assignment.slot, threads, self._unfit_nodes)
        job = SlurmJob(folder, ticket, ["sbatch", *options, *rest])
        self._fleet.jobs.append(job)
        return job

    def _pass_on(self, lane: int, attempt: _Submission, listener: Listener) -> None:
        job = attempt.job
        while self._fleet.notices:
            listener.on_progress(lane, Notice(printable(self._fleet.notices.pop(0), keep=_LINES)))
        place = job.place
        if place and place != attempt.place:
            listener.on_progress(lane, place)
            attempt.place = place
        progress, job.progress = job.progress, []
        for number, message in progress:
            if isinstance(message, Report):
                attempt.reports = max(attempt.reports, message.index + 1)
                message = replace(message, awaits_verdict=False) if job.said else message
            verdict = deliver(listener, lane, message)
            if verdict and (verdict.prune or number == progress[-1][0] or job.command):
                job.folder.orders.write([VerdictOrder(report=number, prune=verdict.prune)])
        self._has_run |= job.has_run
        if job.ending:
            del self._attempts[lane]
            listener.on_outcome(lane, self._judge(lane, attempt, job.ending, listener))
            self._recorded.add(job)

    def _judge(
        self, lane: int, attempt: _Submission, ending: JobEnd, listener: Listener
    ) -> Outcome:
        outcome, trial = ending.outcome, attempt.assignment.id
        if self._has_advanced(attempt):
            del self._timeouts_without_progress[trial]
        elif ending.cause is EndCause.TIME_LIMIT:
            self._timeouts_without_progress[trial] += 1
        if self._timeouts_without_progress[trial] >= _MOST_TIMEOUTS_WITHOUT_PROGRESS:
            del self._timeouts_without_progress[trial]
            error = (
                f"The trial made no progress in {_MOST_TIMEOUTS_WITHOUT_PROGRESS} jobs in a row. "
                f"{outcome.error} Raise slurm['time'], or save checkpoints more often and resume "
                "from them."
            )
            listener.on_progress(lane, Cause(Reason.HOPELESS, error))
            return Outcome("failed", error=error)
        if ending.cause is EndCause.UNFIT_NODE:
            return self._avoid_node(attempt.job, outcome)
        return outcome

    def _avoid_node(self, job: SlurmJob, outcome: Outcome) -> Outcome:
        """Go on without a node that could not start a trial, or end the sweep if none can."""
        has_another_begun = any(other.job.has_begun for other in self._attempts.values())
        has_another_got_further = self._has_run or (has_another_begun and not job.has_begun)
        if has_another_got_further and job.row and job.row.node:
            self._unfit_nodes.add(job.row.node)
            return replace(outcome, error=f"Later jobs avoid {job.row.node}. {outcome.error}")
        self._fault = self._fault or QdaqError(outcome.error)
        for other in self._attempts.values():
            if not other.job.has_begun:
                other.job.stop(force=False)
        return Outcome("interrupted")

    def _has_advanced(self, attempt: _Submission) -> bool:
        trial, saved = attempt.assignment.id, _saved(attempt.assignment.dir)
        furthest = self._furthest[trial]
        self._furthest[trial] = max(furthest, attempt.reports)
        # One that resumes from the same point again and again may report ever more.
        resumes = any(path.name == paths.LAST_CHECKPOINT for path, _ in attempt.saved)
        return saved != attempt.saved or (attempt.reports > furthest and not resumes)

    def _discard_gone(self) -> None:
        for job in [job for job in self._recorded if job.is_gone]:
            self._recorded.remove(job)
            self._fleet.jobs.remove(job)
            job.folder.discard()


def _saved(trial_folder: Path) -> set[tuple[Path, int]]:
    """Return each checkpoint, with its time of change."""
    with suppress(OSError):
        found = [*paths.checkpoints(trial_folder), *program_files.checkpoints(trial_folder)]
        return {(path, path.lstat().st_mtime_ns) for path in found}
    return set()
