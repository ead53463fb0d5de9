"""Fork the template from the caller, which saves a second import, when that is provably safe."""

from __future__ import annotations

import faulthandler
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress

from lightning_qdaq.devices.numbering import cuda_has_started
from lightning_qdaq.private import cpython, pytorch
from lightning_qdaq.process import template
from lightning_qdaq.process.children import fork
from lightning_qdaq.runtime.messages import Setup
from lightning_qdaq.system.channel import Channel
from lightning_qdaq.trial import current_trial

_abandoned: list[object] = []  # Collecting the caller's streams would flush or close them.


def fork_template(setup: Setup) -> tuple[int, Channel] | None:
    """The template's pid and channel, or ``None`` if this process is not fit to be forked."""
    if not _looks_clean():
        return None
    ours, theirs = Channel.pair()

    def become_template() -> None:
        os.setsid()
        ours.close()
        theirs.send("torch" not in sys.modules or not pytorch.is_in_bad_fork())
        with suppress(EOFError):
            theirs.receive()
            _forget_caller()
            template.serve(theirs, setup)

    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads, which we count next.
        pid = fork(become_template)
    theirs.close()
    # Pools that can survive a fork, such as OpenBLAS's, have just shut down. Any other thread,
    # such as OpenMP's after a parallel kernel, would be missed in the child and hang it.
    with suppress(EOFError):
        if len(os.listdir("/proc/self/task")) == 1 and ours.receive():
            ours.send("go on")
            return pid, ours
    ours.close()
    os.kill(pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return None


def _looks_clean() -> bool:
    interactive = hasattr(sys, "ps1") or sys.flags.interactive
    if sys.platform != "linux" or interactive or threading.active_count() > 1 or current_trial():
        return False
    if cuda_has_started() or getattr(sys.modules.get("wandb"), "run", None):
        return False
    if (mlflow := sys.modules.get("mlflow")) and getattr(mlflow, "active_run", bool)():
        return False
    torch = sys.modules.get("torch")
    return torch is None or not (
        (torch.distributed.is_available() and torch.distributed.is_initialized())
        # Contexts around the call, which a fresh interpreter would not be in.
        or not torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or torch.is_autocast_enabled("cuda")
        or pytorch.is_in_function_mode()
    )


def _forget_caller() -> None:
    """Drop what a fresh interpreter would not have: handlers, streams and duties at exit."""
    gc.freeze()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    faulthandler.disable()
    sys.excepthook = sys.__excepthook__

    cpython.forget_parents_duties()
    multiprocessing.set_start_method(None, force=True)

    old = (sys.stdin, sys.stdout, sys.stderr)
    _abandoned.extend([*old, *logging.root.handlers])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    logging.root.handlers.clear()
    logging.root.setLevel(logging.WARNING)
    for logger in list(logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if type(handler) is logging.StreamHandler and handler.stream in old:
                handler.stream = sys.stderr
