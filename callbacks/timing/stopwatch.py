"""Durations of labelled blocks of code."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_qdaq.callbacks.timing.clocks import Stretch


@dataclass
class _Durations:
    """Running statistics by Welford's method. The fields are also the format in checkpoints."""

    count: int = 0
    total: float = 0.0
    squared_deviations: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0

    @property
    def std(self) -> float:
        if self.count < 2:
            return math.nan
        return math.sqrt(max(self.squared_deviations, 0.0) / (self.count - 1))

    def add(self, seconds: float) -> None:
        deviation = seconds - self.mean
        self.count += 1
        self.total += seconds
        self.squared_deviations += deviation * (seconds - self.mean)


@dataclass
class _Label:
    durations: _Durations = field(default_factory=_Durations)
    unread: deque[Stretch] = field(default_factory=deque)

    def collect(self, wait: bool) -> _Durations:
        while self.unread and (wait or self.unread[0].is_ready()):
            self.durations.add(self.unread.popleft().seconds())
        return self.durations

    def __reduce__(self) -> tuple[Any, ...]:
        return _Label, (self.collect(wait=True),)  # Events cannot be pickled.


class Stopwatch:
    """Statistics per label, in constant memory however often a label runs."""

    def __init__(self) -> None:
        self._labels: dict[str, _Label] = {}

    def add(self, label: str, span: Stretch, skip_first: bool) -> int:
        """Record a finished span without waiting for it; return how many runs now count."""
        if label not in self._labels:
            self._labels[label] = _Label()
            if skip_first:
                return 0
        entry = self._labels[label]
        entry.unread.append(span)
        return entry.collect(wait=False).count + len(entry.unread)

    def transcript(self) -> list[dict[str, Any]]:
        return [
            {"event": label, "instances": d.count, "mean": d.mean, "std": d.std, "total": d.total}
            for label, d in self._durations().items()
        ]

    def state(self) -> dict[str, dict[str, float]]:
        return {str(label): asdict(durations) for label, durations in self._durations().items()}

    def restore(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        """Take over the labels that have not run here: the others' runs may be in both."""
        for label, fields in state.items():
            self._labels.setdefault(label, _Label(_Durations(**fields)))

    def _durations(self) -> dict[str, _Durations]:
        collected = {label: entry.collect(wait=True) for label, entry in self._labels.items()}
        return {label: durations for label, durations in collected.items() if durations.count}
