"""Whether the winner really won."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from lightning_qdaq.analysis.labels import row_names, some
from lightning_qdaq.analysis.ranking import Row
from lightning_qdaq.analysis.statistics.bound import Standings
from lightning_qdaq.analysis.statistics.inference import Sample
from lightning_qdaq.text import counted, printable

State = Literal["decided", "within margin", "open"]

# The numbers of seeds per row at which the estimate tries whether the question would be settled.
_SEED_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 70, 100)


@dataclass(frozen=True, slots=True, repr=False)
class Verdict:
    """How sure it is that the first row is the best. It prints as one sentence.

    Attributes:
        state: ``"decided"`` if every other row is clearly behind, ``"within margin"`` if none can
            be better by more than the margin, and otherwise ``"open"``.
        winner: The first row, or ``None`` if no row has a finite score.
        rivals: The rows that may still be better than the first.
        regret: The most by which they may be: 0 when decided, and infinite with one seed.
        margin: The difference that is too small to matter, or ``None``.
        more_seeds: If it is open: about how many more, for all rows together, would settle it if
            the means stayed as they are. ``None`` if 100 for each row would not, or nothing is
            known of the noise.
    """

    state: State
    winner: Row | None
    rivals: tuple[Row, ...]
    regret: float
    margin: float | None = None
    more_seeds: int | None = None
    _sentence: str = field(default="", compare=False)

    @classmethod
    def of(cls, rows: Sequence[Row], metric: str) -> Verdict:
        """Return the verdict on the rows of one ranking, whose score is called ``metric``."""
        if not rows or not rows[0].leads or rows[0].standings is None:
            return cls("open", None, (), math.inf, _sentence="Open: no row has a finite score.")
        winner, standings = rows[0], rows[0].standings
        tied = [row for row in rows[1:] if row.tied]
        untried = [row for row in rows[1:] if _is_untried(row, standings)]
        regret = math.inf if untried else max((standings.regret(r.entry) for r in tied), default=0)
        margin = standings.margin
        state: State = "open"
        if not tied and not untried:
            state = "decided"
        elif margin is not None and regret <= margin:
            state = "within margin"
        more_seeds = None
        if state == "open" and not untried:
            more_seeds = _seeds_to_settle(standings)
        verdict = cls(state, winner, (*tied, *untried), float(regret), margin, more_seeds)
        return replace(verdict, _sentence=printable(_Wording(verdict, rows, metric).sentence()))

    def __repr__(self) -> str:
        return self._sentence


def _is_untried(row: Row, standings: Standings) -> bool:
    """Return whether the row has no score yet, and has not been given up."""
    if row.n or row.dropped is not None:
        return False
    # A contest drops the rows that it prunes, unless only its limit keeps them from going on.
    is_paused = row.trials[0].status == "pruned" and math.isinf(standings.standard.looks)
    return row.is_unfinished or is_paused


def _seeds_to_settle(standings: Standings) -> int | None:
    """Return how many more seeds would close every open row, if each kept its mean and noise."""
    if not standings.noise.is_known:
        return None
    entries = list(standings.entries)
    added = 0
    open_rows = [row for row in standings.order[1:] if standings.is_open(row)]
    for seeds in _SEED_COUNTS:
        for row in (standings.leader, *open_rows):
            score = standings.entries[row].score
            if entries[row].score.n < seeds:
                added += seeds - entries[row].score.n
                std = standings.error(row) * math.sqrt(score.n)
                entries[row] = replace(entries[row], score=Sample(score.mean, std, seeds))
        projected = standings.with_entries(entries)
        open_rows = [row for row in projected.order[1:] if projected.is_open(row)]
        if not open_rows:
            return added
    return None


class _Wording:
    """Puts a verdict that has a winner into a sentence."""

    def __init__(self, verdict: Verdict, rows: Sequence[Row], metric: str) -> None:
        self._verdict = verdict
        self._rows = rows
        self._metric = metric
        names = row_names(rows)
        self._winner = names[0]
        rivals = {row.entry for row in verdict.rivals}
        self._rivals = [name for name, row in zip(names, rows, strict=True) if row.entry in rivals]

    def sentence(self) -> str:
        verdict = self._verdict
        if verdict.state == "open":
            return f"Open: {self._doubt()}; {self._outlook()}."
        if verdict.state == "within margin":
            claim = (
                f"Within margin: {self._winner} leads, and no other configuration can be better by "
                f"more than {verdict.regret:.2g} in {self._metric} (the margin is "
                f"{verdict.margin:.2g})"
            )
        elif len(self._rows) == 1:
            return f"Decided: {self._winner} is the only configuration."
        else:
            claim = (
                f"Decided: {self._winner} has the best mean {self._metric} of "
                f"{len(self._rows):,} configurations{self._unscored()}"
            )
        return f"{claim}, {self._assumptions()}."

    def _doubt(self) -> str:
        rivals = f"{self._winner} leads, but {some(self._rivals, ', ')} may be better"
        if math.isinf(self._verdict.regret):
            return rivals
        return f"{rivals} by up to {self._verdict.regret:.2g} in {self._metric}"

    def _outlook(self) -> str:
        verdict = self._verdict
        untried = sum(row.n == 0 for row in verdict.rivals)
        if untried:
            return f"{counted(untried, 'configuration')} must still finish a seed"
        if verdict.more_seeds is not None:
            return f"about {counted(verdict.more_seeds, 'more seed')} in all would settle it"
        if math.isinf(verdict.regret):
            return (
                "with one seed nothing can be said of chance, and about 2 more seeds for each of "
                "the best would show the noise"
            )
        advice = "a margin" if verdict.margin is None else "a wider margin"
        return f"even {_SEED_COUNTS[-1]} seeds each might not settle it, but {advice} would"

    def _unscored(self) -> str:
        count = sum(not math.isfinite(r.score.mean) and not _is_pruned(r) for r in self._rows)
        return f" ({count:,} of them without a finite score)" if count else ""

    def _assumptions(self) -> str:
        seeds = counted(self._rows[0].n, "seed")
        text = f"assuming no rare collapse, which its {seeds} cannot exclude"
        if self._rows[0].has_lost_seed:
            text += ", that its lost seeds would have scored alike"
        pruned = sum(map(_is_pruned, self._rows))
        if pruned:
            text += f", and no late bloomer among the {pruned:,} that were pruned"
        return text


def _is_pruned(row: Row) -> bool:
    return row.n == 0 and any(trial.status == "pruned" for trial in row.trials)
