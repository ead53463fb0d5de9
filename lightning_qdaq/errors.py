"""The errors and warnings of this package."""

from __future__ import annotations

import inspect
import traceback
import warnings
from itertools import takewhile
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_qdaq.analysis.results import SweepResults


class QdaqError(Exception):
    """The base of every error of this package."""


class ArgumentError(QdaqError, ValueError):
    """An argument is wrong. The message says which, and what to pass."""


class DataError(QdaqError):
    """A data set is missing, damaged or cannot be downloaded."""


class DeviceError(QdaqError):
    """The GPU driver or the lock folder cannot be used."""


class DeviceTimeoutError(DeviceError, TimeoutError):
    """No device became free in the time allowed."""


class FolderError(QdaqError):
    """A sweep's folder cannot be read, written or continued."""


class SweepError(QdaqError):
    """Trials failed. ``results`` holds every trial, the completed ones included."""

    def __init__(self, message: str, results: SweepResults) -> None:
        super().__init__(message)
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.results)


class ScoreError(SweepError, ArgumentError):
    """The sweep has stopped because its scores would mislead. The message names the remedy."""


class TrialFailure(QdaqError):
    """Fails a trial with a message that says it all, so that a traceback would only hide it."""

    def __init__(self, message: str, *, signalled: bool = False, killed: bool = False) -> None:
        super().__init__(message)
        self.signalled = signalled  # A signal that asks processes to stop was the cause.
        self.killed = killed  # SIGKILL was.


class Pruned(SystemExit):
    """Ends a pruned trial. ``except Exception`` lets it pass, and a program exits quietly."""


def warn(text: str) -> None:
    """Warn at the user's line that called into the package."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    is_ours = (f.f_globals.get("__name__", "").startswith("lightning_qdaq.") for f in frames)
    warnings.warn(text, stacklevel=1 + len(list(takewhile(bool, is_ours))))
