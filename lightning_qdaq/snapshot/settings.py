"""The settings that a script makes in Python and its libraries, for a fresh interpreter.

Each ``_capture_*`` function returns a call that restores them, or ``None`` if there are none.
"""

from __future__ import annotations

import logging
import multiprocessing
import signal
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from lightning_qdaq.private import library_settings
from lightning_qdaq.snapshot import torch_settings
from lightning_qdaq.snapshot.project import Project, is_users

Restore = Callable[[], object]

_PILLOW_SETTINGS = {"PIL.ImageFile": "LOAD_TRUNCATED_IMAGES", "PIL.Image": "MAX_IMAGE_PIXELS"}


def capture(project: Project) -> dict[str, Restore]:
    """Return a call for each kind of setting, by a name that the user would know."""
    found: dict[str, Restore] = {
        "the recursion limit": partial(sys.setrecursionlimit, sys.getrecursionlimit()),
        "the warning filters": _capture_warnings(),
        "the signal handlers": partial(install_signal_handlers, users_signal_handlers()),
        **_capture_loggers(project),
    }
    start_method = multiprocessing.get_start_method(allow_none=True)
    if start_method:
        found["the start method"] = partial(multiprocessing.set_start_method, start_method, True)
    for module, name in _PILLOW_SETTINGS.items():
        if module in sys.modules:
            value = getattr(sys.modules[module], name)
            found[f"{module}.{name}"] = partial(setattr, sys.modules[module], name, value)
    for module, capture_library in _LIBRARIES.items():
        restore = capture_library() if module in sys.modules else None
        if restore:
            found[f"the settings of {module}"] = restore
    if "torch" in sys.modules:
        found |= torch_settings.capture()
    return found


def users_signal_handlers() -> dict[int, Any]:
    """Return the signal handlers that the user has written. A library's serve its own process."""
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    return {
        n: handler for n, handler in handlers.items() if callable(handler) and is_users(handler)
    }


def install_signal_handlers(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _capture_warnings() -> Restore:
    filters = []
    for action, message, categories, module, line in warnings.filters:
        if not isinstance(categories, tuple):
            categories = (categories,)
        for category in categories:
            name = (category.__module__, category.__qualname__)
            filters.append((action, message, name, module, line))
    return partial(_restore_warnings, filters)


def _restore_warnings(filters: list[Any]) -> None:
    restored = []
    for action, message, (home, name), module, line in filters:
        # A library that is not imported here adds its own filters when it is.
        category = getattr(sys.modules.get(home), name, None)
        if category:
            restored.append((action, message, category, module, line))
    warnings.resetwarnings()  # This also tells Python that the filters have changed.
    warnings.filters.extend(restored)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _LoggerState:
    """Calling it restores one logger. A library's own handlers come with the library's import."""

    name: str | None
    level: int
    propagate: bool
    disabled: bool
    filters: list[Any]
    handlers: list[logging.Handler]
    is_librarys: bool

    def __call__(self) -> None:
        logger = logging.getLogger(self.name)
        logger.setLevel(self.level)
        logger.propagate, logger.disabled = self.propagate, self.disabled
        kept = [h for h in logger.handlers if not _is_sent(h, is_librarys=self.is_librarys)]
        logger.handlers = [*kept, *self.handlers]
        logger.filters = [*(f for f in logger.filters if not is_users(f)), *self.filters]


def _capture_loggers(project: Project) -> dict[str, Restore]:
    found: dict[str, Restore] = {
        "logging.disable": partial(logging.disable, logging.root.manager.disable)
    }
    libraries = sys.modules.keys() - project.modules - project.scripts.keys()
    libraries.add("IPKernelApp")  # A notebook's kernel logs under the name of its class.
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        if not isinstance(logger, logging.Logger):
            continue
        package = logger.name.partition(".")[0]
        is_librarys = package in libraries
        handlers = [h for h in logger.handlers if _is_sent(h, is_librarys=is_librarys)]
        filters = [own for own in logger.filters if is_users(own)]
        if handlers or filters or logger.level or logger.disabled or not logger.propagate:
            found[f"the logger {logger.name!r}"] = _LoggerState(
                name=None if logger is logging.root else logger.name,
                level=logger.level,
                propagate=logger.propagate,
                disabled=logger.disabled,
                filters=filters,
                handlers=handlers,
                is_librarys=is_librarys,
            )
    return found


def _is_sent(handler: logging.Handler, *, is_librarys: bool) -> bool:
    if is_users(handler):
        return True
    if type(handler).__module__ not in ("logging", "logging.handlers"):
        return False
    return isinstance(handler, logging.FileHandler) or not is_librarys


def _capture_numpy() -> Restore:
    import numpy

    printing = {
        name: value for name, value in numpy.get_printoptions().items() if value is not None
    }
    return partial(_restore_numpy, dict(numpy.geterr()), printing)


def _restore_numpy(errors: dict[str, Any], printing: dict[str, Any]) -> None:
    import numpy

    numpy.seterr(**errors)
    numpy.set_printoptions(**printing)


def _capture_pandas() -> Restore | None:
    changed = library_settings.changed_pandas_options()
    return partial(_restore_pandas, changed) if changed else None


def _restore_pandas(changed: dict[str, object]) -> None:
    for name, value in changed.items():
        import_module("pandas").set_option(name, value)


def _capture_absl() -> Restore | None:
    flags = import_module("absl.flags").FLAGS
    return partial(_restore_absl, flags.flag_values_dict()) if flags.is_parsed() else None


def _restore_absl(values: dict[str, object]) -> None:
    flags = import_module("absl.flags")
    for name, value in values.items():
        if name not in flags.FLAGS:  # The script has defined it.
            flags.DEFINE_string(name, None, "", allow_override=True)
        flags.FLAGS[name].value = value
    flags.FLAGS.mark_as_parsed()


def _capture_gin() -> Restore | None:
    gin = import_module("gin")
    config = gin.config_str()
    return partial(gin.parse_config, config) if config.strip() else None


_LIBRARIES: dict[str, Callable[[], Restore | None]] = {
    "numpy": _capture_numpy,
    "pandas": _capture_pandas,
    "absl.flags": _capture_absl,
    "gin": _capture_gin,
}
