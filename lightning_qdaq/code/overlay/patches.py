"""What takes the place of Python's own functions while an overlay is active."""

from __future__ import annotations

import builtins
import io
import os
import sys
from contextlib import suppress
from importlib.machinery import FileFinder, SourceFileLoader

from .files import (
    SERVED_KINDS,
    exists,
    read_small,
    real_access,
    real_open,
    real_open_code,
    real_stat,
)
from .serving import Overlay
from .usage import AUDIT_EVENTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, ModuleType
    from typing import Any

# The text that each module was loaded from, by the id of its loader.
loaded_texts: dict[int, tuple[SourceFileLoader, bytes]] = {}

_active: Overlay | None = None
_outer: list[Overlay | None] = []  # Those that the active one hides, innermost last.
_replaced: list[tuple[object, str, object]] = []
_is_listening = False

_Environ: Any = type(os.environ)
_real_get_code, _real_get_data = SourceFileLoader.get_code, SourceFileLoader.get_data
_real_find_spec = FileFinder.find_spec
_real_get_variable, _real_list_variables = _Environ.__getitem__, _Environ.__iter__


def start(overlay: Overlay) -> None:
    """Serve this process from ``overlay``, until ``stop`` is called."""
    global _active
    is_first = _active is None
    _outer.append(_active)
    _active = overlay
    if is_first:
        _patch()


def stop() -> None:
    """Undo the latest ``start``."""
    global _active
    _active = _outer.pop()
    if _active is None:
        _unpatch()


# Opening files, and finding those that have been deleted since the call began


def _served_path(file: object) -> str | None:
    if isinstance(file, (str, bytes, os.PathLike)):
        path = os.fsdecode(file)
        if path.endswith(SERVED_KINDS):
            return path
    return None


def _open(file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
    path = _served_path(file)
    is_plain_read = mode in ("r", "rb", "rt") and len(args) < 6 and not kwargs.get("opener")
    copy = _active.serve(path) if _active and path and is_plain_read else None
    if copy:  # Through an opener, so that the file keeps its name.
        kwargs["opener"] = lambda _, flags: os.open(copy, flags)
    return real_open(file, mode, *args, **kwargs)


def _open_code(path: str) -> Any:
    is_source = isinstance(path, str) and path.endswith(".py")
    copy = _active.serve(path, runs=True) if _active and is_source else None
    return real_open_code(copy or path)


def _copy_of_deleted(file: object) -> str | None:
    path = _served_path(file)
    return _active.copy_of(os.path.abspath(path)) if _active and path else None


def _stat(path: Any, **kwargs: Any) -> os.stat_result:
    try:
        return real_stat(path, **kwargs)
    except FileNotFoundError:
        copy = _copy_of_deleted(path) if kwargs.get("dir_fd") is None else None
        if copy is None:
            raise
        return real_stat(copy)


def _access(path: Any, mode: int, **kwargs: Any) -> bool:
    if real_access(path, mode, **kwargs):
        return True
    copy = _copy_of_deleted(path) if kwargs.get("dir_fd") is None else None
    return copy is not None and not exists(path) and real_access(copy, mode)


# Imports


def _get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
    copy = _active.serve(loader.path, runs=True) if _active else None
    text = read_small(copy) if copy else None
    if _active is None or text is None:
        return _real_get_code(loader, fullname)
    loaded_texts[id(loader)] = loader, text
    return _active.compile(loader.path, text)


def _get_data(loader: SourceFileLoader, path: str) -> bytes:
    copy = _active.serve(str(path)) if _active and _served_path(path) else None
    return _real_get_data(loader, copy or path)


def _find_spec(finder: FileFinder, name: str, target: ModuleType | None = None) -> Any:
    """Find also a module that has been deleted or moved since the call began."""
    live = _real_find_spec(finder, name, target)
    if _active is None or (live and live.loader and not isinstance(live.loader, SourceFileLoader)):
        return live
    frozen = _active.frozen_spec(finder.path, name)
    return frozen if frozen and (frozen.loader or live is None) else live


def _finder_for_deleted_folder(folder: str) -> FileFinder:
    if _active is None or not _active.has_folder(folder):
        raise ImportError
    return FileFinder(folder)


# Environment variables


def _get_variable(environ: Any, name: Any) -> Any:
    if _active and isinstance(name, str):
        _active.usage.read_variable(name, sys._getframe().f_back)
    return _real_get_variable(environ, name)


def _list_variables(environ: Any) -> Any:
    if _active:
        _active.usage.list_variables(sys._getframe().f_back)
    return _real_list_variables(environ)


# Putting all of these in place


class _Builtin:
    """Stands for a built-in function. As that, it does not become a method in a class.

    Code may keep it and call it at any time, even after Python has emptied this module at its exit.
    """

    is_on = False

    def __init__(self, name: str, real: Callable[..., Any], own: Callable[..., Any]) -> None:
        self._name, self.__wrapped__, self._own = name, real, own

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return (self._own if self.is_on else self.__wrapped__)(*args, **kwargs)
        except OSError as error:
            error.__traceback__ = None  # A built-in function has no frames to show.
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    # For ``os.stat in os.supports_fd``.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self._name,)


_OPEN = _Builtin("io:open", real_open, _open)
_PATCHES: list[tuple[object, str, object]] = [
    (builtins, "open", _OPEN),
    (io, "open", _OPEN),
    (io, "open_code", _Builtin("io:open_code", real_open_code, _open_code)),
    (os, "stat", _Builtin("os:stat", real_stat, _stat)),
    (os, "access", _Builtin("os:access", real_access, _access)),
    (SourceFileLoader, "get_code", _get_code),
    (SourceFileLoader, "get_data", _get_data),
    (FileFinder, "find_spec", _find_spec),
    (_Environ, "__getitem__", _get_variable),
    (_Environ, "__iter__", _list_variables),
]


def _patch() -> None:
    global _is_listening
    if not _is_listening:  # A hook cannot be removed, so all overlays share it.
        sys.addaudithook(_hear)
        _is_listening = True
    patches = list(_PATCHES)
    # These have taken `open` as they were imported: for tracebacks, and up to Python 3.10.
    if "tokenize" in sys.modules:
        patches.append((sys.modules["tokenize"], "_builtin_open", _OPEN))
    if sys.version_info[:2] == (3, 10) and "pathlib" in sys.modules:
        patches.append((sys.modules["pathlib"]._NormalAccessor, "open", _OPEN))
    for owner, name, replacement in patches:
        _replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, replacement)
    _Builtin.is_on = True
    sys.path_hooks.append(_finder_for_deleted_folder)


def _unpatch() -> None:
    _Builtin.is_on = False
    while _replaced:
        setattr(*_replaced.pop())
    with suppress(ValueError):
        sys.path_hooks.remove(_finder_for_deleted_folder)


def _hear(
    event: str,
    args: tuple[Any, ...],
    # Bound here, because the hook is still called after Python has emptied this module.
    events: frozenset[str] = AUDIT_EVENTS,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> None:
    if event in events and not is_finalizing() and _active:
        # An error here would be that of the user's own call, such as open() of a descriptor.
        with suppress(OSError, TypeError, ValueError, AttributeError):
            _active.usage.hear(event, args)
