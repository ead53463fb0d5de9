"""When an attempt has timed out: by its ``timeout``, or by a silence as long as ``stall``."""

from __future__ import annotations

import math
import time
from pathlib import Path

from lightning_qdaq.runtime.messages import Rules

_STARTUP_SECONDS = 300.0  # What imports may take, beside the function's own limits.
_SUSPENSION_SECONDS = 2.0  # A loop that is late by more was not merely busy.


class Deadlines:
    """The time limits of one attempt. Every ``now`` is a time of the monotonic clock."""

    def __init__(self, rules: Rules, log: Path | None, now: float) -> None:
        self._timeout = rules.timeout or math.inf
        self._stall = rules.stall or math.inf
        self._log = log if rules.stall else None
        self._log_state: tuple[int, int] | None = None
        self._start = self._last_sign = now + _STARTUP_SECONDS

    @property
    def next(self) -> float:
        return min(self._start + self._timeout, self._last_sign + self._stall)

    def start(self, now: float) -> None:
        """Start the clocks: the function is being called."""
        self._start = self._last_sign = now

    def note_life(self, now: float) -> None:
        self._last_sign = max(self._last_sign, now)

    def excuse(self, seconds: float) -> None:
        """Do not count ``seconds`` that the trial has lost through no fault of its own."""
        self._start += seconds
        self._last_sign += seconds

    def missed(self, now: float) -> str | None:
        """Return the error if a limit has passed. Call it several times a second."""
        if self._has_log_changed():
            self.note_life(now)
        if now >= self._start + self._timeout:
            why = f"took longer than its timeout of {self._timeout:g} s"
        elif now >= self._last_sign + self._stall:
            why = (
                f"stalled: it was silent for {self._stall:g} s, with no report, output or "
                f"training step (stall={self._stall:g})"
            )
        else:
            return None
        return f"The trial {why}. Its log shows where it was."

    def _has_log_changed(self) -> bool:
        """Only that it has changed counts, since its times are those of another clock."""
        if self._log is None:
            return False
        try:
            status = self._log.stat()
        except OSError:
            return False
        before, self._log_state = self._log_state, (status.st_mtime_ns, status.st_size)
        return self._log_state != before


class SuspensionMeter:
    """Notices that a loop was suspended, which stops a job but not the monotonic clock."""

    def __init__(self) -> None:
        self._last_turn = time.monotonic()

    def seconds_lost(self, planned_wait: float) -> float:
        """Return for how long the turn that has just ended was suspended."""
        before, self._last_turn = self._last_turn, time.monotonic()
        delay = self._last_turn - before - planned_wait
        return delay if delay > _SUSPENSION_SECONDS else 0.0
