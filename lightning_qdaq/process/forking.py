"""Decide whether trials can inherit the calling process, which takes a fork that is safe."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import threadpoolctl

from lightning_qdaq.devices.numbering import cuda_has_started
from lightning_qdaq.private import pytorch
from lightning_qdaq.process.children import fork
from lightning_qdaq.trial import current_trial

_OWN_THREADS = "qdaq "  # How their names begin. They hold no lock that a trial needs.
_JEMALLOC_THREAD = "jemalloc_bg_thd"  # pyarrow's allocator, which prepares itself for each fork.
_OMP_PAUSE_HARD = 2
_THREAD_EXIT_SECONDS = 1.0


def fork_obstacle() -> str | None:
    """Return why this process cannot be forked, as a clause, or ``None`` if it can.

    A fork has only the thread that made it, and hangs when it waits for another. So this first
    ends the idle threads that their libraries start again when they need them.
    """
    obstacle = _state_obstacle() or _python_thread_obstacle()
    if obstacle:
        return obstacle
    # The fork also ends the pools that react to one, such as OpenBLAS's.
    if forks_lack_cuda():
        return "the GPU's driver has been started here"
    return _native_thread_obstacle()


def forks_lack_cuda() -> bool:
    """Whether a fork could not use a GPU. PyTorch tells only inside one, and knows of ROCm too."""
    pid = fork(lambda: os._exit("torch" in sys.modules and pytorch.is_in_bad_fork()))
    with suppress(ChildProcessError):  # The caller may ignore SIGCHLD.
        return os.waitpid(pid, 0)[1] != 0
    return False


def _state_obstacle() -> str | None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel"):
        return "it is a notebook's kernel"
    if current_trial():
        return "it is a trial itself"
    if cuda_has_started():
        return "CUDA has been started here"
    if getattr(sys.modules.get("wandb"), "run", None):
        return "a run of W&B is open here"
    if getattr(sys.modules.get("mlflow"), "active_run", lambda: None)():
        return "a run of MLflow is open here"
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return "it is in a process group"
    return None


def _python_thread_obstacle() -> str | None:
    if threading.current_thread() is not threading.main_thread():
        return "the sweep was not called from its main thread"
    for thread in threading.enumerate():
        if type(thread).__module__ == "tqdm._monitor":  # The next progress bar starts another.
            thread.exit()  # type: ignore[attr-defined]
        elif thread is not threading.main_thread() and not thread.name.startswith(_OWN_THREADS):
            return f"the thread {thread.name!r} is running here"
    return None


def _native_thread_obstacle() -> str | None:
    if not _native_threads():
        return None
    with _pools_shrunk() as allowed:
        deadline = time.monotonic() + _THREAD_EXIT_SECONDS
        names = _native_threads()
        while len(names) > allowed and time.monotonic() < deadline:
            time.sleep(0.002)
            names = _native_threads()
    # A thread that its library has not named has the name of the process.
    named = set(names) - {_thread_name(os.getpid())}
    if named:
        return f"a library runs the thread {min(named)!r} here"
    return "a library runs threads of its own here" if len(names) > allowed else None


@contextmanager
def _pools_shrunk() -> Iterator[int]:
    """Shrink the pools that survive a fork, to tell their threads from others.

    Yields:
        How many threads those pools then have.
    """
    with ExitStack() as undo:
        allowed = 0
        torch, arrow = sys.modules.get("torch"), sys.modules.get("pyarrow")
        if torch:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        # GNU's OpenMP does not survive a fork, but can be ended until its next use.
        for openmp in (
            threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
        ):
            if openmp.prefix == "libgomp":
                with suppress(AttributeError):  # It came with GCC 9.
                    openmp.dynlib.omp_pause_resource_all(_OMP_PAUSE_HARD)
        if torch:
            allowed += _count_torchs_threads()
        if arrow:
            allowed += _shrink_arrow(undo)
        yield allowed


def _count_torchs_threads() -> int:
    """Return the size of the pool that PyTorch's first ``set_num_threads`` has started.

    Newer versions cannot shrink it. A fork starts it again at that size, and has no other thread.
    """

    def count() -> None:
        sys.modules["torch"].set_num_threads(1)
        os._exit(min(len(_native_threads()), 255))

    pid = fork(count)
    with suppress(ChildProcessError):  # The caller may ignore SIGCHLD.
        return max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 0)
    return 0


def _shrink_arrow(undo: ExitStack) -> int:
    """Leave pyarrow a known number of threads, and return it. Its pools cannot be emptied."""
    import pyarrow.csv

    undo.callback(pyarrow.set_cpu_count, pyarrow.cpu_count())
    undo.callback(pyarrow.set_io_thread_count, pyarrow.io_thread_count())
    pyarrow.set_cpu_count(1)
    pyarrow.set_io_thread_count(1)
    # This starts the one thread of each pool, and another that listens for handled signals.
    pyarrow.csv.read_csv(pyarrow.BufferReader(b"a\n1\n"))
    handlers = map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))
    return 3 if any(map(callable, handlers)) else 2


def _native_threads() -> list[str]:
    """Return the names of the threads that Python does not know, bar jemalloc's."""
    known = {os.getpid(), *(thread.native_id for thread in threading.enumerate())}
    others = set(map(int, os.listdir("/proc/self/task"))) - known
    return [name for name in map(_thread_name, others) if name not in ("", _JEMALLOC_THREAD)]


def _thread_name(thread: int) -> str:
    try:
        return Path(f"/proc/self/task/{thread}/comm").read_text(errors="replace").strip()
    except OSError:  # It has just ended.
        return ""
