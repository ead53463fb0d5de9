"""When to look again at SLURM's queue, and at a job's files: ever less often while all is quiet."""

from __future__ import annotations

import math
import os

from lightning_qdaq.errors import ArgumentError

LEAST_PAUSE_VARIABLE = "QDAQ_SLURM_POLL_SECONDS"
SHORTEST_PAUSE = 1.0
# Well within the five minutes for which SLURM remembers a job's end.
LONGEST_PAUSE = 120.0
_SETTLE_SECONDS = 0.3  # From a job's last word until it has left the queue.
_MOST_LEAST_PAUSE = 3600.0
_FILE_PAUSES = (0.2, 2.0)
_FILE_PAUSE_SHARE = 0.02


def least_pause() -> float:
    """Return the seconds that the site wants at least between two calls of ``squeue``."""
    text = os.environ.get(LEAST_PAUSE_VARIABLE) or "0"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _MOST_LEAST_PAUSE:
        raise ArgumentError(
            f"{LEAST_PAUSE_VARIABLE} must be a number of seconds from 0 to "
            f"{_MOST_LEAST_PAUSE:g}, not {text!r}."
        )
    return seconds


def file_pause(quiet_seconds: float) -> float:
    """Return how long to wait before reading a file again that has been unchanged for so long."""
    shortest, longest = _FILE_PAUSES
    return min(max(quiet_seconds * _FILE_PAUSE_SHARE, shortest), longest)


class PollSchedule:
    """The pause between two calls of ``squeue`` doubles until something happens.

    Progress and results do not wait for a poll. Every ``now`` is a time of the monotonic clock.
    """

    def __init__(self) -> None:
        self._least = least_pause()
        self._pause = SHORTEST_PAUSE
        self._last = self._next = -math.inf

    def is_due(self, now: float) -> bool:
        return now >= max(self._next, self._last + self._least)

    def note_poll(self, now: float) -> None:
        self._last = now
        self._next = now + self._pause
        self._pause = min(2 * self._pause, LONGEST_PAUSE)

    def hurry(self, now: float, within: float = SHORTEST_PAUSE) -> None:
        """Poll soon and often, because something is about to change in the queue."""
        self._pause = min(self._pause, within)
        self._next = min(self._next, max(self._last + within, now + _SETTLE_SECONDS))

    def check_again(self) -> None:
        """Poll once more soon, and then go on as before."""
        self._next = min(self._next, self._last + SHORTEST_PAUSE)

    def postpone(self, now: float) -> None:
        """Leave a controller that is in trouble a whole pause."""
        self._next = now + self._pause

    def finish(self, now: float) -> None:
        """Poll at once and often, since someone waits for the last jobs to leave the queue."""
        self._least = 0.0
        self._pause = SHORTEST_PAUSE / 2
        self._next = now + _SETTLE_SECONDS
