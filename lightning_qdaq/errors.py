"""The errors that this package raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_qdaq.sweep.results import SweepResults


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
