"""The life of one process of a trial, from its start to its exit handlers."""

from __future__ import annotations

import faulthandler
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from lightning_qdaq.private import cpython
from lightning_qdaq.process.children import die_with_parent
from lightning_qdaq.process.group import RankGroup
from lightning_qdaq.process.inheritance import Inheritance, close_own_files, flush_own_files
from lightning_qdaq.process.titles import set_title
from lightning_qdaq.process.workers import SnapshotService, pickle_for_workers, provide_for_workers
from lightning_qdaq.runtime.attempt import attempt, prepare
from lightning_qdaq.runtime.environment import Place, enter_environment
from lightning_qdaq.runtime.mask import guard_job, guard_mask
from lightning_qdaq.runtime.messages import Assignment, Setup, Started
from lightning_qdaq.runtime.session import ChannelLink, Context, Session
from lightning_qdaq.store.events import Outcome
from lightning_qdaq.system.channel import Channel, readable
from lightning_qdaq.system.signals import STACK_SIGNAL

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_MEASURING_SECONDS = 2.0


@dataclass(frozen=True)
class Fork:
    """What a rank has if it is a fork of its supervisor, and no fresh interpreter."""

    inheritance: Inheritance
    snapshots: SnapshotService


def serve(
    supervisor: Channel, setup: Setup, assignment: Assignment, place: Place, fork: Fork | None
) -> NoReturn:
    """Run one attempt in this process, and exit."""
    os.setpgid(0, 0)
    die_with_parent(place.supervisor)
    cpython.forget_exit_handlers()
    _Process(supervisor, setup, assignment, place, fork).run()
    os._exit(0)


class _Process:
    def __init__(
        self,
        supervisor: Channel,
        setup: Setup,
        assignment: Assignment,
        place: Place,
        fork: Fork | None,
    ) -> None:
        self._supervisor, self._setup, self._assignment = supervisor, setup, assignment
        self._place, self._fork = place, fork
        self._pid = os.getpid()
        self._inheritance = fork.inheritance if fork else Inheritance()
        self._users_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        context = Context.of(setup.rules, assignment, place.rank, masked=setup.rules.role.masks)
        self._session = Session(context, ChannelLink(supervisor))
        size = context.world_size
        set_title("trial", f"{assignment.name} rank {place.rank}" if size > 1 else assignment.name)
        self._group = None
        if place.store and setup.needs_torch:
            self._group = RankGroup(place.store, place.rank, size, on_gpu=bool(assignment.gpus))

    def run(self) -> None:
        end = attempt(self._session, self._load, is_command=not self._setup.needs_torch)
        if os.getpid() == self._pid:  # Not in a fork of the trial's that ran past the function.
            self._session.signal = self._session.signal or 0  # From now on, signals are ignored.
            self._leave(end.outcome, end.crash)

    def _load(self) -> Any:
        """Give this process its surroundings, and return the function to call."""
        setup, session, rules = self._setup, self._session, self._setup.rules
        _redirect_output(self._assignment.log)
        self._inheritance.take_over()
        self._take_signals()
        self._enter_slot()
        if self._fork is None:
            setup.process.adopt()
            if setup.needs_torch:
                setup.process.load_torch()
        if setup.needs_torch:
            _prepare_torch(rules.threads, self._place.rank)
            own_snapshot = partial(pickle_for_workers, setup.task)
            provide_for_workers(self._fork.snapshots.fetch if self._fork else own_snapshot)
        if self._group:
            self._group.join(rules.role.group_timeout)
        # Only now: a snapshot imports the user's modules, which may look at the GPUs.
        task = setup.task.load()
        if task is not setup.task:
            self._take_signals()
            if setup.needs_torch:  # A module may have set its own number, as it had in the caller.
                _prepare_torch(rules.threads, self._place.rank)
        params, function = task.unpack_arguments(self._assignment.arguments)
        prepare(session, params, seed=setup.needs_torch)
        self._supervisor.send(Started())
        return function

    def _enter_slot(self) -> None:
        rules, gpus, session = self._setup.rules, self._assignment.gpus, self._session
        enter_environment(rules, self._assignment, self._place, mask=rules.role.masks)
        if rules.role.masks:
            guard_mask(session.send, gpus)
        elif gpus:
            guard_job(session.send, gpus, session.context.cuda_indices)

    def _take_signals(self) -> None:
        """Put ``_on_signal`` before the program's own handlers."""
        for number in _ENDING_SIGNALS:
            handler = signal.signal(number, self._on_signal)
            if callable(handler) and handler not in (self._on_signal, signal.default_int_handler):
                self._users_handlers[number] = handler

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        users_handler = self._users_handlers.get(number)
        if os.getpid() != self._pid:  # A process that the trial forked dies as it usually would.
            signal.signal(number, users_handler or signal.SIG_DFL)
            signal.raise_signal(number)
        elif self._session.signal is None:  # A second one must not break off the clean-up.
            self._session.signal = number
            if users_handler:
                users_handler(number, frame)
            else:
                sys.exit(128 + number)  # Trackers wrap this function, to learn the status.

    def _leave(self, outcome: Outcome, crash: BaseException | None) -> None:
        """Tell the outcome, and end as an interpreter does."""
        if self._group:
            outcome = self._group.settle(outcome)
        self._inheritance.flush()
        flush_own_files()  # Already now, in case a thread outlasts the grace period.
        self._supervisor.send(outcome)
        if self._assignment.gpus:  # The supervisor reads this process's memory, and then answers.
            readable([self._supervisor], _MEASURING_SECONDS)
        if crash:
            _call_excepthook(crash)
        cpython.run_exit_handlers()
        self._inheritance.flush()
        close_own_files()
        if self._group and outcome.status == "completed":  # Else the others may never answer.
            self._group.leave()


def _call_excepthook(error: BaseException) -> None:
    """Tell a hook such as W&B's of the crash. Python's own would only repeat the log."""
    if sys.excepthook is not sys.__excepthook__:
        try:
            sys.excepthook(type(error), error, error.__traceback__)
        except BaseException:
            traceback.print_exc()


def _redirect_output(log: Path | None) -> None:
    """Point the file descriptors themselves at the log, so that no other process relays it."""
    if log is not None:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)
    for stream in (sys.__stdout__, sys.__stderr__, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.closed:
            stream.reconfigure(line_buffering=True, errors="backslashreplace")
    faulthandler.enable(2)
    faulthandler.register(STACK_SIGNAL, 2)


def _prepare_torch(threads: int, rank: int) -> None:
    import torch
    from lightning.pytorch.utilities import rank_zero_only

    torch.set_num_threads(threads)
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
