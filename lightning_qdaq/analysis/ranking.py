"""Configurations as rows, ranked by their mean score over seeds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.replicates import independent
from lightning_qdaq.analysis.statistics.bound import Entry, Standings
from lightning_qdaq.analysis.statistics.inference import Interval, Sample, mean, with_stand_ins
from lightning_qdaq.analysis.values import as_number
from lightning_qdaq.objective import Objective
from lightning_qdaq.outcomes import Mode, TrialResult
from lightning_qdaq.store.rows import part_key, row_key

Reading = Callable[[TrialResult], object]
Seed = tuple[TrialResult, ...]
_NO_SEEDS = Sample.of([])
_UNFINISHED = ("pending", "running", "interrupted")


@dataclass(frozen=True, slots=True)
class Row:
    """One configuration.

    Attributes:
        mean: Over its completed seeds. NaN if there is none, or if one has NaN or no value.
        std: The sample standard deviation; NaN for fewer than two seeds.
        n: How many seeds completed. Under ``over``, that takes a trial for each of its values.
        expected: How many seeds it has.
        mixed: Whether other code than that of the latest call had a part in it.
        trials: Its trials: one per seed, and under ``over`` per value.
        dropped: Why it got no more seeds, or ``None``.
        baseline: Whether it is the sweep's baseline.
        code: Where merged folders differ in their code, the first that has this row's.
        metrics: The ``mean``, ``std`` and ``interval`` of each metric that the summary shows.
        score: The same for the score, whichever metrics it shows.
        seeds: The trials of each seed that completed.
        repeats: How many further seeds completed, but only repeated the run of one of those.
        over: The parameters that the rows of its summary leave out.
        lacking: The values of ``over`` for which some seed has no trial.
        leads: Whether it is the first row of a ranking, and has a finite score.
        standings: Those of its ranking, in which it is the entry ``entry``. ``None`` if unranked.
    """

    params: dict[str, Any]
    mean: float
    std: float
    n: int
    expected: int
    mixed: bool
    trials: tuple[TrialResult, ...] = field(repr=False)
    dropped: str | None = None
    baseline: bool = False
    code: str | None = field(default=None, repr=False)
    metrics: Mapping[str, Sample] = field(default_factory=dict, repr=False, compare=False)
    score: Sample = field(default=_NO_SEEDS, repr=False, compare=False)
    seeds: tuple[Seed, ...] = field(default=(), repr=False, compare=False)
    repeats: int = field(default=0, repr=False, compare=False)
    over: tuple[str, ...] = field(default=(), repr=False, compare=False)
    lacking: tuple[dict[str, Any], ...] = field(default=(), repr=False, compare=False)
    leads: bool = field(default=False, repr=False, compare=False)
    standings: Standings | None = field(default=None, repr=False, compare=False)
    entry: int = field(default=0, repr=False, compare=False)

    @property
    def interval(self) -> Interval:
        """The 95% t interval of ``mean``, as ``(low, high)``; NaN for fewer than two seeds."""
        return next(iter(self.metrics.values()), self.score).interval

    @property
    def tied(self) -> bool:
        """Whether the seeds so far cannot tell its score from the first row's.

        The tied rows, of which the first is one, include the true best in 95% of sweeps. One seed
        tells nothing, so then every row with a finite score is tied.
        """
        if self.standings is None:
            return False
        means = self.score.mean, self.standings.entries[self.entry].score.mean
        return all(map(math.isfinite, means)) and self.standings.is_tied(self.entry)

    @property
    def has_lost_seed(self) -> bool:
        """Whether one of its trials failed, timed out or was cancelled."""
        return any(trial.has_failed or trial.status == "cancelled" for trial in self.trials)

    @property
    def is_within_margin(self) -> bool:
        """Whether it is tied with the first row, but cannot be better by more than the margin."""
        return self.tied and self.standings is not None and not self.standings.is_open(self.entry)

    def is_ahead_of(self, other: Row) -> bool:
        """Return whether its mean score is the better one."""
        return bool(self.standings and self.standings.is_better(self.score, than=other.score))

    @property
    def is_unfinished(self) -> bool:
        """Whether one of its trials has not ended."""
        return any(trial.status in _UNFINISHED for trial in self.trials)

    @property
    def fell_behind(self) -> bool:
        """Whether it was dropped for its scores, and not because it lost a seed."""
        return self.dropped is not None and not self.has_lost_seed


def rank(trials: Sequence[TrialResult], mode: Mode | None, design: Design) -> list[Row]:
    """Return a row per configuration, best first; with no mode or score, in the grid's order."""
    rows = _rows(trials, design)
    if mode is None or all(trial.score is None for trial in trials):
        scores = with_stand_ins([row.score for row in rows])
        return [replace(row, score=score) for row, score in zip(rows, scores, strict=True)]
    standings = _standings(rows, mode, design, left_out=())
    order = standings.order
    if any(trial.id in design.ran_ahead for trial in trials):
        # The number of slots decides which trials run ahead, so those must not choose the winner
        # or change the verdict, unless they show that the race has erred.
        of_race = _standings(rows, mode, design, left_out=design.ran_ahead)
        if of_race.order and of_race.leader in order and standings.is_tied(of_race.leader):
            standings = of_race
            order = list(dict.fromkeys([of_race.leader, *order]))

    placed = set(order)
    unplaced = [index for index in range(len(rows)) if index not in placed]
    order = [*order, *sorted(unplaced, key=lambda index: rows[index].n == 0)]
    scores = with_stand_ins([rows[index].score for index in order])
    return [
        replace(
            rows[index],
            score=score,
            leads=index in standings.order[:1],
            standings=standings,
            entry=index,
        )
        for index, score in zip(order, scores, strict=True)
    ]


def seed_values(seeds: Iterable[Seed], read: Reading) -> list[float]:
    """Return each seed's mean over its trials, or NaN if one of them has no number."""
    values = []
    for seed in seeds:
        numbers = [as_number(read(trial)) for trial in seed]
        values.append(mean([math.nan if number is None else number for number in numbers]))
    return values


def sample(seeds: Iterable[Seed], read: Reading) -> Sample:
    return Sample.of(seed_values(seeds, read))


def samples(rows: Sequence[Row], read: Reading) -> list[Sample]:
    """Return a metric's sample for each row of one ranking."""
    if read is read_score:
        return [row.score for row in rows]
    return with_stand_ins([sample(row.seeds, read) for row in rows])


def showing(rows: Sequence[Row], readings: Mapping[str, Reading]) -> list[Row]:
    """Return the rows of one ranking with these metrics. ``mean`` and ``std`` are the first's."""
    columns = {name: samples(rows, read) for name, read in readings.items()}
    shown = []
    for index, row in enumerate(rows):
        metrics = {name: column[index] for name, column in columns.items()}
        first = next(iter(metrics.values()))
        shown.append(replace(row, mean=first.mean, std=first.std, metrics=metrics))
    return shown


def read_score(trial: TrialResult) -> object:
    return trial.score


def best_trial(row: Row, mode: Mode) -> TrialResult:
    """Return the best trial of a row's completed seeds, of which it must have one."""
    objective = Objective(mode=mode)
    trials = (trial for seed in row.seeds for trial in seed)
    return min(trials, key=lambda trial: objective.sort_key(trial.score))


def _standings(
    rows: Sequence[Row], mode: Mode, design: Design, left_out: Collection[str]
) -> Standings:
    """Judge the rows without the trials whose ids are in ``left_out``."""
    is_race = math.isinf(design.standard.looks)
    entries = []
    for row in rows:
        trials = [trial for trial in row.trials if trial.id not in left_out]
        seeds = [seed for seed in row.seeds if seed[0].id not in left_out]
        waiting = {trial.seed for trial in trials if trial.status in _UNFINISHED}
        planned = len(_by_seed(trials)) if row.over else len(trials)
        entry = Entry(
            score=row.score if len(seeds) == row.n else sample(seeds, read_score),
            lost=max(planned - len(seeds) - row.repeats - len(waiting), 0),
            # In a race it is the leaders that wait for more seeds.
            is_partial=bool(waiting) and not is_race,
            may_lead=not row.fell_behind,
        )
        entries.append(entry)
    standard = design.standard
    if any(entry.is_partial for entry in entries):  # People look again and again while it runs.
        standard = replace(standard, looks=math.inf)
    return Standings(entries, mode, standard)


def _rows(trials: Sequence[TrialResult], design: Design) -> list[Row]:
    folds = _Folds(trials, design)
    groups: dict[tuple[str | None, str], list[TrialResult]] = defaultdict(list)
    for trial in trials:
        code, _ = design.config(trial)
        groups[code, folds.row_of(trial)].append(trial)
    return [_row(code, group, design, folds) for (code, _), group in groups.items()]


def _row(code: str | None, trials: list[TrialResult], design: Design, folds: _Folds) -> Row:
    seeds = _by_seed(trials) if design.over else [(trial,) for trial in trials]
    lacking: dict[str, dict[str, Any]] = {}
    whole = []
    for seed in seeds:
        gaps = folds.missing_from(seed)
        lacking |= gaps
        if not gaps and all(trial.status == "completed" for trial in seed):
            whole.append(seed)
    configs = [(code, trial.config_id) for trial in trials]
    reasons = [design.dropped[config] for config in configs if config in design.dropped]
    replicates = [tuple(seed) for seed in independent(whole)]
    score = sample(replicates, read_score)
    return Row(
        params={name: v for name, v in trials[0].params.items() if name not in design.over},
        mean=score.mean,
        std=score.std,
        n=len(replicates),
        expected=len(seeds),
        mixed=any(trial.stale for trial in trials),
        trials=tuple(trials),
        dropped=reasons[0] if reasons else None,
        baseline=not design.baselines.isdisjoint(configs),
        code=code,
        score=score,
        seeds=tuple(replicates),
        repeats=len(whole) - len(replicates),
        over=design.over,
        lacking=tuple(lacking.values()),
    )


class _Folds:
    """The values of ``over`` that occur in some trials, all of which a seed must have.

    A row that lacks one of those parameters needs only the values of the others.
    """

    def __init__(self, trials: Sequence[TrialResult], design: Design) -> None:
        self._over = design.over
        self._rows: dict[str, str] = {}  # By configuration.
        self._folds: dict[str, str] = {}  # Likewise.
        self._required: dict[tuple[str, ...], dict[str, dict[str, Any]]] = defaultdict(dict)
        if not design.over:
            return
        for config, trial in {trial.config_id: trial for trial in trials}.items():
            encoded = design.stored_params(trial)
            names = self._names(trial)
            self._rows[config] = row_key(encoded, design.over) + repr(names)
            self._folds[config] = part_key(encoded, design.over)
            self._required[names][self._folds[config]] = {k: trial.params[k] for k in names}

    def row_of(self, trial: TrialResult) -> str:
        return self._rows.get(trial.config_id, trial.config_id)

    def missing_from(self, seed: Seed) -> dict[str, dict[str, Any]]:
        """Return the values for which the seed has no trial, by their key."""
        if not self._over:
            return {}
        present = {self._folds[trial.config_id] for trial in seed}
        required = self._required[self._names(seed[0])]
        return {key: values for key, values in required.items() if key not in present}

    def _names(self, trial: TrialResult) -> tuple[str, ...]:
        return tuple(name for name in self._over if name in trial.params)


def _by_seed(trials: Iterable[TrialResult]) -> list[Seed]:
    seeds = defaultdict(list)
    for trial in trials:
        seeds[trial.seed].append(trial)
    return [tuple(seed) for seed in seeds.values()]
