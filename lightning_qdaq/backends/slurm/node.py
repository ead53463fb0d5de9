"""Inside a job: the launcher's deputy, which runs one attempt under a supervisor."""

from __future__ import annotations

import os
import pickle
import signal
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from lightning_qdaq import __version__
from lightning_qdaq.backends.slurm.endings import explain, read_log
from lightning_qdaq.backends.slurm.payload import CLAIM, PAYLOAD, RESTARTED
from lightning_qdaq.backends.slurm.requests import gpus_of
from lightning_qdaq.devices.masks import MASK
from lightning_qdaq.errors import QdaqError
from lightning_qdaq.process.pool import SupervisorPool, start_method
from lightning_qdaq.runtime.messages import Assignment, Recorded, Setup, Stop, Verdict
from lightning_qdaq.store.events import Notice, Outcome, Report, Running
from lightning_qdaq.store.jobs import JobFolder, News, Ticket, pack
from lightning_qdaq.store.ownership import has_launcher
from lightning_qdaq.system.signals import STOP_SIGNALS, signal_name

_TURN_SECONDS = 0.25
_WRITE_SECONDS = 60.0  # For a filesystem that is full or away when the trial ends.


def main(path: str) -> int | str:
    """Return the job's exit status, or what it should die with."""
    folder, job = JobFolder(Path(path)), os.environ["SLURM_JOB_ID"]
    if (ticket := folder.ticket()) is None:
        return f"{path} is missing: the attempt is over, or this node lacks the sweep's folder."
    if ticket.version != __version__:
        return f"This node has lightning-qdaq {__version__}, and the launcher {ticket.version}."
    if any("stop" in order for order in folder.orders.read()) or not _claim(folder, job):
        print("The attempt is over, or another job's. The sweep submits a new job for the next.")
        return 0
    setup, assignment = pickle.loads((folder.path / PAYLOAD).read_bytes())
    (folder.path / PAYLOAD).unlink()
    try:
        outcome = _Deputy(folder, ticket, job, setup).run(assignment)
    except QdaqError as error:
        return str(error)
    return int(outcome.status in ("failed", "timeout"))


def _claim(folder: JobFolder, job: str) -> bool:
    """Whatever is submitted or requeued, an attempt runs once."""
    try:
        with open(folder.path / CLAIM, "x") as file:
            file.write(job)
    except FileExistsError:
        if (folder.path / CLAIM).read_text() in (job, ""):
            (folder.path / RESTARTED).touch()
        return False
    return True


class _Deputy:
    def __init__(self, folder: JobFolder, ticket: Ticket, job: str, setup: Setup) -> None:
        self._folder, self._ticket, self._job, self._setup = folder, ticket, job, setup
        self._told = 0
        self._signals: list[int] = []
        self._stop: Stop | None = None
        self._awaited: list[int] = []  # The numbers of the reports that lack their verdict.
        self._answered = 0  # The number of the last report that the launcher has answered.
        self._is_pruned = False

    def run(self, assignment: Assignment) -> Outcome:
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, frame: self._signals.append(number))
        self._tell(Running(job=self._job))
        assignment = replace(assignment, gpus=_given_gpus(gpus_of(assignment.slot)))
        if not os.path.isdir(cwd := self._setup.process.cwd):
            root = self._ticket.root
            self._tell(Notice(f"A node lacks the folder {cwd}, so its trials run in {root}."))
            self._setup = replace(self._setup, process=replace(self._setup.process, cwd=root))
        with closing(SupervisorPool(self._setup, start_method())) as pool:
            outcome = self._supervise(pool, assignment)
        if self._signals and outcome.status not in ("completed", "pruned"):
            # SLURM signals every process, and a trial may die of that in any manner.
            error = f"SLURM job {self._job} got {signal_name(self._signals[0])}."
            said, log = Outcome("interrupted", error=error), read_log(self._ticket.log)
            outcome = explain(self._job, None, log, said, has_run=True).outcome
        if self._stop and outcome.status not in ("completed", "pruned"):
            outcome = Outcome("interrupted")
        self._tell(outcome)  # Only now that nothing is left of the trial may the next one start.
        deadline = time.monotonic() + _WRITE_SECONDS
        while not self._folder.news.write() and self._folder.path.is_dir():
            if time.monotonic() > deadline:
                raise QdaqError(f"Cannot write the result in {self._folder.path}: {outcome}")
            time.sleep(1)
        return outcome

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
                self._tell(replace(message, job=self._job) if type(message) is Running else message)
                if isinstance(message, Report) and message.awaits_verdict:
                    self._awaited.append(self._told)
            self._folder.news.write()
            self._hear_orders()
            if (stop := self._stop or (Stop() if self._signals else None)) and stop != sent:
                pool.send(0, sent := stop)
            self._pass_verdicts(pool)

    def _pass_verdicts(self, pool: SupervisorPool) -> None:
        """Give the supervisor, which keeps the time, one verdict for each report."""
        if not self._awaited:
            return
        if self._is_pruned or not has_launcher(Path(self._ticket.root)):
            self._answered = self._told  # A trial does not idle on its GPU for a dead launcher.
        while self._awaited and self._awaited[0] <= self._answered:
            self._awaited.pop(0)
            pool.send(0, Verdict(self._is_pruned))

    def _hear_orders(self) -> None:
        for order in self._folder.orders.read():
            if "stop" in order:
                self._stop = Stop(order["force"] or bool(self._stop and self._stop.force))
                continue
            self._answered = max(self._answered, order["report"])
            if order["prune"]:
                self._is_pruned = True
        if not self._stop and _is_deleted(self._folder.path):
            self._stop = Stop()

    def _tell(self, news: News) -> None:
        self._told += 1
        self._folder.news.write([pack(news)])


def _is_deleted(path: Path) -> bool:
    """Not merely out of reach, as when a file server restarts."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _given_gpus(count: int) -> tuple[str, ...]:
    given = [gpu for gpu in os.environ.get(MASK, "").split(",") if gpu not in ("", "NoDevFiles")]
    if not given and (amd := os.environ.get("ROCR_VISIBLE_DEVICES")):
        given = [str(index) for index in range(amd.count(",") + 1)]  # HIP counts within those.
    if len(given) < count:
        raise QdaqError(
            f"The trial needs {count} GPU(s), but SLURM gave it {MASK}={','.join(given)}."
        )
    return tuple(given[:count])
