"""Start processes, wait for them, and make sure that none is left."""

from __future__ import annotations

import ctypes
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

import psutil

from lightning_qdaq.worker.channel import Channel

# Signals by which a terminal or a job scheduler asks a whole job to stop.
STOP_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
    if hasattr(signal, name)
)
# Makes a trial write the stacks of its threads to its log.
STACK_SIGNAL: int = getattr(signal, "SIGUSR2", signal.SIGABRT)
# Holds the keeper's pid in everything below it, by which its orphans can be found.
KEEPER_VARIABLE = "QDAQ_KEEPER"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

# Not `-m`, which would let a file in the working directory shadow a module that we import.
_BOOTSTRAP = (
    "import sys; sys.path.pop(0) if sys.path[0] == '' else None; import json; "
    "sys.path[:] = json.loads(sys.argv[3]); from lightning_qdaq.worker.main import main; main()"
)


class _HasFileno(Protocol):
    def fileno(self) -> int: ...


_Source = TypeVar("_Source", bound=_HasFileno)


def readable(sources: Iterable[_Source], timeout: float | None) -> list[_Source]:
    # Unlike select, poll takes descriptors above 1023; unlike epoll, it leaves none to a fork.
    with selectors.PollSelector() as selector:
        for source in sources:
            selector.register(source, selectors.EVENT_READ, source)
        return [key.data for key, _ in selector.select(timeout)]


def fork(main: Callable[[], object]) -> int:
    """Run ``main`` in a child that never returns into its parent's code."""
    if pid := os.fork():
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
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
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
        """The exit codes of those that have ended; a signal's is negative."""
        with suppress(BlockingIOError):
            os.read(self._wake, 4096)
        ended = {}
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        return ended

    def kill_all(self, spare: Collection[int] = ()) -> None:
        """Kill every descendant outside the trees of ``spare``, and wait until they are gone."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return  # The usual case, found without reading the process table.
        except AttributeError:
            pass  # macOS has no waitid before Python 3.13.
        while children := [c for c in psutil.Process().children() if c.pid not in spare]:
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


def kill_orphans_of(keeper: int) -> None:
    """Kill what a dead keeper left behind, where no template was there to adopt it."""

    def is_orphan(process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return process.status() != psutil.STATUS_ZOMBIE and (
                os.getsid(process.pid) == keeper
                or process.environ().get(KEEPER_VARIABLE) == str(keeper)
            )
        return False

    while _kill([process for process in psutil.process_iter() if is_orphan(process)]):
        time.sleep(0.01)


def _kill(processes: list[psutil.Process]) -> int:
    killed = 0
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
            killed += 1
    return killed


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_death(who: str, number: int) -> str:
    hint = {
        "SIGKILL": " The kernel sends that when memory runs out; dmesg would show it.",
        "SIGSEGV": " That is a segmentation fault; the log may have the stack.",
    }.get(signal_name(number), "")
    return f"{who} was killed by {signal_name(number)}.{hint}"


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """A folder for this user alone, with a path short enough for a socket's."""
    too_long = len(os.fsencode(Path(tempfile.gettempdir()))) > 60
    return tempfile.TemporaryDirectory(
        prefix="qdaq-", dir="/tmp" if too_long else None, ignore_cleanup_errors=True
    )
