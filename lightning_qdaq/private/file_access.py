"""Hear of the files that this process opens, renames and removes, also from C++ and Rust.

Python's audit events tell of its own calls. ``torch.save`` and safetensors open files themselves,
so the private functions through which they do that are wrapped.

A ``Command``'s program runs this file too. That may be any Python from 3.8 on, without this
package, so the file imports only the standard library.
"""

from __future__ import annotations

import os
import sys
from contextlib import contextmanager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Protocol

    class FileObserver(Protocol):
        """``is_tensors`` says that a library for tensors opens the file, whatever its name."""

        def writing(self, path: str, is_tensors: bool) -> AbstractContextManager[None]: ...
        def reading(self, path: str, is_tensors: bool) -> AbstractContextManager[None]: ...
        def renaming(self, source: str, path: str) -> None: ...
        def removing(self, path: str) -> None: ...


_EVENTS = frozenset(["open", "os.rename", "os.remove"])
_observers: list[FileObserver | None] = []  # Empty until the hooks are in place.


def observe(observer: FileObserver | None) -> None:
    """Tell ``observer`` of each access from now on, before it happens. ``None`` ends that."""
    if not _observers:
        _observers.append(None)
        sys.addaudithook(_audit)  # It cannot be removed again.
        sys.meta_path.insert(0, _WrappingFinder())
        for name, wrap in _WRAPPERS.items():
            if name in sys.modules:
                wrap(sys.modules[name])
    _observers[0] = observer


def _path(file: object) -> str | None:
    """Return the path, unless ``file`` is a descriptor or a buffer."""
    return os.fsdecode(file) if isinstance(file, (str, bytes, os.PathLike)) else None


def _audit(
    event: str,
    args: tuple[Any, ...],
    # Bound here, because the hook is still called after Python has emptied this module.
    events: frozenset[str] = _EVENTS,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> None:
    if event not in events or is_finalizing():
        return
    observer, path = _observers[0], _path(args[0])
    if observer is None or path is None:
        return
    if event == "open":
        is_write = args[2] & (os.O_WRONLY | os.O_TRUNC)
        with (observer.writing if is_write else observer.reading)(path, False):
            pass
    elif args[-1] != -1:  # The path is relative to a descriptor.
        return
    elif event == "os.rename":
        observer.renaming(path, os.fsdecode(args[1]))
    else:
        observer.removing(path)


@contextmanager
def _accessing(file: object, is_write: bool) -> Iterator[None]:
    observer, path = _observers[0], _path(file)
    if observer is None or path is None:
        yield
        return
    with (observer.writing if is_write else observer.reading)(path, True):
        yield


def _wrap_torch(module: Any) -> None:
    open_archive = getattr(module, "_open_zipfile_writer", None)
    open_file = getattr(module, "_open_file_like", None)
    if open_archive is None or open_file is None:
        return

    @contextmanager
    def open_observed_archive(file: object, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with _accessing(file, True), open_archive(file, *args, **kwargs) as archive:
            yield archive

    @contextmanager
    def open_observed_file(file: object, mode: str, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with _accessing(file, "w" in mode), open_file(file, mode, *args, **kwargs) as opened:
            yield opened

    module._open_zipfile_writer = open_observed_archive
    module._open_file_like = open_observed_file


def _wrap_safetensors(module: Any) -> None:
    serialize = getattr(module, "serialize_file", None)
    safe_open = getattr(module, "safe_open", None)
    if serialize is None or safe_open is None:
        return

    def serialize_observed(tensors: object, filename: object, *args: Any, **kwargs: Any) -> Any:
        with _accessing(filename, True):
            return serialize(tensors, filename, *args, **kwargs)

    def open_observed(filename: object, *args: Any, **kwargs: Any) -> Any:
        with _accessing(filename, False):
            return safe_open(filename, *args, **kwargs)

    module.serialize_file = serialize_observed
    module.safe_open = open_observed


_WRAPPERS = {"torch.serialization": _wrap_torch, "safetensors.torch": _wrap_safetensors}


class _WrappingFinder:
    """Wraps a library's functions as soon as it is imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _WRAPPERS:
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None

        class WrappingLoader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                _WRAPPERS[name](module)

        spec.loader = WrappingLoader(name, spec.loader.path)
        return spec
