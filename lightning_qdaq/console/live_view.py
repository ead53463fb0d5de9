"""The live view: what runs where, what has ended, and how long the rest will take."""

from __future__ import annotations

import io
import time
from collections.abc import Callable
from contextlib import redirect_stderr

from lightning_qdaq.analysis.failures import cause_of
from lightning_qdaq.console.screens import Screen
from lightning_qdaq.console.verdicts import LiveVerdict
from lightning_qdaq.errors import warn
from lightning_qdaq.store.history import monitored
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.text import show_duration, show_slot

_PLAIN_SECONDS = 15.0  # Between two plain lines about one running trial.
_NAME_WIDTH = 48


class LiveView:
    """Failures and reasons to wait are shown even when ``verbose`` is off.

    Attributes:
        kept: How many of the call's trials the folder held already.
        verdict: What stands at the top, for a sweep that ranks.
    """

    def __init__(
        self, screen: Screen, state: SweepState, clock: Callable[[], float], *, verbose: bool
    ) -> None:
        self.kept = 0
        self.verdict: LiveVerdict | None = None
        self._screen = screen
        self._clock = clock
        self._sweep = state
        self._verbose = verbose
        self._running: dict[str, Record] = {}
        self._last_said: dict[str, float] = {}
        self._done = 0
        self._failed: set[str] = set()
        self._causes: dict[str, str] = {}  # The trial that was shown with each.
        self._remaining = 0
        self._lanes = 1  # The most trials that have run at once.
        self._durations = (0, 0.0)  # How many attempts have succeeded, and in how many seconds.
        self._obstacles: list[str] = []
        self._told: set[str] = set()
        self._next_draw = 0.0

    def say(self, text: str) -> None:
        self._screen.say(text)
        self._next_draw = 0.0

    def say_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.say(text)

    def warn(self, text: str) -> None:
        # Python would write it to the terminal itself, and wait if that is stalled.
        with redirect_stderr(io.StringIO()) as shown:
            warn(text)
        if shown.getvalue():
            self.say(shown.getvalue().rstrip())

    def warn_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.warn(text)

    def close(self) -> None:
        self._screen.draw([])

    def started(self, record: Record, remaining: int) -> None:
        self._running[record.trial.id], self._remaining = record, remaining
        self._failed.discard(record.trial.id)
        self._lanes = max(self._lanes, len(self._running))
        if self._is_plain:
            self._last_said[record.trial.id] = -_PLAIN_SECONDS  # Its first report is news.
            self.say(f"{self._label(record)}: started")

    def reported(self, record: Record) -> None:
        if self._is_plain and time.monotonic() - self._last_said[record.trial.id] >= _PLAIN_SECONDS:
            self._last_said[record.trial.id] = time.monotonic()
            state = self._state(record)
            if state:
                self.say(f"{self._label(record)}: {state}")

    def ended(self, record: Record, remaining: int, *, again: bool) -> None:
        del self._running[record.trial.id]
        self._last_said.pop(record.trial.id, None)
        if self.verdict:
            self.verdict.expire()
        self._remaining = remaining
        seconds = record.attempts[-1].end - record.attempts[-1].start
        if record.is_kept:
            self._done += 1
            self._durations = (self._durations[0] + 1, self._durations[1] + seconds)
        elif record.has_failed and not again:
            self._failed.add(record.trial.id)
        verb = "timed out" if record.status == "timeout" else record.status
        news = f"{self._label(record)}: {verb} after {show_duration(seconds)}"
        if record.error:
            log = f"\nLog: {self._sweep.log(record)}" if record.trial.log else ""
            news += ", and will be tried again" if again else ""
            cause = cause_of(record.error)
            if cause in self._causes:
                self.say(f"{news}: the same cause as for {self._causes[cause]}.{log}")
            else:
                self._causes[cause] = record.trial.name
                self.say(f"{news}\n{record.error}{log}")
        elif self._is_plain:
            self.say(f"{news}{self._score(record)} [{self._totals()}]")

    def tick(self, remaining: int, obstacles: list[str]) -> None:
        self._remaining, self._obstacles = remaining, obstacles
        if self._screen.refresh is None or not self._running:
            # Figures after a colon, such as free memory, change without being news.
            news = [text for text in obstacles if text.split(":")[0] not in self._told]
            self._told.update(text.split(":")[0] for text in news)
            for text in news:
                self.say(f"{'Passing over a slot' if self._running else 'Waiting'}: {text}.")
        if self._screen.refresh and time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + self._screen.refresh
            self._screen.draw(self._table())

    @property
    def _is_plain(self) -> bool:
        return self._verbose and self._screen.refresh is None

    def _table(self) -> list[str]:
        records = sorted(self._running.values(), key=lambda record: record.attempts[-1].lane)
        labels = [self._label(record) for record in records]
        width = max(map(len, labels), default=0)
        rows = [
            f"{label:{width}}  {self._state(r)}" for label, r in zip(labels, records, strict=True)
        ]
        verdict = self.verdict.lines() if self.verdict else []
        return [*verdict, *rows, *self._obstacles, self._totals()]

    def _label(self, record: Record) -> str:
        name = record.trial.name
        if len(name) > _NAME_WIDTH:
            name = f"{name[: _NAME_WIDTH - 15]}...{name[-12:]}"
        attempt = f" (attempt {len(record.attempts)})" if len(record.attempts) > 1 else ""
        return f"{show_slot(record.attempts[-1].slot)}  {name}{attempt}"

    def _state(self, record: Record) -> str:
        monitor = self._sweep.calls[-1].monitor
        recent = record.entries[max(record.length - 100, 0) : record.length]
        parts = []
        for name in ("epoch", monitor):
            entries = monitored(recent, name)
            if name and entries:
                parts.append(f"{name} {entries[-1][name]:.4g}")
        return "  ".join(parts)

    def _score(self, record: Record) -> str:
        score, objective = self._sweep.score(record), self._sweep.objective
        if score.value is None:
            return ""
        is_best = record.returned is None and objective.score in (None, "best")
        name = f"best {objective.monitor}" if is_best else "score"
        return f", {name} {score.value:.4g}"

    def _totals(self) -> str:
        done, failed = self.kept + self._done, len(self._failed)
        total = done + failed + len(self._running) + self._remaining
        # A race ends when it has its answer, mostly long before the trials that it could run.
        bound = "at most " if self._sweep.calls[-1].races and self._remaining else ""
        text = f"{done} of {bound}{total} done, {failed} failed"
        if self._durations[0] and (self._running or self._remaining):
            text += f", {bound}about {show_duration(self._seconds_left())} left"
        return text

    def _seconds_left(self) -> float:
        mean, now = self._durations[1] / self._durations[0], self._clock()
        rest = [max(mean - (now - r.attempts[-1].start), 0) for r in self._running.values()]
        return max([(sum(rest) + self._remaining * mean) / self._lanes, *rest])
