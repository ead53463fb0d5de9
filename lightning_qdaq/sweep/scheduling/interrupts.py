"""Hold back Ctrl-C and its kin until the trials have ended, then let them act as usual."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from lightning_qdaq.system.signals import STOP_SIGNALS


class Interrupts:
    """A context in which stop signals are noted in ``received``, and told to ``notify``."""

    def __init__(self, notify: Callable[[int], None]) -> None:
        self.received: list[int] = []
        self._notify = notify
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                handler = signal.getsignal(number)
                # What nohup ignores stays ignored, and SIGUSR1 may mean anything to its handler.
                has_other_use = callable(handler) and number.name == "SIGUSR1"
                if handler not in (signal.SIG_IGN, None) and not has_other_use:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def insisted(self) -> bool:
        """Whether Ctrl-C came on top of another signal. Others often come twice by themselves."""
        return signal.SIGINT in self.received[1:]

    def pass_on(self) -> None:
        """Call after leaving the context."""
        if self.received:
            signal.raise_signal(self.received[0])

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        self._notify(number)
