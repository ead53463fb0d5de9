"""One trial at a time in the calling process, where a debugger can reach it."""

from __future__ import annotations

import codecs
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

from lightning_qdaq.backends.base import Lane, LaneRequest, Listener, Runner
from lightning_qdaq.backends.lanes import Lanes
from lightning_qdaq.backends.local import MachineBackend
from lightning_qdaq.command.command import Command
from lightning_qdaq.devices.numbering import cuda_index, current_gpu
from lightning_qdaq.devices.slots import Slot, parse_slots
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.runtime.attempt import attempt, prepare
from lightning_qdaq.runtime.environment import Place, enter_environment, reserve_port
from lightning_qdaq.runtime.mask import guarding_mask
from lightning_qdaq.runtime.messages import Assignment, Rules, Setup
from lightning_qdaq.runtime.roles import Role
from lightning_qdaq.runtime.session import Context, Session
from lightning_qdaq.store.events import Outcome, Progress
from lightning_qdaq.trial import current_trial, set_current_trial

_CANNOT = "backend='inline' runs one trial at a time in this process, so it cannot"
_IDLE_SECONDS = 0.1


def _check_single(slots: list[Slot]) -> None:
    if any(len(slot.devices) > 1 for slot in slots):
        raise ArgumentError(f"{_CANNOT} use a slot of several devices. List single ones.")


class InlineBackend(MachineBackend):
    is_in_process = True

    def check(self) -> list[Slot]:
        slots = super().check()
        for name in ("timeout", "stall"):
            if getattr(self.options, name) is not None:
                raise ArgumentError(f"{_CANNOT} enforce a {name}. Leave it out.")
        _check_single(slots)
        return slots

    def inheritance_obstacle(self) -> str | None:
        return None

    def default_threads(self, size: int, role: Role) -> int:
        return super().default_threads(1, role)

    def open(self, setup: Setup, out: Path) -> Runner:
        return InlineRunner(setup, self.lanes(setup, out))


class InlineRunner(Runner):
    def __init__(self, setup: Setup, lanes: Lanes) -> None:
        self._task = setup.task.load()
        self._rules = setup.rules
        self._lanes = lanes
        self._running: Session | None = None

    def take(self, request: LaneRequest) -> Lane | None:
        return self._lanes.take(request)

    def start(self, lane: Lane, assignment: Assignment, listener: Listener) -> None:
        slot = self._lanes.occupy(lane.index).slot
        self._lanes.rest()  # No second slot is of use meanwhile, so do not stand in its queue.
        # A program has a process of its own to mask. This process's mask would outlast the trial.
        masked = isinstance(self._task.function, Command)
        context = Context.of(self._rules, assignment, 0, masked=masked)
        if not masked:
            context = replace(context, cuda_indices=[cuda_index(gpu) for gpu in slot.gpus])
        link = _DirectLink(listener, lane.index)
        session = Session(context, link)

        def load() -> object:
            params, function = self._task.unpack_arguments(assignment.arguments)
            prepare(session, params, seed=not masked)
            self._running = session
            return function

        echo = _Echo(assignment.log if masked else None)
        with _restoring_process(), _torch_state(self._rules, masked), _logging(assignment):
            with reserve_port() as port, link.listening(session, echo):
                place = Place(0, None, port.getsockname()[1])
                enter_environment(self._rules, assignment, place, mask=masked)
                own = [] if masked else context.cuda_indices
                with current_gpu(own), guarding_mask(session.send, assignment.gpus):
                    outcome = attempt(session, load, is_command=masked).outcome
            self._running = None
        self._lanes.vacate(lane.index)
        if link.error:
            raise link.error
        listener.on_outcome(lane.index, Outcome("interrupted") if session.signal else outcome)

    def wait(self, timeout: float, listener: Listener) -> None:
        time.sleep(timeout)

    def rest(self) -> None:
        self._lanes.rest()

    def stop(self, lane: int, *, force: bool) -> None:
        """Nothing runs between calls of ``start``."""

    def check_can_stop(self) -> None:
        raise ArgumentError(
            "With backend='inline' a trial is part of the launcher's process, and cannot be ended "
            "from outside. Press Ctrl-C there, or wait for its end."
        )

    def use(self, devices: object) -> list[Slot]:
        slots = parse_slots(devices)
        if not isinstance(slots, str):
            _check_single(slots)
        return self._lanes.use(devices)

    def close(self) -> None:
        self._lanes.close()

    def obstacles(self) -> list[str]:
        return self._lanes.obstacles()

    def on_signal(self, number: int) -> None:
        if self._running:
            self._running.note_signal(number)
            raise SystemExit(128 + number)


class _Echo:
    """Copies to the terminal what a program adds to its log, such as a debugger's prompt."""

    def __init__(self, log: Path | None) -> None:
        self._log, self._terminal = log, sys.stdout
        self._position = log.stat().st_size if log and log.exists() else 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def catch_up(self) -> None:
        if self._log is None:
            return
        with suppress(OSError, ValueError), self._log.open("rb") as log:
            log.seek(self._position)
            data = log.read()
            self._position += len(data)
            self._terminal.write(self._decoder.decode(data))
            self._terminal.flush()


@dataclass
class _DirectLink:
    """Calls the launcher's listener from within the trial.

    Attributes:
        error: The launcher's own, such as a full disk, which must not pass for the trial's.
    """

    listener: Listener
    lane: int
    error: Exception | None = None

    def send(self, message: Progress) -> bool:
        try:
            return self.listener.on_progress(self.lane, message)
        except Exception as error:
            self.error = error
            raise

    @contextmanager
    def listening(self, session: Session, echo: _Echo) -> Iterator[None]:
        """Let the launcher answer requests and show that it lives, while a trial runs."""
        done = threading.Event()

        def listen() -> None:
            try:
                while not done.wait(_IDLE_SECONDS):
                    echo.catch_up()
                    # The session holds this lock around each ``send``. A second lock could
                    # deadlock with it, since hooks of the trial also run in this thread.
                    with session.lock:
                        self.listener.do_housekeeping()
            except Exception as error:
                self.error = error

        thread = threading.Thread(target=listen, name="qdaq launcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            echo.catch_up()


@contextmanager
def _restoring_process() -> Iterator[None]:
    environment, folder, trial = dict(os.environ), os.getcwd(), current_trial()
    try:
        yield
    finally:
        set_current_trial(trial)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)


@contextmanager
def _torch_state(rules: Rules, unneeded: bool) -> Iterator[None]:
    """Give the trial its threads and rank, and afterwards the caller those and its random state."""
    if unneeded:
        yield
        return
    from unittest.mock import patch

    import threadpoolctl
    import torch
    from lightning.pytorch.utilities import rank_zero_only
    from lightning.pytorch.utilities.seed import isolate_rng

    with ExitStack() as undo:
        undo.enter_context(isolate_rng(include_cuda=False))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(patch.object(rank_zero_only, "rank", 0))
        undo.enter_context(threadpoolctl.threadpool_limits(rules.threads, user_api="blas"))
        torch.set_num_threads(rules.threads)
        yield


class _Tee:
    def __init__(self, stream: TextIO, log: TextIO) -> None:
        self._stream, self._log = stream, log

    def write(self, text: str) -> int:
        if not self._log.closed:  # A logging handler may keep this object beyond the trial.
            self._log.write(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _logging(assignment: Assignment) -> Iterator[None]:
    """Copy Python's output to the log. It stays on the terminal too, for a debugger's prompt."""
    with (
        open(assignment.log or os.devnull, "a", 1, "utf-8", "backslashreplace") as log,
        redirect_stdout(_Tee(sys.stdout, log)),
        redirect_stderr(_Tee(sys.stderr, log)),
    ):
        yield
