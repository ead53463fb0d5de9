"""Which seeds a race runs, as a function of the scores alone. docs/racing.md explains the rule.

Here a lower score is better. ``None`` stands for a seed that was lost, such as by a crash.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lightning_qdaq.analysis.statistics.bound import Entry, Margin, Standard, Standings
from lightning_qdaq.analysis.statistics.inference import Sample

Cell = tuple[str, int]  # A row, and the place of a seed among the seeds.
Scores = Mapping[Cell, float | None]

# The leader gets at least so many seeds, since they show the noise.
_SEEDS_OF_A_LEADER = 3
# A round has at least so many rivals, and in a large field this share of those that are open.
_RIVALS_PER_ROUND = 2
_SHARE_PER_ROUND = 1 / 8
# A row that has lost so many more seeds than it has completed gets no more.
_HOPELESS_LOSSES = 5


class Exit(enum.Enum):
    """Why a row gets no more seeds."""

    BEHIND = enum.auto()
    WITHIN_MARGIN = enum.auto()
    LOST_SEEDS = enum.auto()
    NOT_FINITE = enum.auto()


@dataclass(frozen=True, slots=True)
class Drop:
    """A row has left the race, after so many of its seeds were read."""

    cause: Exit
    seeds: int


@dataclass(frozen=True, slots=True)
class Round:
    """Where a race stands.

    Attributes:
        due: The scores that it needs in order to go on, the most useful first. The last round has
            none.
        dropped: The rows that are out for now. One comes back if the cause no longer holds.
    """

    due: list[Cell] = field(default_factory=list)
    dropped: Mapping[str, Drop] = field(default_factory=dict)
    leader: str | None = None


@dataclass(frozen=True, slots=True)
class RaceRules:
    """What holds for a whole race.

    Attributes:
        seeds: The most that a row can get.
        baseline: The row that keeps pace with the leader, however it does.
    """

    seeds: int
    margin: Margin = None
    baseline: str | None = None


class _Racer:
    """One row, with the scores that the race has read."""

    def __init__(self, name: str, results: Sequence[float | None] = ()) -> None:
        self.name = name
        self.scores = [score for score in results if score is not None]
        self.entry = Entry(Sample.of(self.scores), lost=len(results) - len(self.scores))
        self.repeats = 0  # Seeds that only repeated an earlier one's run, and so count for nothing.

    @property
    def seeds(self) -> int:
        return self.entry.score.n + self.entry.lost + self.repeats

    def add(self, score: float | None) -> None:
        if score is not None:
            self.scores.append(score)
        self.entry = Entry(Sample.of(self.scores), self.entry.lost + (score is None))


def rounds(
    rows: Sequence[str],
    rules: RaceRules,
    scores: Scores,
    is_repeat: Callable[[Cell], bool] = lambda cell: False,
    opening: Sequence[Cell] = (),
) -> Iterator[Round]:
    """Yield the rounds of a race. Ask for the next only once ``scores`` has all that is due.

    No score is read before it is due, so the course is the same whatever else ``scores`` holds.
    ``is_repeat`` is asked about a seed whose score equals an earlier one of its row. The first
    round reads ``opening``, which is by default each row's first seed.
    """
    racers = {row: _Racer(row) for row in rows}
    current = Round(list(opening) or [(row, 0) for row in rows])
    while current.due:
        yield current
        for row, seed in current.due:
            racer, score = racers[row], scores[row, seed]
            if score in racer.scores and is_repeat((row, seed)):
                racer.repeats += 1
            else:
                racer.add(score)
        current = _Judge(list(racers.values()), rules).next_round()
    yield current


class _Judge:
    """Decides one round from the scores so far. Rows are given by their index."""

    def __init__(self, racers: Sequence[_Racer], rules: RaceRules) -> None:
        self._racers = racers
        self._rules = rules
        entries = [racer.entry for racer in racers]
        self._standings = Standings(entries, "min", Standard(math.inf, rules.margin))
        self._leader = self._standings.leader if self._standings.order else None
        names = [racer.name for racer in racers]
        self._baseline = names.index(rules.baseline) if rules.baseline in names else None

    def next_round(self) -> Round:
        exits = self._exits()
        open_rows = self._open_rows(exits)
        rivals = sorted(filter(self._has_seeds_left, open_rows), key=self._distance)
        chosen = rivals[: self._round_size(len(rivals))]
        if self._leader is not None and self._needs_a_seed(self._leader, chosen, open_rows):
            chosen.insert(0, self._leader)
        baseline = self._baseline
        if baseline is not None and baseline not in chosen and self._lags_behind_leader(baseline):
            chosen.append(baseline)
        dropped = {
            self._racers[row].name: Drop(cause, self._racers[row].seeds)
            for row, cause in exits.items()
            if self._has_seeds_left(row) and row != baseline
        }
        due = [(self._racers[row].name, self._racers[row].seeds) for row in chosen]
        leader = None if self._leader is None else self._racers[self._leader].name
        return Round(due, dropped, leader)

    def contenders(self) -> list[str]:
        """Return the rows that look as if they will get more seeds, the likeliest first."""
        open_rows = sorted(self._open_rows(self._exits()), key=self._distance)
        rows = [row for row in open_rows if self._racers[row].scores]
        if self._leader is not None and (rows or self._needs_a_seed(self._leader, [], [])):
            rows.insert(0, self._leader)
        if self._baseline is not None and self._lags_behind_leader(self._baseline):
            rows.append(self._baseline)
        rows += [row for row in open_rows if not self._racers[row].scores]
        return [self._racers[row].name for row in dict.fromkeys(rows)]

    def _round_size(self, rivals: int) -> int:
        if self._leader is not None and self._racers[self._leader].seeds < 2:
            return 1  # Every row looks open until the leader has shown its noise.
        return max(_RIVALS_PER_ROUND, int(_SHARE_PER_ROUND * rivals))

    def _open_rows(self, exits: Mapping[int, Exit]) -> list[int]:
        return [row for row in range(len(self._racers)) if row not in exits and row != self._leader]

    def _exits(self) -> dict[int, Exit]:
        """Return the rows that need no more seeds, each with the cause."""
        standings = self._standings
        exits = {}
        for row, racer in enumerate(self._racers):
            if racer.scores and not math.isfinite(racer.entry.score.mean):
                exits[row] = Exit.NOT_FINITE
            elif row != self._leader and self._has_lost_too_many(racer.entry):
                exits[row] = Exit.LOST_SEEDS
        if self._leader is None or not standings.entries[self._leader].has_majority:
            return exits  # Being behind a lucky survivor proves nothing.
        closed = {row for row in standings.order[1:] if not standings.is_open(row)}
        # Runs diverge now and then. One seed proves nothing if a contender has had one as bad.
        contenders = [self._racers[row] for row in standings.order if row not in closed]
        repeated = [max(each.scores) for each in contenders if len(each.scores) > 1]
        worst_of_contenders = max(repeated, default=-math.inf)
        for row in closed:
            scores = self._racers[row].scores
            if standings.is_tied(row):
                exits.setdefault(row, Exit.WITHIN_MARGIN)
            elif len(scores) > 1 or scores[0] > worst_of_contenders:
                exits.setdefault(row, Exit.BEHIND)
        return exits

    def _has_lost_too_many(self, entry: Entry) -> bool:
        if entry.lost - entry.score.n >= _HOPELESS_LOSSES:
            return True
        # Without a majority it can win only if no other row has one either.
        is_outvoted = 2 * entry.lost >= self._rules.seeds
        return is_outvoted and self._leader is not None and self._has_majority(self._leader)

    def _has_majority(self, row: int) -> bool:
        return self._racers[row].entry.has_majority

    def _has_seeds_left(self, row: int) -> bool:
        racer = self._racers[row]
        is_deterministic = racer.repeats > 0 and len(racer.scores) == 1
        if is_deterministic and self._rules.margin is not None:
            return False
        return racer.seeds < self._rules.seeds

    def _distance(self, row: int) -> tuple[float, float]:
        """Return by how many standard errors the row trails, and then by how much."""
        if self._leader is None or not self._racers[row].scores:
            return -math.inf, 0.0
        standings = self._standings
        error = math.hypot(standings.error(row), standings.error(self._leader))
        gap = standings.gap(row)
        return (gap / error if 0 < error < math.inf else 0.0), gap

    def _needs_a_seed(self, leader: int, rivals: Sequence[int], open_rows: Sequence[int]) -> bool:
        """Return whether the leader gets a seed in a round in which ``rivals`` do."""
        entry = self._racers[leader].entry
        if not self._has_seeds_left(leader) or entry.lost - entry.score.n >= _HOPELESS_LOSSES:
            return False
        if entry.score.n < _SEEDS_OF_A_LEADER or not entry.has_majority:
            return True
        if not rivals:
            return bool(open_rows) or self._rules.margin is None
        # A leader that is measured far better than its rivals adds little to the bound.
        reaches = [self._standings.reach(row) for row in rivals if self._racers[row].scores]
        return 2 * self._standings.reach(leader) >= min(reaches, default=math.inf)

    def _lags_behind_leader(self, row: int) -> bool:
        if self._leader is None or not self._has_seeds_left(row):
            return False
        return self._racers[row].seeds < self._racers[self._leader].seeds


class Race:
    """Keeps the rounds in step with scores that arrive in any order, or change.

    Attributes:
        round: The latest that the scores allow.
    """

    def __init__(self, rules: RaceRules, is_repeat: Callable[[Cell], bool]) -> None:
        self.round = Round()
        self._is_repeat = is_repeat
        self._rules = rules
        self._rows: Sequence[str] = []
        self._scores: dict[Cell, float | None] = {}
        self._known: dict[str, _Racer] = {}  # With all of their scores, due or not.
        self._read: set[Cell] = set()
        self._awaited: dict[Cell, None] = {}
        self._rounds: Iterator[Round] | None = None

    def put(self, cell: Cell, score: float | None) -> None:
        """Note a seed's score. If a trial ran again and changed it, the race is run anew."""
        if cell in self._scores and repr(self._scores[cell]) != repr(score):
            self._rounds = None
        self._scores[cell] = score
        self._awaited.pop(cell, None)
        row = cell[0]
        cells = ((row, seed) for seed in range(self._rules.seeds))
        self._known[row] = _Racer(row, [self._scores[c] for c in cells if c in self._scores])

    def contenders(self, rows: Sequence[str]) -> list[str]:
        """Return the rows that will probably get more seeds, by all scores so far."""
        racers = [self._known.get(row) or _Racer(row) for row in rows]
        return _Judge(racers, self._rules).contenders()

    def set_rows(self, rows: Sequence[str]) -> None:
        """Say which rows take part. If that changes, the race is run anew."""
        if rows != self._rows:
            self._rows, self._rounds = rows, None

    def has_read(self, cell: Cell) -> bool:
        """Return whether the seed has been due."""
        return cell in self._read

    @property
    def is_over(self) -> bool:
        return self._rounds is not None and not self.round.due

    def advance(self) -> list[Cell]:
        """Decide all that the scores allow, and return the seeds that have become due."""
        if self._rounds is None:
            self._restart(opening=[])
        if self._awaited:
            return []
        self._play()
        if self.is_over and self._is_refuted():
            self._restart(opening=self._unbroken_seeds())
            self._play()
        return list(self._awaited)

    def _restart(self, opening: Sequence[Cell]) -> None:
        self._rounds = rounds(self._rows, self._rules, self._scores, self._is_repeat, opening)
        self._read, self._awaited = set(), {}

    def _play(self) -> None:
        """Go through the rounds until one lacks a score."""
        for latest in self._rounds or ():
            self.round = latest
            self._read.update(self.round.due)
            self._awaited = dict.fromkeys(c for c in self.round.due if c not in self._scores)
            if self._awaited:
                return

    def _unbroken_seeds(self) -> list[Cell]:
        """Return each row's seeds up to the first whose score is not known."""
        cells: list[Cell] = []
        for row in self._rows:
            seeds = ((row, seed) for seed in range(self._rules.seeds))
            cells += itertools.takewhile(self._scores.__contains__, seeds)
        return cells

    def _is_refuted(self) -> bool:
        """Return whether seeds that were never due show that the winner has not won.

        One that ran ahead may have diverged, and an earlier call may have run any number.
        """
        winner = self.round.leader
        if winner is None or self._read.issuperset(self._unbroken_seeds()):
            return False
        entries = [self._known[row].entry for row in self._rows]
        standings = Standings(entries, "min", Standard(math.inf))
        index = self._rows.index(winner)
        if index not in standings.order or not standings.is_tied(index):
            return True
        return standings.leader != index and not entries[index].has_majority
