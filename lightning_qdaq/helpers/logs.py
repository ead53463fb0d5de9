"""The root logger on standard output and in files, with each line in each place once."""

from __future__ import annotations

import logging
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from lightning_qdaq.errors import ArgumentError

# These print through handlers of their own, and most of them do not propagate to the root.
_SELF_PRINTING = (
    "lightning",
    "lightning.fabric",
    "lightning.pytorch",
    "lightning_fabric",
    "pytorch_lightning",
    "torchmetrics",
)
_OWN_LOGGER = "lightning_qdaq.setup"
_HELD_LINES = 10_000
_IS_LOGGED = "_lightning_qdaq_is_logged"


def setup_logging(
    log_file_path: str | os.PathLike[str] = "log.txt", level: str | int = "INFO"
) -> None:
    """Send the root logger, Lightning's messages included, to standard output and a file.

    The file is appended to, and also gets Python's warnings and uncaught exceptions. A second
    call takes the place of the first.

    Example:
        >>> setup_logging("run/log.txt", level="WARNING")
        >>> os.path.exists("run/log.txt")
        True
    """
    level = checked_level(level)
    root, file = logging.getLogger(), _file_of("script")
    file.move_to(Path(log_file_path))
    for handler in list(root.handlers):
        is_twin = isinstance(handler, logging.FileHandler) and file.writes_to(handler.stream)
        if is_twin or _prints(handler):
            root.removeHandler(handler)
    root.setLevel(level)
    _AS_BEFORE.level = None
    _add_handlers(file, level, rank=0)
    _adopt_library_loggers()


def checked_level(level: object) -> int:
    number = logging.getLevelName(level.upper()) if isinstance(level, str) else level
    if not isinstance(number, int):
        raise ArgumentError(
            f"level must be DEBUG, INFO, WARNING, ERROR, CRITICAL or a number, not {level!r}."
        )
    return number


def log_beside_user(path: Path | None, level: int, rank: int) -> None:
    """Keep a Trainer's log in ``path``. While that is ``None``, lines are held for the next.

    The user's handlers stay, and get the lines that they would have got. The root logger's level
    is lowered only if it is Python's default.
    """
    root, file = logging.getLogger(), _file_of("trainer")
    file.move_to(path)
    if root.level in (logging.WARNING, _AS_BEFORE.level):
        root.setLevel(min(level, logging.WARNING))
        _AS_BEFORE.level = root.level
        for handler in root.handlers:
            if not isinstance(handler, _Console | _File):
                handler.addFilter(_AS_BEFORE)
    _add_handlers(file, level, rank)
    for logger in map(logging.getLogger, _SELF_PRINTING):
        if not logger.propagate:
            logger.handlers = [h for h in logger.handlers if not isinstance(h, _File)]
            logger.addHandler(file)


def log_line(level: int, message: str) -> None:
    """Put a line of our own in our logs, whatever the root logger's level and other handlers."""
    record = logging.LogRecord(_OWN_LOGGER, level, "", 0, message, None, None)
    for handler in logging.getLogger().handlers:
        if isinstance(handler, _Console | _File) and level >= handler.level:
            handler.handle(record)


def _file_of(owner: str) -> _File:
    return next((each for each in _files() if each.owner == owner), None) or _File(owner)


def _add_handlers(file: _File, level: int, rank: int) -> None:
    root = logging.getLogger()
    root.handlers = [each for each in root.handlers if not isinstance(each, _Console)]
    console = _Console()
    # Every rank runs the same script, so the others' routine lines would repeat rank 0's.
    is_quiet = rank > 0 and not file.writes_to(sys.stdout)
    console.threshold = max(level, logging.WARNING) if is_quiet else level
    file.setLevel(level)
    origin = f"[rank {rank}] " if rank else ""
    formatter = logging.Formatter(
        f"%(asctime)s {origin}%(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S"
    )
    for handler in (console, file):
        handler.setFormatter(formatter)
        root.addHandler(handler)
    _watch_standard_error()


def log_exception(error: BaseException | None) -> None:
    """Put a traceback in the log files, once however often it is passed on."""
    if isinstance(error, Exception) and not vars(error).get(_IS_LOGGED):
        vars(error)[_IS_LOGGED] = True
        _copy_to_files(logging.ERROR, "An exception was raised", error)


class _AsBefore(logging.Filter):
    """Keeps from a user's handler the lines that exist only since we lowered the root's level."""

    level: int | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        root = logging.getLogger()
        if root.level != self.level or record.levelno >= logging.WARNING:
            return True
        return any(logger.level for logger in _loggers_of(record) if logger is not root)


_AS_BEFORE = _AsBefore()


class _Console(logging.StreamHandler):  # type: ignore[type-arg]  # Not generic in Python 3.10.
    """Standard output as it is when a line comes, since notebooks and tests replace it."""

    threshold = logging.NOTSET

    def __init__(self) -> None:
        logging.Handler.__init__(self)

    @property
    def stream(self) -> IO[str]:
        return sys.stdout

    def filter(self, record: logging.LogRecord) -> bool:
        if any(map(_prints, _users_streams(record))):
            if any(file.owner == "script" for file in _files()):
                _adopt_library_loggers()  # One of them may have been imported since.
            return False
        return record.levelno >= self.threshold and sys.stdout is not None


class _File(logging.Handler):
    """Appends to a file that can change, and holds the lines that come before there is one."""

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.owner = owner
        self._path: Path | None = None
        self._identity: tuple[int, int] | None = None
        self._latest: logging.LogRecord | None = None
        self._held: deque[str] = deque(maxlen=_HELD_LINES)

    def move_to(self, path: Path | None) -> None:
        if path is None:
            self._path = self._identity = None
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with _open(path) as file:
                self._path, self._identity = path.absolute(), _identity(file)
                if not self._is_redundant():
                    file.writelines(self._held)
        except OSError as error:
            raise ArgumentError(
                f"The log {path} cannot be written ({error.strerror}). Choose another file."
            ) from error
        self._held.clear()

    def writes_to(self, stream: object) -> bool:
        return self._identity is not None and self._identity == _identity(stream)

    def emit(self, record: logging.LogRecord) -> None:
        is_new = record is not self._latest  # It may be on a library's logger and on the root.
        self._latest = record
        if is_new and not self._is_redundant() and not self._is_written_by_user(record):
            self.write(record)

    def write(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record) + "\n"
            if self._path is None:
                self._held.append(line)
            elif self._path.parent.exists():  # A run's folder may be deleted before we exit.
                with _open(self._path) as file:
                    file.write(line)
        except Exception:
            self.handleError(record)

    def is_second(self) -> bool:
        """Whether another owner's log is this same file."""
        twins = [each for each in _files() if each._identity == self._identity]
        return self._identity is not None and any(each.owner < self.owner for each in twins)

    def _is_written_by_user(self, record: logging.LogRecord) -> bool:
        return any(self.writes_to(each.stream) for each in _users_streams(record))

    def _is_redundant(self) -> bool:
        return self.writes_to(sys.stdout) or self.is_second()


def _open(path: Path) -> IO[str]:
    return path.open("a", encoding="utf-8", errors="backslashreplace")


def _identity(stream: Any) -> tuple[int, int] | None:
    try:
        status = os.fstat(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _files() -> list[_File]:
    return [each for each in logging.getLogger().handlers if isinstance(each, _File)]


def _prints(handler: logging.Handler) -> bool:
    terminals = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return isinstance(handler, logging.StreamHandler) and handler.stream in terminals


def _adopt_library_loggers() -> None:
    for logger in map(logging.getLogger, _SELF_PRINTING):
        # By type, since the stream that one took at import may have been replaced since.
        logger.handlers = [h for h in logger.handlers if type(h) is not logging.StreamHandler]
        logger.propagate = True


def _loggers_of(record: logging.LogRecord) -> Iterator[logging.Logger]:
    """Yield the record's logger and its ancestors."""
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None:
        yield logger
        logger = logger.parent


def _users_streams(record: logging.LogRecord) -> Iterator[logging.StreamHandler[Any]]:
    """Yield the handlers other than ours that write this record to a stream."""
    if record.name == _OWN_LOGGER:
        return
    for logger in _loggers_of(record):
        for handler in logger.handlers:
            if not isinstance(handler, logging.StreamHandler) or isinstance(handler, _Console):
                continue
            is_held_back = _AS_BEFORE in handler.filters and not _AS_BEFORE.filter(record)
            if record.levelno >= handler.level and not is_held_back:
                yield handler
        if not logger.propagate:
            return


def _copy_to_files(level: int, message: str, error: BaseException | None = None) -> None:
    """Log what Python prints to standard error itself, which the console must not repeat."""
    details = None if error is None else (type(error), error, error.__traceback__)
    record = logging.LogRecord("root", level, "", 0, message, None, details)
    for file in _files():
        # torch.distributed swaps sys.stderr for a buffer while its exception hook runs.
        is_printed_there = file.writes_to(sys.stderr) or file.writes_to(sys.__stderr__)
        if level >= file.level and not (is_printed_there or file.is_second()):
            file.write(record)


class _Tap:
    """Stands in for one of Python's hooks: calls ``copy``, then the hook that was there."""

    def __init__(self, hook: Any, copy: Any) -> None:
        self._hook, self._copy = hook, copy

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._copy(*args)
        self._hook(*args, **kwargs)


def _watch_standard_error() -> None:
    hooks: list[tuple[object, str, Any]] = [
        (sys, "excepthook", lambda _, error, __: log_exception(error)),
        (threading, "excepthook", lambda details: log_exception(details.exc_value)),
        (warnings, "showwarning", _log_warning),
    ]
    for module, name, copy in hooks:
        # After logging.captureWarnings(True), warnings reach the files by themselves.
        hook = getattr(module, name)
        if getattr(hook, "__module__", None) not in (__name__, "logging"):
            setattr(module, name, _Tap(hook, copy))


def _log_warning(message: object, category: type, filename: str, line: int, *_: object) -> None:
    _copy_to_files(logging.WARNING, f"{filename}:{line}: {category.__name__}: {message}")
