"""What every benchmark shares: interleaved rounds, and a table of ratios against targets."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate


@dataclass(frozen=True)
class Figure:
    """Our measurement beside a peer's, and the bound that ``ours / theirs`` should keep."""

    work: str
    unit: str
    ours: float
    peer: str
    theirs: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def holds(self) -> bool:
        too_high = self.at_most is not None and self.ratio > self.at_most
        too_low = self.at_least is not None and self.ratio < self.at_least
        return not (too_high or too_low)

    @property
    def target(self) -> str:
        if self.at_most is None and self.at_least is None:
            return ""
        bound = f"≥ {self.at_least:g}" if self.at_most is None else f"≤ {self.at_most:g}"
        return bound if self.holds else f"{bound}: missed"


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Return each contender's median.

    They take turns, so that drift hits all of them alike, and every other round runs backwards, so
    that none always starts in the wake of the same one.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        for name in order:
            samples[name].append(contenders[name]())
        order.reverse()
    return {name: statistics.median(values) for name, values in samples.items()}


def table(figures: Sequence[Figure]) -> str:
    def amount(value: float, unit: str) -> str:
        return f"{value:,.0f} {unit}" if value >= 1000 else f"{value:.3g} {unit}"

    rows = [
        (
            f.work,
            amount(f.ours, f.unit),
            f.peer,
            amount(f.theirs, f.unit),
            f"{f.ratio:.3g}",
            f.target,
        )
        for f in figures
    ]
    headers = ("Work", "Ours", "Beside", "Theirs", "Ratio", "Target")
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)
