"""Axes of the page's charts: from a number to a position, and round numbers to label."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_MARGIN = 0.04
_MOST_TICKS = 8


@dataclass(frozen=True, slots=True)
class Axis:
    """From ``low`` to ``high``, which are exponents of ten if ``log`` is set."""

    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    log: bool = False

    def fraction(self, value: float) -> float:
        """Return where ``value`` lies, from 0 to 1. What lies outside is held at the edge."""
        if self.log:
            value = math.log10(value) if value > 0 else self.low
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))


def number_axis(
    title: str, values: Iterable[float], *, log: bool = False, whole: bool = False
) -> Axis:
    """Return an axis that holds ``values``. With ``whole``, only whole numbers are labelled."""
    known = [math.log10(value) if log else value for value in values if not math.isnan(value)]
    low, high = min(known, default=0.0), max(known, default=1.0)
    if high - low <= max(abs(high) * 1e-9, 1e-300):
        room = 1.0 if whole or abs(high) < 1e-200 else abs(high) / 10
    else:
        room = (high - low) * _MARGIN
    low, high = low - room, high + room

    rough = (high - low) / _MOST_TICKS
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    if whole or log:
        step = max(1.0, step)
    marks = [count * step for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    ticks = [10.0**mark for mark in marks] if log else marks
    return Axis(title, low, high, [(tick, f"{tick:.11g}") for tick in ticks], log)


def category_axis(title: str, labels: Sequence[str], *, downwards: bool = False) -> Axis:
    """Return an axis with the labels at 0, 1, 2 and so on."""
    ends = (-0.5, len(labels) - 0.5)
    low, high = reversed(ends) if downwards else ends
    return Axis(title, low, high, list(enumerate(labels)))
