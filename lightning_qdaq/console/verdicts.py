"""The verdict so far, for the top of the live view."""

from __future__ import annotations

import shutil
import textwrap
import time
from collections import Counter
from collections.abc import Callable

from lightning_qdaq.analysis.results import SweepResults
from lightning_qdaq.text import counted

_TIME_SHARE = 0.02  # Ranking a large sweep takes time, of which the launcher spends at most this.
_MOST_SENTENCES = 2  # With more groups it gives their number in each state.


class LiveVerdict:
    """Ranks the sweep again when trials have ended, but no more often than it can afford."""

    def __init__(self, read_results: Callable[[], SweepResults]) -> None:
        self._read_results = read_results
        self._sentences: list[str] = []
        self._is_current = False
        self._due = 0.0

    def expire(self) -> None:
        """Note that a trial has ended."""
        self._is_current = False

    def lines(self) -> list[str]:
        """Return the verdict, wrapped to the terminal's width, once a trial has a score."""
        if not self._is_current and time.monotonic() >= self._due:
            began = time.process_time()
            self._sentences = _sentences(self._read_results())
            self._is_current = True
            # The first time includes importing SciPy, and must not hide the verdict for long.
            pause = min((time.process_time() - began) / _TIME_SHARE, 60 if self._due else 1)
            self._due = time.monotonic() + pause
        width = shutil.get_terminal_size().columns - 1
        return [line for text in self._sentences for line in textwrap.wrap(text, max(width, 20))]


def _sentences(results: SweepResults) -> list[str]:
    if not any(trial.status == "completed" for trial in results):
        return []
    sentences = results.verdict_lines
    if len(sentences) <= _MOST_SENTENCES:
        return sentences
    states = Counter(group.verdict.state for group in results.groups)
    listed = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
    return [f"{counted(len(sentences), 'group')}: {listed}. qdaq status gives each verdict."]
