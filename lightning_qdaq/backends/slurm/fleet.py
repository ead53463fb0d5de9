"""All of a folder's jobs, and all talk with SLURM's controller about them.

At most one ``sbatch``, one ``squeue`` and one ``scancel`` are under way, and none is waited for.
"""

from __future__ import annotations

import os
import re
import socket
import time
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from lightning_qdaq.backends.slurm import commands
from lightning_qdaq.backends.slurm.commands import Client, QueueRow, Reply
from lightning_qdaq.backends.slurm.endings import JobEnd
from lightning_qdaq.backends.slurm.job import SlurmJob
from lightning_qdaq.backends.slurm.limits import SubmitLimit, is_submit_limit
from lightning_qdaq.backends.slurm.polling import SHORTEST_PAUSE, PollSchedule
from lightning_qdaq.errors import QdaqError
from lightning_qdaq.store.events import Outcome
from lightning_qdaq.store.exchange.jobs import job_folders

_REVIEW_SECONDS = 5.0
_END_SECONDS = 60.0
# What sbatch says when the same request may succeed later. It may even have succeeded.
_PASSING = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were|in standby mode"
    r"|temporarily un(available|able)|[Cc]onnection (refused|failure|reset|timed out)"
    r"|Transport endpoint|Unexpected m(essage|issing socket)"
)


@dataclass(frozen=True)
class _Poll:
    """A call of ``squeue``.

    Attributes:
        had_begun: The jobs that it is about, and whether each had started when it was made.
        is_by_id: It lists no other jobs.
    """

    client: Client
    had_begun: dict[SlurmJob, bool]
    is_by_id: bool = False


class Fleet:
    """Submits, follows and cancels a folder's jobs. Call ``step`` a few times a second.

    Attributes:
        jobs: At first, those that earlier launchers have left.
        notices: What the user should be told, until someone takes it.
        refusal: What ``sbatch`` said when it refused a job. No more are submitted then.
        silence: What ``squeue`` said, if it failed when last asked.
        polls: How often it has ended.
    """

    def __init__(self, root: Path) -> None:
        self.jobs = [SlurmJob(folder, ticket) for folder, ticket in job_folders(root)]
        for job in self.jobs:
            if not job.belongs_to(root):
                job.disown()
        self.notices: list[str] = []
        self.refusal: str | None = None
        self.silence: str | None = None
        self.polls = 0
        self._sbatch: Client | None = None
        self._submitting: SlurmJob | None = None
        self._squeue: _Poll | None = None
        self._scancel: Client | None = None
        self._cancelled: set[str] = set()  # Since the last poll.
        self._deferred = False  # sbatch has failed since then.
        self._limit: SubmitLimit | None = None
        self._schedule = PollSchedule()

    def step(self) -> None:
        self._collect_replies()
        self._hear_jobs()
        self._submit()
        self._cancel()
        self._poll()

    def step_until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self.step()
            time.sleep(0.02)

    def wait_until_gone(self, jobs: Collection[SlurmJob], seconds: float) -> None:
        """Wait until the jobs have left the queue, or one more poll has failed."""
        polls = self.polls

        def is_over() -> bool:
            has_failed_again = self.silence is not None and self.polls > polls
            return has_failed_again or all(job.is_gone for job in jobs)

        self._schedule.finish(time.monotonic())
        self.step_until(is_over, seconds)

    def close(self) -> None:
        for client in (self._sbatch, self._squeue and self._squeue.client, self._scancel):
            if client:
                client.abandon()

    def _hurry(self, within: float = SHORTEST_PAUSE) -> None:
        is_in_trouble = self.silence is not None or self._deferred
        if not is_in_trouble:
            self._schedule.hurry(time.monotonic(), within)

    def _collect_replies(self) -> None:
        if self._sbatch and self._submitting:
            reply = self._sbatch.reply()
            if reply:
                self._hear_sbatch(self._submitting, reply)
                self._sbatch = self._submitting = None
        if self._squeue:
            reply = self._squeue.client.reply()
            if reply:
                self._hear_squeue(self._squeue, reply)
                self._squeue = None
        if self._scancel and self._scancel.reply():
            self._scancel = None
            self._hurry()

    def _hear_jobs(self) -> None:
        for job in self.jobs:
            if job.ending is None and time.monotonic() >= job.hear_at:
                said = job.said
                job.hear()
                if job.said is not said and job.ending is None:
                    self._hurry()

    def _submit(self) -> None:
        due = [job for job in self.jobs if job.is_due]
        if self.refusal:
            for job in due:
                job.stop(force=True)
        elif due and not (self._sbatch or self._deferred):
            self._sbatch = due[0].submit()
            self._submitting = due[0]

    def _hear_sbatch(self, job: SlurmJob, reply: Reply) -> None:
        job.read_receipt()
        if job.id is not None or reply.status == 0:
            if reply.error:
                self.notices.append(reply.error)
            self._limit = None
            self._hurry(3 * SHORTEST_PAUSE)
        elif is_submit_limit(reply.error):
            self._limit = self._limit or SubmitLimit(reply.error, time.monotonic())
            self._defer(reply.error)
        elif reply.status < 0 or _PASSING.search(reply.error):
            self._limit = None
            self._defer(reply.error)
        else:
            self.refusal = reply.error
            job.is_gone = True
            job.end(JobEnd(Outcome("interrupted")))

    def _defer(self, error: str) -> None:
        """Submit nothing until a poll has told whether the job is in the queue all the same."""
        self._deferred = True
        self._schedule.postpone(time.monotonic())
        self.notices.append(f"SLURM takes no job for now, so it will wait:\n{error}")

    def _cancel(self) -> None:
        now = time.monotonic()
        doomed = [job for job in self.jobs if job.cancel_at <= now and not job.is_gone]
        ids = {each for job in doomed for each in job.ids} - self._cancelled
        if ids and not self._scancel:
            self._cancelled |= ids
            self._scancel = Client(["scancel", "--quiet", *sorted(ids)])

    def _poll(self) -> None:
        if self._squeue or not self._schedule.is_due(time.monotonic()):
            return
        unsettled = [job for job in self.jobs if not (job.is_due or job.is_gone)]
        jobs = [job for job in unsettled if job is not self._submitting and job.read_receipt()]
        missing = [job for job in jobs if job.is_missing]
        if missing:
            client = commands.squeue(ids={str(job.id) for job in missing})
            self._squeue = _Poll(client, {job: job.has_begun for job in missing}, is_by_id=True)
        elif jobs:
            needs_all_users = self._limit is not None and self._limit.is_shared
            users = set() if needs_all_users else {job.ticket.user for job in jobs}
            self._squeue = _Poll(commands.squeue(users=users), {job: job.has_begun for job in jobs})

    def _hear_squeue(self, poll: _Poll, reply: Reply) -> None:
        self.polls += 1
        self._schedule.note_poll(time.monotonic())
        self._cancelled.clear()
        queue = commands.read_queue(reply)
        if queue is None:
            self.silence = reply.error
            self.notices.append(
                f"SLURM does not answer. The jobs go on, and the sweep waits:\n{reply.error}"
            )
            return
        self.silence = None
        by_name: dict[str, list[QueueRow]] = {}
        for row in queue:
            by_name.setdefault(row.name, []).append(row)
        for job, had_begun in poll.had_begun.items():
            self._see(job, by_name.get(job.ticket.name, []), had_begun)
        if any(job.is_missing for job in poll.had_begun):
            self._schedule.check_again()
        if self._deferred and not poll.is_by_id:
            self._deferred = False
            self._judge_limit(queue)

    def _judge_limit(self, queue: list[QueueRow]) -> None:
        if self._limit is None:
            return
        has_own_jobs = any(job.id and not job.is_gone for job in self.jobs)
        if self._limit.is_hopeless(queue, time.monotonic(), has_own_jobs=has_own_jobs):
            self.refusal = str(self._limit)

    def _see(self, job: SlurmJob, rows: list[QueueRow], had_begun: bool) -> None:
        job.see(rows, had_begun=had_begun)


class _Onlooker(Fleet):
    """For a machine that may have the folder, but belong to another cluster."""

    def _see(self, job: SlurmJob, rows: list[QueueRow], had_begun: bool) -> None:
        if rows or job.ticket.host == socket.gethostname():
            super()._see(job, rows, had_begun)
            job.hear()

    def _cancel(self) -> None:
        """Do nothing: looking changes nothing in the queue."""


def review(root: Path) -> None:
    """Ask the queue about jobs that have no launcher, and note in their folders what it says."""
    with closing(_Onlooker(root)) as fleet:

        def is_clear() -> bool:
            is_in_doubt = any(job.is_missing for job in fleet.jobs) and not fleet.silence
            return fleet.polls > 0 and not is_in_doubt

        fleet.jobs = [j for j in fleet.jobs if not j.ending and j.ticket.user == os.getuid()]
        if fleet.jobs and not commands.missing():
            fleet.step_until(is_clear, _REVIEW_SECONDS)


def end(root: Path, trials: Collection[str] | None) -> int:
    """End the jobs of these trials, or all, with no launcher. Return how many had not ended."""
    with closing(Fleet(root)) as fleet:
        fleet.jobs = jobs = [
            job
            for job in fleet.jobs
            if not job.is_gone and (trials is None or job.ticket.trial in trials)
        ]
        count = sum(job.ending is None and job.said is None for job in jobs)
        for job in jobs:
            job.stop(force=False)
        missing = commands.missing()
        if missing and not count:
            return 0
        if missing:
            raise QdaqError(unconfirmed(jobs, f"This machine has no {missing}."))
        fleet.wait_until_gone(jobs, _END_SECONDS)
        left = [job for job in jobs if not job.is_gone]
        if left:
            raise QdaqError(unconfirmed(left, fleet.silence))
    return count


def unconfirmed(jobs: Collection[SlurmJob], reason: str | None) -> str:
    ids = " ".join(job.id or job.ticket.name for job in jobs)
    return (
        f"SLURM has not confirmed the end of these jobs: {ids}. They have the order to stop, and "
        f"will run nothing more. scancel takes them out of the queue. {reason or ''}"
    ).rstrip()
