"""The one bound on how far a row may be ahead of the leader.

The race, ``Row.tied`` and the verdict all read it from ``Standings``, so they cannot disagree.
docs/racing.md explains the rule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from lightning_qdaq.analysis.statistics.inference import Noise, Sample, t_quantile
from lightning_qdaq.objective import Objective
from lightning_qdaq.outcomes import Mode

Margin = float | Literal["auto"] | None

# A row's variance counts the leaders' noise as so many degrees of freedom of its own.
_BORROWED_FREEDOM = 2
# The chance that a row's true mean lies beyond its reach, on one side.
_LEVEL_OF_ONE_LOOK = 0.0125
_LEVEL_OF_A_RACE = 0.01


@dataclass(frozen=True, slots=True)
class Standard:
    """How much evidence a lead takes.

    Attributes:
        looks: How often the scores could be judged before more seeds ran. Each look is a chance to
            be fooled. A full grid has one, and a race infinitely many.
        margin: A difference that is too small to matter. ``"auto"`` is the leaders' deviation.
    """

    looks: float = 1
    margin: Margin = None

    def level(self, seeds: int) -> float:
        """Return the one-sided significance level for a row with so many seeds."""
        after_every_seed = _LEVEL_OF_A_RACE / (1 + 5 * math.log(seeds))
        return max(_LEVEL_OF_ONE_LOOK / self.looks**2, after_every_seed)


@dataclass(frozen=True, slots=True)
class Entry:
    """What the standings need to know of a row.

    Attributes:
        score: Over the seeds that completed.
        lost: How many seeds failed, timed out or were cancelled.
        is_partial: Whether it waits for seeds that the other rows may have had already.
        may_lead: False for a row that a race has dropped for its scores.
    """

    score: Sample
    lost: int = 0
    is_partial: bool = False
    may_lead: bool = True

    @property
    def has_majority(self) -> bool:
        """Whether most of the seeds that have ended gave a score."""
        return self.score.n > self.lost


class Standings:
    """The order of some rows, and by how much each may truly be better than the leader.

    Rows are given by their index in ``entries``. Those without a finite mean have no place.

    Attributes:
        order: The leader, and then the others from best to worst.
    """

    def __init__(self, entries: Sequence[Entry], mode: Mode, standard: Standard) -> None:
        self.entries = entries
        self.standard = standard
        self._mode = mode
        self._sign = Objective(mode=mode).sign
        scored = [row for row, entry in enumerate(entries) if math.isfinite(entry.score.mean)]
        scored.sort(key=lambda row: -self._sign * entries[row].score.mean)
        self._by_mean = scored
        self.order = sorted(scored, key=lambda row: self._place(entries[row]))
        if self.order:
            leader = min(self.order, key=self._obstacles_to_leading)
            self.order.remove(leader)
            self.order.insert(0, leader)

    @property
    def leader(self) -> int:
        """The first row. There must be one."""
        return self.order[0]

    @cached_property
    def noise(self) -> Noise:
        """The noise between seeds, among the best rows."""
        return Noise.of(self.entries[row].score for row in self._by_mean)

    @property
    def margin(self) -> float | None:
        """The standard's margin as a number, or ``None`` if there is none or it is not known."""
        if self.standard.margin == "auto":
            return self.noise.std if self.noise.is_known else None
        return self.standard.margin

    def with_entries(self, entries: Sequence[Entry]) -> Standings:
        """Return the standings of other entries, by the same standard."""
        return Standings(entries, self._mode, self.standard)

    def regret(self, row: int) -> float:
        """Return the most by which the row may be better than the leader.

        It is negative if the row is clearly behind, and infinite while the noise is not known.
        """
        if self.entries[self.leader].score.n < 2:
            return math.inf
        regret = math.hypot(self.reach(self.leader), self.reach(row)) - self.gap(row)
        return math.inf if math.isnan(regret) else regret

    def is_tied(self, row: int) -> bool:
        """Return whether the seeds cannot tell that the row is behind the leader."""
        return self.regret(row) >= 0

    def is_open(self, row: int) -> bool:
        """Return whether the row may be better than the leader by more than the margin."""
        margin = self.margin
        return self.is_tied(row) if margin is None else self.regret(row) > margin

    def is_better(self, score: Sample, *, than: Sample) -> bool:
        return math.isfinite(score.mean) and self._sign * (score.mean - than.mean) > 0

    def gap(self, row: int) -> float:
        """Return how far the row's mean is behind the leader's."""
        return self._sign * (self.entries[self.leader].score.mean - self.entries[row].score.mean)

    def error(self, row: int) -> float:
        """Return the standard error of the row's mean."""
        score = self.entries[row].score
        return math.sqrt(self._variance(score) / score.n)

    def reach(self, row: int) -> float:
        """Return how far the row's true mean may lie from its mean so far.

        The leader's reach is longer, because the best of many owes more of its lead to luck.
        """
        score = self.entries[row].score
        rivals = self._close_rivals if row == self.leader else 1
        return self._reach(score, self.standard.level(score.n) / rivals)

    @cached_property
    def _close_rivals(self) -> int:
        leader = self.entries[self.leader].score
        reach = self._reach(leader, self.standard.level(leader.n))
        close = sum(self.gap(row) <= math.hypot(reach, self.reach(row)) for row in self.order[1:])
        return max(close, 1)

    def _variance(self, score: Sample) -> float:
        """A few seeds can be close by chance, so a small variance is drawn towards the leaders'."""
        own_freedom = score.n - 1
        own = score.variance if own_freedom else 0.0
        blend = own_freedom * own + _BORROWED_FREEDOM * self.noise.variance
        return max(own, blend / (own_freedom + _BORROWED_FREEDOM))

    def _reach(self, score: Sample, level: float) -> float:
        if not self.noise.is_known:
            return math.inf
        own_freedom = score.n - 1
        freedom = max(own_freedom, min(own_freedom + _BORROWED_FREEDOM, self.noise.freedom))
        return t_quantile(freedom, level) * math.sqrt(self._variance(score) / score.n)

    def _place(self, entry: Entry) -> float:
        """A row that lacks a seed is placed by the worst that its mean may be."""
        loss = -self._sign * entry.score.mean
        if entry.lost or entry.is_partial:
            return loss + self._reach(entry.score, _LEVEL_OF_ONE_LOOK)
        return loss

    def _obstacles_to_leading(self, row: int) -> tuple[bool, bool]:
        entry = self.entries[row]
        return not entry.has_majority, not entry.may_lead


def tied_with_best(samples: Sequence[Sample], mode: Mode, looks: float = 1) -> list[bool]:
    """Return for each sample whether it has the best mean, or cannot be told from that one."""
    standings = Standings([Entry(sample) for sample in samples], mode, Standard(looks))
    tied = {row for row in standings.order if standings.is_tied(row)}
    return [row in tied for row in range(len(samples))]
