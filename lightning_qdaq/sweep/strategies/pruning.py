"""Which first trials pause early, and which of them go on. docs/racing.md explains the rule.

Here a lower value is better.
"""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Sequence
from typing import TypeVar

from lightning_qdaq.objective import Objective
from lightning_qdaq.store.record import Record

_Item = TypeVar("_Item")
_GOLDEN = (math.sqrt(5) - 1) / 2

# The shares of a whole trial after which a curve is checked.
CHECKS = (0.1, 0.3)
# So many of the best finished curves show how well an early place foretells the end.
_WITNESSES = 2
# A curve goes on if its place is at most this many times the worst that a witness had.
_LENIENCE = 2


def spread(items: Sequence[_Item]) -> list[_Item]:
    """Return ``items`` in an order whose every start samples all of them about evenly.

    In a grid that improves from first to last, each curve would otherwise lead when it is checked.
    """
    return [items[i] for i in sorted(range(len(items)), key=lambda i: (i + 1) * _GOLDEN % 1)]


def checks_at(length: int) -> list[int]:
    """Return after how many reports a curve is checked, if whole ones have ``length``."""
    reports = {max(math.ceil(round(length * share, 6)), 2) for share in CHECKS}
    return sorted(count for count in reports if count < length)


def forecast(best: Sequence[float], length: int) -> float:
    """Return where a curve ends if each doubling of time gains as much as the last one did.

    ``best`` holds the best value so far after each report, and has at least two.
    """
    now, before = len(best), len(best) // 2
    if not math.isfinite(best[before - 1]):
        return best[-1]
    gain = (best[before - 1] - best[-1]) / math.log(now / before)
    return best[-1] - gain * math.log(length / now)


class TrialCurve:
    """One trial's values of the monitor, read at a cost per report that does not grow.

    Attributes:
        values: As they were reported.
        best: After each of them the best finite one so far, signed so that lower is better.
    """

    def __init__(self, objective: Objective) -> None:
        self.values: list[float] = []
        self.best: list[float] = []
        self._objective = objective
        self._places: list[int] = []  # Of the values, in the history.
        self._attempts = 0
        self._read = 0

    def update(self, record: Record) -> None:
        """Catch up with the trial's history."""
        # A new attempt may have rewritten anything, and a running one its last entry.
        is_same_attempt = self._attempts == len(record.attempts)
        start = max(min(self._read, record.length) - 1, 0) if is_same_attempt else 0
        while self._places and self._places[-1] >= start:
            del self._places[-1], self.values[-1], self.best[-1]
        for place in range(start, record.length):
            value = record.entries[place].get(self._objective.monitor or "")
            if isinstance(value, int | float):
                loss = self._objective.sort_key(value)
                self._places.append(place)
                self.values.append(value)
                self.best.append(min(loss, self.best[-1]) if self.best else loss)
        self._attempts, self._read = len(record.attempts), record.length

    def at(self, reports: int) -> float:
        """Return the best value after so many reports, or at its end if that came sooner."""
        return self.best[min(reports, len(self.best)) - 1]


class Pruner:
    """Follows the first trial of each row, and judges the curves.

    Attributes:
        length: The number of reports in the longest finished curve; 0 until there is one.
    """

    def __init__(self, objective: Objective) -> None:
        self.length = 0
        self._objective = objective
        self._curves: dict[str, TrialCurve] = {}
        self._finished: dict[str, float] = {}  # The score of each row whose curve is whole.

    def follow(self, row: str, record: Record) -> TrialCurve:
        """Catch up with the history of the row's first trial, and return its curve."""
        if row not in self._curves:
            self._curves[row] = TrialCurve(self._objective)
        self._curves[row].update(record)
        return self._curves[row]

    def finish(self, row: str, score: float) -> None:
        """Note that the row's curve is whole, and the trial's score."""
        if self._curves[row].best:
            self._finished[row] = score
            self.length = max(self.length, len(self._curves[row].best))

    def forget(self, row: str) -> None:
        """Let a row that has failed be no measure for the others."""
        self._curves.pop(row, None)
        self._finished.pop(row, None)

    def reports(self, row: str) -> int:
        return len(self._curves[row].best) if row in self._curves else 0

    def has_checks_ahead(self, row: str) -> bool:
        """Return whether the curve may yet pause. At its last check it may just have done so."""
        return any(self.reports(row) <= check for check in checks_at(self.length))

    def is_at_check(self, row: str) -> bool:
        return self.reports(row) in checks_at(self.length)

    def promising(self, rows: Sequence[str], unstarted: int = 0) -> list[str]:
        """Return those of ``rows`` that deserve to go on, the most promising first.

        Each is judged at the last check that it has passed, so one that has passed none is left
        out. Until enough curves have finished, all the others deserve it. ``unstarted`` says how
        many curves are still to come.
        """
        checks = checks_at(self.length)
        rows = [row for row in rows if self.reports(row) >= min(checks, default=0)]
        witnesses = heapq.nsmallest(_WITNESSES, self._finished, key=self._finished.__getitem__)
        if len(witnesses) < _WITNESSES or not rows:
            return list(rows)
        best_end = min(self._curves[row].best[-1] for row in witnesses)
        places: dict[str, tuple[int, int]] = {}
        judged: set[str] = set()
        for check in reversed(checks):
            field = self._field(check)
            worst = max(_place(self._curves[row].at(check), field) for row in witnesses)
            limit = _LENIENCE * worst
            if unstarted >= len(field):
                # Among the first few curves, all would pass. The last of them wait for the others.
                limit = min(limit, (worst + len(field)) // 2)
            for row in rows:
                if row in judged or self.reports(row) < check:
                    continue
                judged.add(row)
                curve = self._curves[row]
                place = _place(curve.at(check), field)
                is_near = place <= limit and math.isfinite(curve.at(check))
                if is_near or forecast(curve.best[:check], self.length) < best_end:
                    places[row] = place, -check
        return sorted(places, key=places.__getitem__)

    def _field(self, check: int) -> list[float]:
        """Return the values of all curves that have come as far as the check, the best first."""
        return sorted(
            curve.at(check)
            for row, curve in self._curves.items()
            if len(curve.best) >= check or row in self._finished
        )


def _place(value: float, field: Sequence[float]) -> int:
    """Return the value's place in the field, from 1. Equal values share the last of their places.

    So where a warm-up leaves all curves alike, the witnesses are last, and nobody pauses.
    """
    return bisect.bisect_right(field, value)
