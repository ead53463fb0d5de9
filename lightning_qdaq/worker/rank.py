"""The life of one process of a trial, from its start to its exit handlers."""

from __future__ import annotations

import atexit
import faulthandler
import io
import logging
import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from lightning_qdaq.worker import calling
from lightning_qdaq.worker.channel import Channel
from lightning_qdaq.worker.environment import Place, enter_environment, world_size
from lightning_qdaq.worker.messages import Assignment, Outcome, Setup, Started
from lightning_qdaq.worker.packing import unpack
from lightning_qdaq.worker.processes import STACK_SIGNAL, die_with_parent
from lightning_qdaq.worker.session import ChannelLink, Context, Session


def serve(
    keeper: Channel, setup: Setup, assignment: Assignment, place: Place, *, is_fork: bool
) -> NoReturn:
    os.setpgid(0, 0)
    die_with_parent(place.keeper)
    atexit._clear()
    rules, pid = setup.rules, os.getpid()
    masked = rules.style != "job"
    context = Context.of(rules, assignment, place.rank, masked=masked)
    session = Session(context, ChannelLink(keeper))

    def on_signal(number: int, frame: FrameType | None) -> None:
        if os.getpid() != pid:  # A process that the trial forked dies as it usually would.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if session.signal is None:  # A second one must not break off the clean-up.
            session.signal = number
            raise SystemExit(128 + number)

    def run() -> object:
        _redirect_output(assignment.log)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, on_signal)
        enter_environment(rules, assignment, place, mask=masked)
        if not is_fork:
            setup.caller.adopt()
            if setup.needs_torch:
                setup.caller.load_torch()
        if setup.needs_torch:
            _prepare_torch(setup, assignment, place)
        # Only now: unpickling imports the user's modules, which may look at the GPUs.
        params, function = unpack(assignment.cargo)
        if function is None:
            function = unpack(setup.function)
        calling.prepare(session, params, seed=setup.needs_torch)
        keeper.send(Started())
        return function

    outcome = calling.attempt(session, run)
    if os.getpid() == pid:  # Not in a fork of the trial's that ran past the function's end.
        session.signal = session.signal or 0
        _leave(keeper, outcome)
    os._exit(0)


def _redirect_output(log: Path | None) -> None:
    """The file descriptors themselves, so that no byte passes through another process."""
    if log is not None:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.close(descriptor)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, errors="backslashreplace")
    faulthandler.enable(2)
    faulthandler.register(STACK_SIGNAL, 2)


def _prepare_torch(setup: Setup, assignment: Assignment, place: Place) -> None:
    import torch
    from lightning.pytorch.utilities import rank_zero_only

    torch.set_num_threads(setup.rules.threads)
    rank_zero_only.rank = place.rank  # type: ignore[attr-defined]
    if place.store is None:
        return
    torch.distributed.init_process_group(
        "nccl" if assignment.gpus else "gloo",
        store=torch.distributed.FileStore(str(place.store), len(assignment.slot)),  # type: ignore[attr-defined]
        rank=place.rank,
        world_size=world_size(setup.rules, assignment),
        timeout=setup.rules.group_timeout,
    )
    if not assignment.gpus:  # A rank that finished at once would break the others' handshake.
        torch.distributed.barrier()


def _leave(keeper: Channel, outcome: Outcome) -> None:
    """Tell the outcome, then do what an interpreter does at its exit, bar freeing memory."""
    _flush()
    keeper.send(outcome)
    atexit._run_exitfuncs()
    threading._shutdown()  # type: ignore[attr-defined]
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]
    multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]
    logging.shutdown()
    _flush()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
