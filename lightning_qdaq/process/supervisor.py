"""The supervisor of one lane: it runs one trial after another, and leaves nothing of any behind.

It is the parent of the trial's ranks, and adopts their orphans. It holds the trial's GPU locks
until the last of them is gone, also when the launcher has been killed, and then frees them. It
never waits for the launcher, so a suspended one holds up no trial.
"""

from __future__ import annotations

import math
import os
import signal
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from subprocess import Popen

from lightning_qdaq.devices import nvml
from lightning_qdaq.devices.hold import RENEW_SECONDS, Hold
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.process import rank
from lightning_qdaq.process.children import Children, fork, spawn
from lightning_qdaq.process.deadlines import Deadlines, SuspensionMeter
from lightning_qdaq.process.inheritance import Inheritance
from lightning_qdaq.process.meter import Meter
from lightning_qdaq.process.verdicts import VerdictTimer
from lightning_qdaq.process.workers import SnapshotService
from lightning_qdaq.runtime.environment import Place, reserve_port
from lightning_qdaq.runtime.messages import (
    Assignment,
    Measured,
    PruneVerdict,
    Ready,
    Recorded,
    Setup,
    Started,
    Stop,
)
from lightning_qdaq.store.events import Notice, Outcome, PeakMemory, Progress, Report, Running
from lightning_qdaq.store.exchange import handover
from lightning_qdaq.system.channel import Channel, HasFileno, private_folder, readable
from lightning_qdaq.system.locks import LockFile
from lightning_qdaq.system.signals import STACK_SIGNAL, STOP_SIGNALS, Termination, describe_death

EXIT_GRACE_VARIABLE = "QDAQ_EXIT_GRACE"
_STACK_SECONDS = 0.2  # For writing the stacks, before SIGTERM changes them.
# A scheduler signals the launcher and the trials in any order. Hold back the news of a signalled
# trial for so long, or pre-emption would count as a failure.
_PREEMPTION_SECONDS = 1.0
_SLOW_EXIT = (
    "A trial's threads or exit handlers were still running {seconds:g} s after its function had "
    f"ended, so they were killed. {EXIT_GRACE_VARIABLE} gives them more time."
)


def exit_grace() -> float:
    """Return the seconds that a trial's threads and exit handlers get."""
    return float(os.environ.get(EXIT_GRACE_VARIABLE, 30))


def serve(launcher: Channel, setup: Setup, inheritance: Inheritance | None) -> None:
    """Run the launcher's assignments until it is gone.

    Args:
        inheritance: What the ranks take over as forks, or ``None`` to start each afresh.
    """
    snapshots = SnapshotService(setup.task)
    supervisor = _Supervisor(launcher, setup, inheritance, snapshots, Children(), reserve_port())
    if setup.guard:
        with suppress(FileNotFoundError):  # The sweep's folder is gone, and its launcher says so.
            guard = LockFile(os.open(setup.guard, os.O_RDWR | os.O_CREAT, 0o666))
            guard.try_lock_if_supported(shared=True)
    launcher.post(Ready(os.getpid()))
    last: _Attempt | None = None
    with suppress(EOFError):
        while True:
            message = launcher.receive()
            if isinstance(message, Recorded):
                last = None
            elif isinstance(message, Assignment):
                last = _Attempt(supervisor, message)
                last.run()
    if last and last.outcome:
        handover.save(last.assignment.dir, last.assignment.attempt, last.progress, last.outcome)


@dataclass(frozen=True)
class _Supervisor:
    launcher: Channel
    setup: Setup
    inheritance: Inheritance | None
    snapshots: SnapshotService
    children: Children
    port: socket.socket


@dataclass
class _Rank:
    name: str
    pid: int
    channel: Channel
    process: Popen[bytes] | None = None
    outcome: Outcome | None = None
    alive: bool = True


class _Attempt:
    def __init__(self, supervisor: _Supervisor, assignment: Assignment) -> None:
        self.assignment = assignment
        self.progress: list[Progress] = []
        self.outcome: Outcome | None = None  # Set by the first reason to end, or at the very end.
        self._supervisor = supervisor
        self._ranks: list[_Rank] = []
        self._termination = Termination(self._signal)
        self._terminate_at = math.inf  # After a time-out, when the stacks have been written.
        self._exit_deadline = math.inf
        self._stop_requested = False
        self._killed = False
        self._hold: Hold | None = None
        self._deadlines = Deadlines(supervisor.setup.rules, assignment.log, time.monotonic())
        self._verdicts = VerdictTimer(assignment.launcher)
        self._meter = Meter(assignment.gpus)

    def run(self) -> None:
        launcher, started = self._supervisor.launcher, time.monotonic()
        with ExitStack() as cleanup:
            if self.assignment.hold:
                self._hold = Hold.adopt(self.assignment.hold, launcher.take_descriptors())
            try:
                self._start_ranks(cleanup)
            except (OSError, ArgumentError) as error:
                self._end(Outcome("failed", error=f"The trial's process did not start: {error}"))
            self._watch()
            self._supervisor.children.kill_all()
        seconds = time.monotonic() - started  # A suspended launcher hears of the end much later.
        if self._hold:  # Not after an error above, when processes may be left.
            self._hold.end()
        self._meter.settle()
        self._tell_peak(is_last=True)
        outcome = self.outcome or self._ranks[0].outcome
        assert outcome is not None
        self.outcome = replace(outcome, seconds=seconds)
        if outcome.signalled and not self._stop_requested:
            readable([launcher], _PREEMPTION_SECONDS)
        launcher.post(self.outcome)

    def _start_ranks(self, cleanup: ExitStack) -> None:
        supervisor, rules = self._supervisor, self._supervisor.setup.rules
        size = rules.role.world_size(self.assignment.slot)
        store = Path(cleanup.enter_context(private_folder()), "store") if size > 1 else None
        for index in range(size):
            place = Place(index, os.getpid(), supervisor.port.getsockname()[1], store)
            self._ranks.append(self._start_rank(place, f"Rank {index}" if store else "The trial"))
            cleanup.callback(self._ranks[-1].channel.close)
        self._tell(Running(pid=self._ranks[0].pid))

    def _start_rank(self, place: Place, name: str) -> _Rank:
        supervisor = self._supervisor
        ours, theirs = Channel.pair()

        def become_rank(origin: rank.Fork) -> None:
            supervisor.children.forget()
            supervisor.port.close()
            supervisor.launcher.close()
            for other in (ours, *(r.channel for r in self._ranks)):
                other.close()
            rank.serve(theirs, supervisor.setup, self.assignment, place, origin)

        try:
            if supervisor.inheritance and not nvml.is_being_asked():
                origin = rank.Fork(supervisor.inheritance, supervisor.snapshots)
                return _Rank(name, fork(partial(become_rank, origin)), ours)
            process = spawn("rank", theirs)
        finally:
            theirs.close()
        ours.send((supervisor.setup, self.assignment, place))
        return _Rank(name, process.pid, ours, process)

    def _watch(self) -> None:
        """Pass on messages and keep the time, until every rank has ended."""
        launcher = self._supervisor.launcher
        if launcher.has_messages:
            self._obey(launcher.drain())
        suspension = SuspensionMeter()
        next_round = time.monotonic() + RENEW_SECONDS
        while any(member.alive for member in self._ranks):
            wake = min(next_round, self._next_deadline())
            timeout = max(wake - time.monotonic(), 0)
            self._listen(timeout)
            now = time.monotonic()
            self._excuse(suspension.seconds_lost(timeout))
            self._pass_verdict(now)
            if now >= wake:
                self._enforce_deadlines(now)
            if now >= next_round:
                next_round = now + RENEW_SECONDS
                self._look_after_gpus()

    def _listen(self, timeout: float) -> None:
        launcher, children = self._supervisor.launcher, self._supervisor.children
        snapshots = self._supervisor.snapshots
        channels = [launcher, *(member.channel for member in self._ranks)]
        sources: list[HasFileno] = [children, snapshots]
        sources += [channel for channel in channels if not channel.at_end]
        ready = readable(sources, timeout)
        for member in self._ranks:
            if member.channel in ready:
                self._hear(member)
        if launcher in ready:
            self._obey(launcher.drain())
        if snapshots in ready:
            snapshots.answer()
        if children in ready:
            self._bury(children.reap())

    def _next_deadline(self) -> float:
        limit = self._deadlines.next if self._is_timed else math.inf
        return min(limit, self._terminate_at, self._termination.deadline, self._exit_deadline)

    def _excuse(self, seconds: float) -> None:
        self._deadlines.excuse(seconds)
        self._termination.deadline += seconds
        self._exit_deadline += seconds

    def _enforce_deadlines(self, now: float) -> None:
        error = self._deadlines.missed(now) if self._is_timed else None
        if error:
            self.outcome = Outcome("timeout", error=error)
            self._signal(STACK_SIGNAL)
            self._terminate_at = now + _STACK_SECONDS
        if now >= self._terminate_at:
            self._terminate_at = math.inf
            self._terminate()
        self._termination.poll(now)
        if now >= self._exit_deadline:
            self._exit_deadline = math.inf
            self._tell(Notice(_SLOW_EXIT.format(seconds=exit_grace())))
            self._signal(signal.SIGKILL)

    @property
    def _is_timed(self) -> bool:
        """Whether the function is running, and neither ending nor waiting for the launcher."""
        is_running = self.outcome is None and any(r.outcome is None for r in self._ranks)
        return is_running and self._verdicts.awaited_since is None

    def _pass_verdict(self, now: float) -> None:
        since = self._verdicts.awaited_since
        verdict = self._verdicts.answer(now)
        if since is not None and verdict:
            self._deadlines.excuse(now - since)
            self._ranks[0].channel.send(verdict)

    def _look_after_gpus(self) -> None:
        if self._hold:
            self._hold.renew()
        self._tell_peak()
        self._meter.sample()

    def _tell_peak(self, *, is_last: bool = False) -> None:
        peak = self._meter.news(is_last=is_last)
        if peak:
            self._tell(PeakMemory(peak))

    def _obey(self, orders: list[object]) -> None:
        for order in orders:
            if isinstance(order, PruneVerdict):
                self._verdicts.hear(order)
            elif isinstance(order, Stop):
                self._stop(force=order.force)
        if self._supervisor.launcher.at_end:
            self._stop(force=False)

    def _stop(self, *, force: bool) -> None:
        self._stop_requested = True
        if any(member.outcome is None for member in self._ranks):
            self._end(Outcome("interrupted"))
        self._terminate()
        if force:
            self._signal(signal.SIGKILL)

    def _hear(self, member: _Rank) -> None:
        for message in member.channel.drain():
            now = time.monotonic()
            self._deadlines.note_life(now)
            if isinstance(message, Outcome):
                if self.assignment.gpus:
                    self._meter.read_now()
                    member.channel.send(Measured())
                self._conclude(member, message)
            elif isinstance(message, Started):
                self._deadlines.start(now)
            else:
                self._tell(message)
                if isinstance(message, Report) and message.awaits_verdict:
                    self._verdicts.ask(now)

    def _tell(self, message: Progress) -> None:
        self.progress.append(message)
        self._supervisor.launcher.post(message)

    def _bury(self, codes: dict[int, int]) -> None:
        for member in self._ranks:
            code = codes.get(member.pid)
            if code is None:
                continue
            member.alive = False
            # Where orphans cannot be adopted, the process group is all that can be reached.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(member.pid, signal.SIGKILL)
            if member.process:
                member.process.returncode = code  # Or Popen would wait for a pid that is reused.
            while not member.channel.at_end and readable([member.channel], 0):
                self._hear(member)
            if member.outcome is None:
                death = _death(member.name, code)
                # The other ranks notice a crash, and may tell of it before the kernel does.
                crashed = not (self._killed or death.signalled)
                if crashed and self.outcome and self.outcome.status == "failed":
                    self.outcome = replace(death, error=f"{death.error}\n\n{self.outcome.error}")
                self._conclude(member, death)

    def _conclude(self, member: _Rank, outcome: Outcome) -> None:
        member.outcome = outcome
        if outcome.status != "completed":
            self._end(outcome)
        if all(other.outcome for other in self._ranks) and not self._stop_requested:
            # They have all left the function, and their exit handlers get the longer grace.
            self._termination = Termination(self._signal)
            self._terminate_at = math.inf
            self._exit_deadline = time.monotonic() + exit_grace()

    def _end(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._terminate()

    def _terminate(self) -> None:
        self._termination.begin(time.monotonic())

    def _signal(self, number: int) -> None:
        """Signal the ranks that are still in the function. SIGKILL goes to all."""
        is_kill = number == signal.SIGKILL
        if is_kill:
            self._killed = True
        for member in self._ranks:
            if member.alive and (is_kill or member.outcome is None):
                os.kill(member.pid, number)


def _death(who: str, code: int) -> Outcome:
    if code < 0:
        return Outcome(
            "failed",
            error=describe_death(who, -code),
            signalled=-code in STOP_SIGNALS,
            reason=Reason.KILLED if -code == signal.SIGKILL else None,
        )
    return Outcome("failed", error=f"{who} exited with status {code} before its function returned.")
