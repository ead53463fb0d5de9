"""Start processes, wait for them, and make sure that none is left."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress

import psutil

from lightning_qdaq.private import cpython
from lightning_qdaq.runtime.environment import SUPERVISOR_VARIABLE
from lightning_qdaq.system.channel import Channel
from lightning_qdaq.system.signals import STACK_SIGNAL, STOP_SIGNALS

_ORPHAN_SECONDS = 2.0  # One that is stuck in a driver never dies, and the launcher is waiting.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

# Not `-m`, which would let a file in the working directory shadow a module that we import.
_BOOTSTRAP = (
    "import sys; sys.path.pop(0) if sys.path[0] == '' else None; import json; "
    "sys.path[:] = json.loads(sys.argv[3]); from lightning_qdaq.process.main import main; main()"
)


def fork(main: Callable[[], object]) -> int:
    """Run ``main`` in a child that never returns into its parent's code."""
    if sys.version_info >= (3, 12):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Callers know their threads.
            pid = os.fork()
    else:
        pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def spawn(role: str, channel: Channel) -> subprocess.Popen[bytes]:
    """Start a fresh interpreter that plays ``role`` at the far end ``channel``."""
    path = json.dumps([str(entry) for entry in sys.path])
    flags = cpython.interpreter_flags()
    return subprocess.Popen(
        [sys.executable, *flags, "-c", _BOOTSTRAP, role, str(channel.fileno()), path],
        pass_fds=[channel.fileno()],
        stdin=subprocess.DEVNULL,
        start_new_session=role != "rank",
    )


class Children:
    """This process's children. It is readable when one has ended.

    On Linux the process also adopts all orphans below it, so that detaching is no escape.
    It outlives the signals that are sent to a whole job, in order to clean up after them.
    """

    def __init__(self) -> None:
        if _prctl:
            _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
        self._wake, self._waker = os.pipe()
        os.set_blocking(self._wake, False)
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, STACK_SIGNAL, *STOP_SIGNALS):
            signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to programs.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block SIGINT.

    def fileno(self) -> int:
        return self._wake

    def reap(self) -> dict[int, int]:
        """Return the exit codes of those that have ended; a signal's is negative."""
        with suppress(BlockingIOError):
            os.read(self._wake, 4096)
        ended = {}
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    break
                ended[pid] = os.waitstatus_to_exitcode(status)
        return ended

    def kill_all(self, spare: Collection[int] = ()) -> None:
        """Kill every descendant outside the trees of ``spare``, and wait until they are gone."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return  # The usual case, found without reading the process table.
        except AttributeError:
            pass  # macOS has no waitid before Python 3.13.
        while True:
            children = [child for child in psutil.Process().children() if child.pid not in spare]
            if not children:
                return
            for child in children:
                with suppress(psutil.Error):
                    _kill([child, *child.children(recursive=True)])
            for child in children:
                with suppress(ChildProcessError):
                    os.waitpid(child.pid, 0)

    def forget(self) -> None:
        """In a fork: undo what belongs to the parent."""
        signal.set_wakeup_fd(-1)
        os.close(self._wake)
        os.close(self._waker)
        for number in (signal.SIGCHLD, STACK_SIGNAL, *STOP_SIGNALS):
            signal.signal(number, signal.SIG_DFL)


def die_with_parent(parent: int | None) -> None:
    """From now on, have Linux kill this process when ``parent`` dies; ``None`` undoes it."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL if parent else 0), 0, 0, 0)
    if parent and os.getppid() != parent:
        os._exit(1)


def kill_orphans_of(supervisor: int) -> None:
    """Kill what a dead supervisor left behind, where no template was there to adopt it."""

    def is_orphan(process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return process.status() != psutil.STATUS_ZOMBIE and (
                os.getsid(process.pid) == supervisor
                or process.environ().get(SUPERVISOR_VARIABLE) == str(supervisor)
            )
        return False

    deadline = time.monotonic() + _ORPHAN_SECONDS
    while _kill(list(filter(is_orphan, psutil.process_iter()))) and time.monotonic() < deadline:
        time.sleep(0.01)


def _kill(processes: list[psutil.Process]) -> int:
    killed = 0
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
            killed += 1
    return killed
