"""The signals that matter to a sweep, and how processes are ended with them."""

from __future__ import annotations

import math
import signal
from collections.abc import Callable

STOP_GRACE = 3.0  # Seconds from SIGTERM to SIGKILL.
# Signals by which a terminal or a job scheduler asks a whole job to stop.
STOP_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")
    if hasattr(signal, name)
)
# Makes a trial write the stacks of its threads to its log.
STACK_SIGNAL: int = getattr(signal, "SIGUSR2", signal.SIGABRT)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_death(who: str, number: int) -> str:
    hint = {
        "SIGKILL": " The kernel sends that when memory runs out; dmesg would show it.",
        "SIGSEGV": " That is a segmentation fault; the log may have the stack.",
    }.get(signal_name(number), "")
    return f"{who} was killed by {signal_name(number)}.{hint}"


class Termination:
    """Ends processes gracefully: SIGTERM, and SIGKILL if they outlast the grace period.

    Attributes:
        deadline: When SIGKILL is due, on the monotonic clock. Infinite if it is not.
    """

    def __init__(self, send_signal: Callable[[int], object]) -> None:
        self.deadline = math.inf
        self._send_signal = send_signal
        self._has_begun = False

    def begin(self, now: float) -> None:
        """Send SIGTERM. Later calls do nothing."""
        if not self._has_begun:
            self._has_begun = True
            self.deadline = now + STOP_GRACE
            self._send_signal(signal.SIGTERM)

    def poll(self, now: float) -> None:
        """Send SIGKILL if it is due."""
        if now >= self.deadline:
            self.deadline = math.inf
            self._send_signal(signal.SIGKILL)
