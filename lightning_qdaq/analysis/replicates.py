"""Tell real replicates from seeds that only repeat another seed's run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence

from lightning_qdaq.outcomes import Consequence, TrialResult
from lightning_qdaq.store.history import is_incidental

_BEYOND_CHANCE = 3  # Different values in which two curves agree.

Seed = Sequence[TrialResult]
Run = tuple[tuple[str, str], ...]


def independent(seeds: Sequence[Seed]) -> list[Seed]:
    """Return the seeds of one row, without those that repeat an earlier one.

    A seed holds its completed trials: one, or under ``over`` one for each value.
    """
    return [group[0] for group in same_runs(seeds)]


def same_runs(seeds: Sequence[Seed]) -> list[list[Seed]]:
    """Group the seeds of one row, so that those in a group are one run."""
    scores = Counter(_scores(seed) for seed in seeds)
    groups: dict[Hashable, list[Seed]] = {}
    for position, seed in enumerate(seeds):
        key: Hashable = position
        if all(map(_shares_random_state, seed)):
            key = Consequence.ONE_SEED
        elif scores[_scores(seed)] > 1 and all(map(_has_telling_curve, seed)):
            key = frozenset(computed(trial) for trial in seed)
        groups.setdefault(key, []).append(seed)
    return list(groups.values())


def computed(trial: TrialResult) -> Run:
    """Return all that the trial has computed, as text so that NaN equals NaN."""
    values = [
        (name, repr(value))
        for report in trial.history
        for name, value in report.items()
        if not is_incidental(name)
    ]
    return (*values, ("", repr(trial.score)))


def _scores(seed: Seed) -> frozenset[float | None]:
    return frozenset(trial.score for trial in seed)


def _shares_random_state(trial: TrialResult) -> bool:
    return any(doubt.consequence is Consequence.ONE_SEED for doubt in trial.doubts)


def _has_telling_curve(trial: TrialResult) -> bool:
    """Two seeds may share a value or two by chance, or a flat curve because neither learns."""
    if trial.score is None or not math.isfinite(trial.score):
        return False
    values: dict[str, set[str]] = {}
    for name, value in computed(trial)[:-1]:
        values.setdefault(name, set()).add(value)
    moving = [each for each in values.values() if len(each) > 1]
    return len(set().union(*moving)) >= _BEYOND_CHANCE
