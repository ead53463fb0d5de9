"""The launcher's side of the template and the supervisors on one machine.

Any of them may be suspended or stuck, so nothing here waits for one without a time limit.
"""

from __future__ import annotations

import os
import signal
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from subprocess import Popen
from typing import Any

from lightning_qdaq import checks
from lightning_qdaq.devices.masks import mask_form
from lightning_qdaq.devices.unmanaged import unmanaged_vendor
from lightning_qdaq.errors import ArgumentError, QdaqError
from lightning_qdaq.process.children import kill_orphans_of, spawn
from lightning_qdaq.process.forking import fork_obstacle
from lightning_qdaq.process.limits import explaining_limits
from lightning_qdaq.process.supervisor import EXIT_GRACE_VARIABLE, exit_grace
from lightning_qdaq.process.template import Unfit, fork_template
from lightning_qdaq.runtime.messages import (
    Assignment,
    NewSupervisor,
    PruneVerdict,
    Ready,
    Recorded,
    Setup,
    Stop,
)
from lightning_qdaq.snapshot.task import Task
from lightning_qdaq.store.events import Notice, Outcome, Progress
from lightning_qdaq.system.channel import Channel, readable
from lightning_qdaq.system.signals import STOP_GRACE

START_VARIABLE = "QDAQ_START_METHOD"
MAX_FAILED_STARTS = 3
_EXIT_SECONDS = 2.0  # From closing its socket until a process can be reaped.
_CUDA_STARTED = (
    "Importing torch and Lightning started CUDA, which a forked process cannot use. Each trial "
    "therefore starts a fresh interpreter, which takes some seconds. The cause is usually a "
    f"package that Lightning imports if it is installed. {START_VARIABLE}=spawn hides this message."
)

Order = Stop | PruneVerdict | Recorded


def start_method() -> str:
    """Return how trials start, and check the variables that the supervisors will read.

    ``"auto"`` forks a template from the caller if that is safe, and else is ``"template"``, which
    starts one afresh. ``"spawn"`` has no template: each trial is a fresh interpreter.
    """
    method = os.environ.get(START_VARIABLE) or "auto"
    checks.one_of(START_VARIABLE, method, ("auto", "template", "spawn"))
    mask_form()
    try:
        checks.seconds(EXIT_GRACE_VARIABLE, exit_grace(), allow_zero=True)
    except ValueError:
        raise ArgumentError(f"{EXIT_GRACE_VARIABLE} must be a number of seconds.") from None
    if os.name != "posix":
        raise ArgumentError(
            "Trials in processes of their own need Linux or macOS. Use WSL, or backend='inline'."
        )
    # macOS's system libraries do not survive a fork.
    return method if hasattr(os, "fork") and os.uname().sysname == "Linux" else "spawn"


def inheritance_obstacle() -> str | None:
    """Return why trials on this machine will not be forks of this process, or ``None``."""
    method = start_method()
    if method == "auto":
        return fork_obstacle()
    if os.environ.get(START_VARIABLE) == method:
        return f"{START_VARIABLE} is {method}"
    return "only Linux can fork it safely"


def not_inherited(obstacle: str) -> str:
    """Return the message that tells the user of ``obstacle``."""
    return (
        f"Trials cannot inherit this process, because {obstacle}. They get a copy of its "
        "variables and settings instead."
    )


@dataclass
class _Peer:
    """The template or a supervisor. ``pid`` is unknown at first if the template forked it."""

    channel: Channel
    pid: int | None = None
    process: Popen[bytes] | None = None
    is_child: bool = False
    ready: bool = False
    busy: bool = False
    orphaned: bool = False

    def try_reap(self) -> bool:
        if self.process:
            return self.process.poll() is not None
        if self.is_child and self.pid:
            with suppress(ChildProcessError):
                return os.waitpid(self.pid, os.WNOHANG)[0] != 0
        return True


class SupervisorPool:
    """A supervisor per lane, each made when first needed, and again if it dies."""

    @explaining_limits()
    def __init__(self, setup: Setup, method: str) -> None:
        self._setup = setup
        self._supervisors: dict[int, _Peer] = {}
        self._leaving: list[_Peer] = []
        self._notices: list[Notice] = []  # They go up with the next lane that runs a trial.
        self._failed_starts = 0
        self._early_deaths: Counter[int] = Counter()
        self._template: _Peer | None = None
        self._may_fork = method == "auto"
        if method != "spawn":
            self._template = self._new_template()

    @property
    def ready(self) -> bool:
        return self._template is None or self._template.ready

    @explaining_limits()
    def start(self, lane: int, assignment: Assignment, locks: Sequence[int] = ()) -> None:
        """Hand a trial to the lane's supervisor, with the descriptors that lock its GPUs."""
        supervisor = self._supervisors.get(lane)
        if supervisor and supervisor.orphaned:  # Replaced by one that a template watches over.
            supervisor.channel.post(Recorded())
            self._bury(self._supervisors.pop(lane))
            supervisor = None
        supervisor = self._supervisors[lane] = supervisor or self._new_supervisor()
        supervisor.busy = True
        supervisor.channel.post(assignment, locks)
        is_clusters = bool(assignment.gpus) and assignment.gpus[0].isdecimal()
        vendor = unmanaged_vendor() if is_clusters else None
        if vendor:
            text = f"Only NVIDIA GPUs are managed. Trials on the cluster's {vendor} GPUs may fail."
            self._notices.append(Notice(text))

    @explaining_limits()
    def send(self, lane: int, order: Order) -> None:
        if lane in self._supervisors:
            self._supervisors[lane].channel.post(order)

    @explaining_limits()
    def poll(self, timeout: float) -> list[tuple[int, Outcome | Progress]]:
        """Return the messages of each lane, after waiting at most ``timeout`` seconds for one."""
        ready = readable([peer.channel for peer in self._peers()], timeout)
        self._reap()
        if self._template and self._template.channel in ready:
            self._hear_template(self._template)
        heard: list[tuple[int, Outcome | Progress]] = []
        for lane, supervisor in list(self._supervisors.items()):
            if supervisor.busy:
                heard += [(lane, notice) for notice in self._notices]
                self._notices.clear()
            if supervisor.channel in ready:
                heard += [(lane, message) for message in self._hear_supervisor(lane, supervisor)]
        return heard

    def close(self) -> None:
        """End them all: a supervisor cleans up when its channel ends."""
        peers = self._peers()
        if self._template and not self._template.ready and self._template.pid:
            with suppress(ProcessLookupError):
                os.kill(self._template.pid, signal.SIGKILL)
        for peer in peers:
            peer.channel.finish()
        deadline = time.monotonic() + STOP_GRACE + 5
        while peers and time.monotonic() < deadline:
            for channel in readable([peer.channel for peer in peers], deadline - time.monotonic()):
                channel.drain()
            for peer in [peer for peer in peers if peer.channel.at_end]:
                peers.remove(peer)
                self._bury(peer)
        for peer in peers:  # Stuck behind a process that the kernel cannot kill. It keeps its lock.
            peer.channel.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._reap() and time.monotonic() < deadline:
            time.sleep(0.001)

    def _bury(self, peer: _Peer) -> None:
        peer.channel.close()
        self._leaving.append(peer)

    def _reap(self) -> bool:
        """Reap those that have left, and return whether any is still to be reaped."""
        self._leaving = [peer for peer in self._leaving if not peer.try_reap()]
        return bool(self._leaving)

    def _peers(self) -> list[_Peer]:
        return [*self._supervisors.values(), *filter(None, [self._template])]

    def _new_template(self) -> _Peer:
        task = self._setup.task
        is_inheritable = isinstance(task, Task) and not task.has_snapshot
        if self._may_fork and (is_inheritable or not isinstance(task, Task)):
            obstacle = fork_obstacle()
            if obstacle is None:
                pid, channel = fork_template(self._setup, [peer.channel for peer in self._peers()])
                return _Peer(channel, pid, is_child=True)
            if is_inheritable and self._setup.needs_torch:
                self._notices.append(Notice(not_inherited(obstacle)))
        return self._spawn("template")

    def _spawn(self, role: str) -> _Peer:
        ours, theirs = Channel.pair()
        with closing(theirs):
            ours.post(self._setup)  # First, since taking its snapshot may raise.
            process = spawn(role, theirs)
        return _Peer(ours, process.pid, process)

    def _new_supervisor(self) -> _Peer:
        if self._template is None:
            return self._spawn("supervisor")
        ours, theirs = Channel.pair()
        with closing(theirs):
            self._template.channel.post(NewSupervisor(), [theirs.fileno()])
        return _Peer(ours)

    def _hear_template(self, template: _Peer) -> None:
        for message in _messages(template):
            if isinstance(message, Unfit):
                self._template = None
                self._bury(template)
                self._notices.append(Notice(_CUDA_STARTED))
                return
            template.ready, self._failed_starts = True, 0
        if not template.channel.at_end:
            return
        self._template = None
        self._bury(template)
        self._failed_starts += not template.ready
        if self._failed_starts == MAX_FAILED_STARTS:
            raise QdaqError(
                f"The process that imports torch and Lightning for the trials died "
                f"{MAX_FAILED_STARTS} times as it started. Its error, if it had one, is above."
            )
        for supervisor in self._supervisors.values():
            supervisor.orphaned = True
        self._template = self._new_template()

    def _hear_supervisor(self, lane: int, supervisor: _Peer) -> list[Outcome | Progress]:
        heard = []
        for message in _messages(supervisor):
            if isinstance(message, Ready):
                supervisor.pid, supervisor.ready = message.pid, True
                del self._early_deaths[lane]
                continue
            heard.append(message)
            supervisor.busy = not isinstance(message, Outcome)
        if supervisor.channel.at_end:
            del self._supervisors[lane]
            self._bury(supervisor)
            self._early_deaths[lane] += not supervisor.ready
            if self._early_deaths[lane] > MAX_FAILED_STARTS:
                raise QdaqError(
                    "The process that supervises a trial keeps dying as it starts. Its error, if "
                    "it had one, is above. If not, raise the limit on open files (`ulimit -n`)."
                )
            if supervisor.busy:
                if supervisor.pid:
                    kill_orphans_of(supervisor.pid)
                heard.append(Outcome("interrupted", error="The trial's parent process died."))
        return heard


def _messages(peer: _Peer) -> list[Any]:
    messages = peer.channel.drain()
    for message in messages:
        if isinstance(message, QdaqError):
            raise message
    return messages
