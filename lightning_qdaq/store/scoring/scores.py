"""Work out a trial's score from its history and from what it returned."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_qdaq.objective import Objective
from lightning_qdaq.outcomes import DoubtKind
from lightning_qdaq.store.events import RETURNED, TEST, Doubt, is_of_fit
from lightning_qdaq.store.history import near_miss
from lightning_qdaq.store.record import Record

_ROUNDING = 1e-4  # The relative difference between two computations of one value.
_CLOCKS = ("epoch", "step")


@dataclass(frozen=True, slots=True)
class Score:
    """A trial's score.

    Attributes:
        value: ``None`` if it has none, or if it is unclear which value is meant.
        index: The entry of the history whose weights and other metrics go with it.
        averaged: The entries of which it is the mean, if it is one.
        doubt: Why it is unclear, or why a released score may mislead.
        last: The monitor's last value, where the score is its best by default.
    """

    value: float | None = None
    index: int | None = None
    doubt: Doubt | None = None
    last: float | None = None
    averaged: tuple[int, ...] = ()

    def metrics(self, record: Record) -> dict[str, Any]:
        """Return the report that gave the score; for a mean, with each metric's mean."""
        assert self.index is not None
        report = dict(record.entries[self.index])
        entries = [record.entries[index] for index in self.averaged]
        if len(entries) > 1:
            for name in report:
                if name not in _CLOCKS and _has_number(name, *entries):
                    report[name] = _mean([entry[name] for entry in entries])
        return report


def score_of(
    record: Record, objective: Objective, returned: float | None, *, is_released: bool = False
) -> Score:
    """Return the trial's score under ``objective``.

    Args:
        returned: The number that the function returned, if that may count.
        is_released: Whether a release stored the result. It then keeps the score that it had.
    """
    values = _Values(record, objective)
    if objective.score == "returned":
        return _returned_score(values, returned)
    if objective.score is not None:
        return _chosen_score(values, returned)
    score = _default_score(values, returned)
    return _released_score(values, returned, score) if is_released else score


def curve(record: Record, monitor: str | None) -> list[float]:
    """Return the monitor's values that count for the score, in their order."""
    return [record.entries[index][monitor or ""] for index in _counting(record, monitor)]


class _Values:
    """The values that a trial has reported for the monitor, by their indices in its history.

    Attributes:
        counting: The indices from which a score may come.
    """

    def __init__(self, record: Record, objective: Objective) -> None:
        self.record = record
        self.objective = objective
        self.monitor = objective.monitor or ""
        self.counting = _counting(record, objective.monitor)

    def __getitem__(self, index: int) -> float:
        return float(self.record.entries[index][self.monitor])

    def best(self, indices: Sequence[int]) -> int:
        """Return the first of ``indices`` with the best value; with NaN only if all have it."""
        sign = self.objective.sign
        return min(indices, key=lambda index: (math.isnan(self[index]), -sign * self[index]))

    def fits(self) -> list[list[int]]:
        """Return the counting indices, split wherever a training begins anew."""
        fits: list[list[int]] = []
        for position, index in enumerate(self.counting):
            has_more = position + 1 < len(self.counting)
            if not fits or self._begins_anew(fits[-1], index, has_more=has_more):
                fits.append([])
            fits[-1].append(index)
        return fits

    def _begins_anew(self, fit: list[int], index: int, *, has_more: bool) -> bool:
        record = self.record
        first, before, entry = (record.entries[i] for i in (fit[0], fit[-1], index))
        if "fold" in before and "fold" in entry and before["fold"] != entry["fold"]:
            return True
        training_before, training = record.training_of(fit[-1]), record.training_of(index)
        if training_before and training and training_before != training:
            # A Trainer that is given more epochs goes on with the same run.
            clocks = [clock for clock in _CLOCKS if _has_number(clock, before, entry)]
            return not clocks or any(entry[clock] <= before[clock] for clock in clocks)
        if not _has_number("epoch", first, before, entry):
            return False
        # One report with an earlier epoch may only sum up the run, as "the best was epoch 0".
        return has_more and bool(entry["epoch"] <= first["epoch"] < before["epoch"])


def _has_number(name: str, *entries: dict[str, object]) -> bool:
    return all(isinstance(entry.get(name), int | float) for entry in entries)


def _reporting(record: Record, name: str | None) -> list[int]:
    """Return the indices of the entries that have a number for ``name``."""
    if name is None:
        return []
    entries = record.entries[: record.length]
    return [i for i, entry in enumerate(entries) if isinstance(entry.get(name), int | float)]


def _counting(record: Record, monitor: str | None) -> list[int]:
    """Return the indices of fit's values, or else of all but test's, or else of test's."""
    indices = _reporting(record, monitor)
    if not record.sources:
        return indices
    of_fit = [i for i in indices if is_of_fit(record.sources.get(i))]
    tested = [record.entries[i][monitor or ""] for i in indices if record.sources.get(i) == TEST]

    def is_of_test(index: int) -> bool:
        source = record.sources.get(index)
        is_handed_on = source == RETURNED and record.entries[index][monitor or ""] in tested
        return source == TEST or is_handed_on

    return of_fit or [index for index in indices if not is_of_test(index)] or indices


def _chosen_score(values: _Values, returned: float | None) -> Score:
    """Return the score under a rule that picks among the monitor's values."""
    rule, indices = values.objective.score, values.counting
    if not indices and returned is None:
        return Score()
    if not indices:
        text = (
            f"score={rule!r} needs values of the monitor {values.monitor!r}, and none was "
            "reported. Correct monitor, or pass score='returned' to rank by the returned number."
        )
        return _unclear(values, text)
    if rule == "best":
        best = values.best(indices)
        return Score(values[best], best)
    if rule == "mean":
        averaged = [values.best(fit) for fit in values.fits()]
        scored = values.best(averaged)
    else:
        averaged = indices[-rule:] if isinstance(rule, int) else indices[-1:]
        scored = averaged[-1]
    mean = _mean([values[index] for index in averaged])
    return Score(mean, scored, averaged=tuple(averaged))


def _returned_score(values: _Values, returned: float | None) -> Score:
    if returned is not None:
        return Score(returned, _entry_for(values, returned))
    index = _returned_entry(values)
    if index is not None:
        return Score(values[index], _entry_for(values, values[index]))
    text = (
        "score='returned' needs a returned number, and the trial returned none. Return one, or "
        "leave score out to rank by a monitor."
    )
    return _unclear(values, text)


def _returned_entry(values: _Values) -> int | None:
    """Return the index of the dict that the function returned, if that has the monitor."""
    record = values.record
    indices = _reporting(record, values.objective.monitor)
    return next((index for index in indices if record.sources.get(index) == RETURNED), None)


def _default_score(values: _Values, returned: float | None) -> Score:
    """Return the score where a trial allows only one sensible reading, and else say so."""
    if returned is not None:
        if _may_stand(values, returned):
            return Score(returned, _entry_for(values, returned))
        text = (
            f"The returned number is no value of the monitor {values.monitor!r}, so either could "
            "be the score. Pass score='best' or score='last' to rank by the monitor, or "
            "score='returned' with the mode that suits the number."
        )
        return _unclear(values, text)
    if not values.counting:
        return Score()
    if values.record.status == "completed" and len(values.fits()) > 1:
        text = (
            f"Several fits reported the monitor {values.monitor!r}, as in a loop over folds. Pass "
            "score='mean' for the mean of each fit's best, score='best' for the best of all, or "
            "score='last' for the last value. Or return the number that you mean."
        )
        if _returned_entry(values) is not None:
            text += " score='returned' takes it from the dict that the trial returned."
        return _unclear(values, text)
    best = values.best(values.counting)
    return Score(values[best], best, last=values[values.counting[-1]])


def _released_score(values: _Values, returned: float | None, today: Score) -> Score:
    """Return the returned number, or else the best value from any source."""
    reported = _reporting(values.record, values.objective.monitor)
    if returned is not None:
        score = Score(returned, _entry_for(values, returned))
    elif reported:
        best = values.best(reported)
        score = Score(values[best], best, last=today.last)
    else:
        return today
    assert score.value is not None
    if today.doubt:
        cause = today.doubt.text
    elif today.value is None or math.isnan(score.value) or _is_close(score.value, today.value):
        return score
    else:
        cause = (
            "It comes from outside fit, so it may be that of a baseline or of the test set. Pass "
            "score='best' to rank by the values of fit."
        )
    text = f"The score is the one that an earlier release stored. {cause}"
    return replace(score, doubt=Doubt(text, DoubtKind.RELEASED_SCORE))


def _unclear(values: _Values, text: str) -> Score:
    if values.record.status != "completed":
        return Score()
    index = values.best(values.counting) if values.counting else None
    return Score(None, index, Doubt(text, DoubtKind.UNCLEAR_SCORE))


def _entry_for(values: _Values, returned: float) -> int | None:
    """Return the monitor's last entry if the function returned that value, and else its best."""
    if not values.counting:
        return None
    best, last = values.best(values.counting), values.counting[-1]
    return last if values[best] != returned == values[last] else best


def _may_stand(values: _Values, returned: float) -> bool:
    """Return whether the returned number is in the monitor's terms, and so shares its mode."""
    if not values.monitor or not math.isfinite(returned):
        return True
    reported = _reporting(values.record, values.monitor)
    if not reported:
        return not _is_unrelated_metric(values, returned)
    if any(_is_rounded(returned, values[index]) for index in reported):
        return True
    fits = values.fits()
    return len(fits) > 1 and not _sums_up_opposite_metric(values, fits, returned)


def _other_metrics(values: _Values) -> list[str]:
    names = dict.fromkeys(name for entry in values.record.history for name in entry)
    return [name for name in names if name not in (*_CLOCKS, values.monitor)]


def _is_unrelated_metric(values: _Values, returned: float) -> bool:
    """Return whether it is the value of a metric for which the absent monitor is no other name."""
    record = values.record
    names = [
        name
        for name in _other_metrics(values)
        if any(record.entries[index][name] == returned for index in _reporting(record, name))
    ]
    is_meant = near_miss(values.monitor, names) or any(values.monitor in name for name in names)
    return bool(names) and not is_meant


def _sums_up_opposite_metric(values: _Values, fits: list[list[int]], returned: float) -> bool:
    """Return whether it is the fits' mean of a metric that falls where the monitor rises."""
    entries = values.record.entries
    for name in _other_metrics(values):
        if not _has_number(name, *(entries[index] for index in values.counting)):
            continue
        curves = [[entries[index][name] for index in fit] for fit in fits]
        picks = ([c[-1] for c in curves], list(map(min, curves)), list(map(max, curves)))
        if not any(_is_close(returned, _mean(pick)) for pick in picks):
            continue
        ours = [values[index] for index in values.counting]
        theirs = [value for fit in curves for value in fit]
        if all(map(math.isfinite, ours + theirs)) and statistics.covariance(ours, theirs) < 0:
            return not any(_is_close(returned, mean) for mean in _own_means(values, fits))
    return False


def _own_means(values: _Values, fits: list[list[int]]) -> tuple[float, float]:
    lasts, bests = [values[fit[-1]] for fit in fits], [values[values.best(fit)] for fit in fits]
    return _mean(lasts), _mean(bests)


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_ROUNDING)


def _is_rounded(returned: float, value: float) -> bool:
    return _is_close(returned, value) or any(round(value, n) == returned for n in range(2, 7))


def _mean(numbers: Sequence[float]) -> float:
    return sum(numbers) / len(numbers)
