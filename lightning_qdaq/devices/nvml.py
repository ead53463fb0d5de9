"""Reach NVIDIA's management library. Unlike CUDA, it opens no context and spoils no fork.

Any of its calls can hang for ever on a failing GPU, so each is made in a ``Question``.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

from lightning_qdaq.errors import DeviceError

_THREAD = "qdaq-nvml"
_UNKNOWN_MODEL = "NVIDIA GPU"
_Answer = TypeVar("_Answer")


class Question(Generic[_Answer]):
    """A call in a thread of its own, which does not keep the process from exiting.

    No thread is left once it is answered, so that the process can still be forked safely.
    """

    def __init__(self, ask: Callable[[], _Answer]) -> None:
        self._asked = time.monotonic()
        self._answer: Future[_Answer] = Future()
        self._answered: float | None = None
        self._thread = threading.Thread(target=self._run, args=[ask], name=_THREAD, daemon=True)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        return self._answered is None and self._thread.is_alive()  # A fork has no such thread.

    @property
    def age(self) -> float:
        """Seconds since the answer came or, while there is none, since it was asked."""
        return time.monotonic() - (self._answered or self._asked)

    def wait(self, seconds: float) -> bool:
        """Whether it is answered, after waiting until at most ``seconds`` after it was asked."""
        self._thread.join(max(self._asked + seconds - time.monotonic(), 0))
        return self._answer.done()

    def answer(self) -> _Answer:
        """What the call returned or raised."""
        return self._answer.result(timeout=0)

    def _run(self, ask: Callable[[], _Answer]) -> None:
        try:
            self._answer.set_result(ask())
        except Exception as error:
            self._answer.set_exception(error)
        self._answered = time.monotonic()


def is_being_asked() -> bool:
    """Whether a thread is in NVML. It may hold locks there, which a fork would never get."""
    return any(thread.name == _THREAD for thread in threading.enumerate())


def connect() -> Any:
    """Return the initialised ``pynvml``, or ``None`` on a machine with no NVIDIA driver."""
    import pynvml

    try:
        # Never shut down: calls after the first only count, and starting anew can take a second.
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = isinstance(error, pynvml.NVMLError_LibraryNotFound)
        if absent and not os.path.exists("/dev/nvidiactl"):
            return None
        raise broken_driver(error) from error
    return pynvml


def broken_driver(reason: object) -> DeviceError:
    return DeviceError(
        f"The NVIDIA driver does not work: {reason}. See what nvidia-smi says, "
        "or pass devices='cpu' to do without GPUs."
    )


def handle_of(nvml: Any, name: str) -> Any:
    """Return the handle of the GPU that a mask calls ``name``."""
    if name.isdecimal():
        return nvml.nvmlDeviceGetHandleByIndex(int(name))
    try:
        return nvml.nvmlDeviceGetHandleByUUID(name)
    except nvml.NVMLError:
        # That search passes the other cards, and fails if one of those is lost.
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                card = nvml.nvmlDeviceGetHandleByIndex(index)
                if nvml.nvmlDeviceGetUUID(card) == name:
                    return card
        raise


def name_of(nvml: Any, handle: Any) -> str:
    """Return the card's model. Some drivers for WSL2 answer with bytes that are no text."""
    try:
        return optional_answer(nvml, "nvmlDeviceGetName", handle) or _UNKNOWN_MODEL
    except UnicodeDecodeError:
        return _UNKNOWN_MODEL


def if_told(nvml: Any, function: str, handle: Any) -> Any:
    """Return the answer, or ``None`` if this card, this driver or this user cannot have it."""
    if not hasattr(nvml, function):
        return None
    try:
        return getattr(nvml, function)(handle)
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
        return None
    except nvml.NVMLError_FunctionNotFound:  # The driver is older than pynvml.
        return None


def optional_answer(nvml: Any, function: str, handle: Any) -> Any:
    """Return the answer, or ``None`` after any error. It is for what says nothing of health.

    Under WSL2 a healthy card answers some questions with "Unknown Error".
    """
    try:
        return if_told(nvml, function, handle)
    except nvml.NVMLError:
        return None
