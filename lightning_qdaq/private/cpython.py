"""What lets a fork start and end like a fresh interpreter."""

from __future__ import annotations
import __future__

import atexit
import io
import logging
import multiprocessing.forkserver
import multiprocessing.process
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

PythonUnpickler = pickle._Unpickler
FileBase: type = io.IOBase.__mro__[1]  # Unlike the abstract class, it is quick to test for.
_get_preparation_data = multiprocessing.spawn.get_preparation_data
_finalize: Any = weakref.finalize


def interpreter_flags() -> list[str]:
    """The options, such as ``-O``, that start an interpreter like this one."""
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined,no-any-return]


def calling_frames() -> Iterator[FrameType]:
    """The frames above the caller's, innermost first."""
    frame = sys._getframe(1).f_back
    while frame:
        yield frame
        frame = frame.f_back


def is_being_imported(module: ModuleType) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False) is True


def listed_folders(locations: Iterable[str] | None) -> Iterable[str] | None:
    """A package's folders as they stand. Iterating over a namespace's would look up its parent."""
    return getattr(locations, "_path", locations)


def future_flags(code: CodeType) -> int:
    """Return the flags for ``compile`` that stand for the ``__future__`` imports of ``code``."""
    return code.co_flags & __future__.annotations.compiler_flag


def thread_pool_arguments(pool: Any) -> tuple[Any, ...]:
    """Return the arguments that make another ``ThreadPoolExecutor`` like this one."""
    if sys.version_info >= (3, 14):
        context = pool._create_worker_context()
        return pool._max_workers, pool._thread_name_prefix, context.initializer, context.initargs
    return pool._max_workers, pool._thread_name_prefix, pool._initializer, pool._initargs


def logging_handlers() -> list[logging.Handler]:
    handlers = [reference() for reference in logging._handlerList]  # type: ignore[attr-defined]
    return [handler for handler in reversed(handlers) if handler is not None]


class _Preparation:
    """Unpickling it prepares a spawned process at once, and not only after the whole pickle."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return multiprocessing.spawn.prepare, (self._data,)


def replace_main_of_workers(make_start: Callable[[], object], preloaded: list[str]) -> None:
    """Have spawned workers unpickle ``make_start()`` in place of running the main script.

    Args:
        preloaded: Modules for a fork server to import.
    """

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = _get_preparation_data(name)
        data.pop("init_main_from_name", None)
        data.pop("init_main_from_path", None)
        return {**data, "path first": _Preparation(data), "then the names": make_start()}

    multiprocessing.spawn.get_preparation_data = get_preparation_data
    server: Any = multiprocessing.forkserver._forkserver
    server._preload_modules = [*server._preload_modules, *preloaded]


def forget_exit_handlers() -> None:
    atexit._clear()


def forget_parents_duties() -> None:
    """In a fork: drop the children, finalizers and log handlers that the parent will close."""
    forget_exit_handlers()
    for finalizer in list(_finalize._registry):
        finalizer.atexit = False
    multiprocessing.current_process()._config.pop("daemon", None)  # type: ignore[attr-defined]
    multiprocessing.process._children.clear()  # type: ignore[attr-defined]
    logging._handlerList.clear()  # type: ignore[attr-defined]
    # The parent's fork server would start workers with the parent's GPUs and environment.
    server: Any = multiprocessing.forkserver._forkserver
    if server._forkserver_alive_fd is not None:
        os.close(server._forkserver_alive_fd)
    server._forkserver_address = server._forkserver_alive_fd = server._forkserver_pid = None
    # The first to need this folder removes it when it exits, so each trial needs its own.
    multiprocessing.current_process()._config.pop("tempdir", None)  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """Do what an interpreter does at its exit, in its order, bar freeing memory."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _finalize._exitfunc()
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    logging.shutdown()
