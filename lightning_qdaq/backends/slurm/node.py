"""Inside a job: the launcher's deputy, which runs one attempt under a supervisor."""

from __future__ import annotations

import os
import pickle
import signal
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from lightning_qdaq.backends.build import build_mismatch, describe_build
from lightning_qdaq.backends.slurm.endings import explain, read_log
from lightning_qdaq.backends.slurm.payload import CLAIM, PAYLOAD, RESTARTED, Payload
from lightning_qdaq.backends.slurm.polling import file_pause
from lightning_qdaq.backends.slurm.requests import gpus_of
from lightning_qdaq.devices.masks import MASK
from lightning_qdaq.errors import QdaqError
from lightning_qdaq.process.pool import SupervisorPool, start_method
from lightning_qdaq.runtime.messages import Assignment, PruneVerdict, Recorded, Stop
from lightning_qdaq.store.events import Doubt, Notice, Outcome, Progress, Report, Running
from lightning_qdaq.store.exchange.jobs import JobFolder, StopOrder, Ticket
from lightning_qdaq.store.ownership import has_launcher
from lightning_qdaq.system.files import read_patiently
from lightning_qdaq.system.signals import STOP_SIGNALS, signal_name

_TURN_SECONDS = 0.25
_WRITE_SECONDS = 60.0  # For a filesystem that is full or away when the trial ends.
_MISSING_SECONDS = 3.0  # NFS can deny a folder for a moment.
_WARNED = (
    "The trial ended after SLURM had warned it of the time limit. If it stopped early for that, "
    "its score is that of a part of its training. To have it go on in a new job, let it exit with "
    "an error after the signal."
)


def main(path: str) -> int | str:
    """Return the job's exit status, or what it should die with."""
    folder, job = JobFolder(Path(path)), os.environ["SLURM_JOB_ID"]
    ticket = folder.ticket()
    if ticket is None:
        return f"{path} is missing: the attempt is over, or this node lacks the sweep's folder."
    if ticket.version != describe_build():
        return build_mismatch("This node", describe_build(), ticket.version)
    is_stopped = any(isinstance(order, StopOrder) for order in folder.orders.read())
    if is_stopped or not _claim(folder, job):
        print("The attempt is over, or another job's. The sweep submits a new job for the next.")
        return 0
    payload = pickle.loads(read_patiently(folder.path / PAYLOAD))
    with suppress(OSError):
        (folder.path / PAYLOAD).unlink()
    try:
        outcome = _Deputy(folder, ticket, job, payload).run()
    except QdaqError as error:
        return str(error)
    return int(outcome.status in ("failed", "timeout"))


def _claim(folder: JobFolder, job: str) -> bool:
    """Make the attempt this job's. Whatever is submitted or requeued, an attempt runs once."""
    try:
        with open(folder.path / CLAIM, "x") as file:
            file.write(job)
    except FileExistsError:
        if (folder.path / CLAIM).read_text() in (job, ""):
            (folder.path / RESTARTED).touch()
        return False
    return True


class _Deputy:
    def __init__(self, folder: JobFolder, ticket: Ticket, job: str, payload: Payload) -> None:
        self._folder, self._ticket, self._job, self._payload = folder, ticket, job, payload
        self._told = 0
        self._first_rank: int | None = None  # Its pid.
        self._signals: list[int] = []
        self._is_signalled_to_stop = False
        self._stop: Stop | None = None
        self._awaited: list[int] = []  # The numbers of the reports that lack their verdict.
        self._answered = 0  # The number of the last report that the launcher has answered.
        self._is_pruned = False
        self._last_order = self._next_orders = time.monotonic()
        self._missing_since: float | None = None

    def run(self) -> Outcome:
        setup, assignment = self._payload.setup, self._payload.assignment
        for number in {*STOP_SIGNALS, self._payload.warning_signal or signal.SIGTERM}:
            signal.signal(number, self._on_signal)
        self._tell(Running(job=self._job))
        assignment = replace(assignment, gpus=_given_gpus(gpus_of(assignment.slot)))
        if not os.path.isdir(setup.process.cwd):
            cwd, root = setup.process.cwd, self._ticket.root
            self._tell(Notice(f"A node lacks the folder {cwd}, so its trials run in {root}."))
            setup = replace(setup, process=replace(setup.process, cwd=root))
        with closing(SupervisorPool(setup, start_method())) as pool:
            outcome = self._supervise(pool, assignment)
        if outcome.status == "completed" and self._payload.warning_signal in self._signals:
            self._tell(Doubt(_WARNED))
        if outcome.status not in ("completed", "pruned"):
            outcome = self._excuse(outcome)
        self._tell(outcome)  # Only now that nothing is left of the trial may the next one start.
        deadline = time.monotonic() + _WRITE_SECONDS
        while not self._folder.news.write() and not self._is_folder_deleted():
            if time.monotonic() > deadline:
                raise QdaqError(f"Cannot write the result in {self._folder.path}: {outcome}")
            time.sleep(1)
        return outcome

    def _excuse(self, outcome: Outcome) -> Outcome:
        """Return an interruption, if the trial's failure may be a stop's or a signal's doing."""
        if self._stop:
            return Outcome("interrupted")
        if not self._signals:
            return outcome
        # SLURM signals every process, and a trial may die of that in any manner.
        error = f"SLURM job {self._job} got {signal_name(self._signals[0])}."
        said = Outcome("interrupted", error=error)
        return explain(self._job, None, read_log(self._ticket.log), said, has_run=True).outcome

    def _on_signal(self, number: int, frame: object) -> None:
        self._signals.append(number)
        if number == self._payload.warning_signal and self._first_rank:
            is_program = not self._payload.setup.needs_torch
            _signal_users_code(self._first_rank, number, is_program=is_program)
        else:
            self._is_signalled_to_stop = True

    def _supervise(self, pool: SupervisorPool, assignment: Assignment) -> Outcome:
        while not pool.ready:
            self._hear_orders()
            if self._stop or self._signals:
                return Outcome("interrupted")
            pool.poll(_TURN_SECONDS)
        pool.start(0, assignment)
        sent = None
        while True:
            for _, message in pool.poll(_TURN_SECONDS / (5 if self._awaited else 1)):
                if isinstance(message, Outcome):
                    pool.send(0, Recorded())
                    return message
                self._pass_on(message)
            self._folder.news.write()
            self._hear_orders()
            stop = self._stop or (Stop() if self._is_signalled_to_stop else None)
            if stop and stop != sent:
                pool.send(0, stop)
                sent = stop
            self._pass_verdicts(pool)

    def _pass_on(self, message: Progress) -> None:
        if isinstance(message, Running):
            self._first_rank = message.pid
            message = replace(message, job=self._job)
        self._tell(message)
        if isinstance(message, Report) and message.awaits_verdict:
            self._awaited.append(self._told)

    def _pass_verdicts(self, pool: SupervisorPool) -> None:
        """Give the supervisor, which keeps the time, one verdict for each report."""
        if not self._awaited:
            return
        if self._is_pruned or not has_launcher(Path(self._ticket.root)):
            self._answered = self._told  # A trial does not idle on its GPU for a dead launcher.
        while self._awaited and self._awaited[0] <= self._answered:
            self._awaited.pop(0)
            pool.send(0, PruneVerdict(self._is_pruned))

    def _hear_orders(self) -> None:
        now = time.monotonic()
        if now < self._next_orders and not self._awaited:
            return
        for order in self._folder.orders.read():
            self._last_order = now
            if isinstance(order, StopOrder):
                self._stop = Stop(order.force or bool(self._stop and self._stop.force))
            else:
                self._answered = max(self._answered, order.report)
                self._is_pruned = self._is_pruned or order.prune
        self._next_orders = now + file_pause(now - self._last_order)
        if not self._stop and self._is_folder_deleted():
            self._stop = Stop()

    def _is_folder_deleted(self) -> bool:
        """Whether the job's folder is gone, and not just out of reach for a while."""
        try:
            self._folder.path.stat()
        except FileNotFoundError:
            self._missing_since = self._missing_since or time.monotonic()
            return time.monotonic() - self._missing_since >= _MISSING_SECONDS
        except OSError:
            return False
        self._missing_since = None
        return False

    def _tell(self, news: Progress | Outcome) -> None:
        self._told += 1
        self._folder.tell(news)


def _signal_users_code(first_rank: int, number: int, *, is_program: bool) -> None:
    """Signal each rank of a function, or each program that the ranks of a ``Command`` run."""
    with suppress(psutil.Error):
        supervisor = psutil.Process(first_rank).parent()
        # The supervisor also adopts orphans. A rank leads a process group.
        children = supervisor.children() if supervisor else []
        for rank in children:
            with suppress(psutil.Error, OSError):
                if os.getpgid(rank.pid) == rank.pid:
                    receivers = rank.children() if is_program else [rank]
                    for process in receivers:
                        process.send_signal(number)


def _given_gpus(count: int) -> tuple[str, ...]:
    given = [gpu for gpu in os.environ.get(MASK, "").split(",") if gpu not in ("", "NoDevFiles")]
    amd = os.environ.get("ROCR_VISIBLE_DEVICES")
    if amd and not given:
        given = [str(index) for index in range(amd.count(",") + 1)]  # HIP counts within those.
    if len(given) < count:
        raise QdaqError(
            f"The trial needs {count} GPU(s), but SLURM gave it {MASK}={','.join(given)}."
        )
    return tuple(given[:count])
