"""The difference between two rows, and how sure it is."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.labels import row_names, some
from lightning_qdaq.analysis.ranking import Reading, Row, read_score, sample, samples, seed_values
from lightning_qdaq.analysis.statistics.inference import ERROR_RATE, Interval, Noise, Sample, TTest
from lightning_qdaq.analysis.values import number_style, show_mean
from lightning_qdaq.errors import ArgumentError, QdaqError
from lightning_qdaq.store.rows import rows_with
from lightning_qdaq.text import counted, printable, show_params


@dataclass(frozen=True, slots=True)
class Pair:
    """Two rows to compare.

    Attributes:
        choices: How many pairs their scores could have picked instead, this one included.
        rows: All rows of their ranking, best first.
    """

    a: Row
    b: Row
    choices: int
    rows: Sequence[Row]


@dataclass(frozen=True, slots=True, repr=False)
class Comparison:
    """The row ``a`` minus the row ``b``. It prints as a sentence.

    Attributes:
        metric: The name of what is compared.
        paired: Whether the test is the paired one, over the seeds that both rows have.
    """

    a: Row
    b: Row
    metric: str
    paired: bool
    _samples: tuple[Sample, Sample]
    _test: TTest
    _is_score: bool

    @classmethod
    def of(cls, pair: Pair, metric: str, read: Reading, *, paired: bool = False) -> Comparison:
        if paired:
            values = _shared_seeds(pair, read)
            a, b = Sample.of([x for x, _ in values]), Sample.of([y for _, y in values])
            test = TTest.paired(Sample.of([x - y for x, y in values]), pair.choices)
        else:
            stand_in = Noise.of(samples(pair.rows, read)).std
            a, b = (replace(sample(row.seeds, read), stand_in=stand_in) for row in (pair.a, pair.b))
            test = TTest.welch(a, b, pair.choices)
        return cls(pair.a, pair.b, metric, paired, (a, b), test, read is read_score)

    @property
    def difference(self) -> float:
        """The difference of the means."""
        return self._test.difference

    @property
    def interval(self) -> Interval:
        """Its 95% interval, as ``(low, high)``; NaN if a row has fewer than two seeds."""
        return self._test.interval

    @property
    def p(self) -> float:
        """The two-sided p-value of the t-test; NaN if a row has fewer than two seeds.

        Like ``interval``, it allows for a side that was picked by its score on these seeds.
        """
        return self._test.p

    def __repr__(self) -> str:
        return printable(self._sentence())

    def _sentence(self) -> str:
        name_a, name_b = self._names()
        a, b = self._samples
        gap = self.difference
        if not math.isfinite(gap):
            name, row = (name_b, self.b) if math.isfinite(a.mean) else (name_a, self.a)
            cause = f"a seed without a finite {self.metric}" if row.n else "no completed seed"
            return f"Nothing can be said of {name_a} against {name_b}: {name} has {cause}."

        style = number_style(abs(a.mean) or abs(b.mean), resolving=gap)
        relation = f"the same with {name_a} as"
        if gap:
            relation = f"{abs(gap):{style}} {'higher' if gap > 0 else 'lower'} with {name_a} than"
        fact = (
            f"Mean {self.metric} was {relation} with {name_b} "
            f"({a.mean:{style}} against {b.mean:{style}}; {self._seeds()}"
        )
        if min(a.n, b.n) < 2:
            return f"{fact}), but with one seed nothing can be said of whether that is chance."
        if self._test.error == 0:
            what = "differences" if self.paired else "values"
            return f"{fact}), but the seeds gave identical {what}, so they are no test of that."
        low, high = self.interval
        return (
            f"{fact}; 95% CI of the difference {low:{style}} to {high:{style}}; "
            f"{self._method()}){self._caveats(name_a, name_b)}."
        )

    def _names(self) -> list[str]:
        rows = (self.a, self.b)
        return [
            f"the baseline {name}" if row.baseline else name
            for name, row in zip(row_names(rows), rows, strict=True)
        ]

    def _seeds(self) -> str:
        if self.paired:
            return counted(self._samples[0].n, "shared seed")
        a, b = (
            str(row.n) if row.n == row.expected else f"{row.n} of {row.expected}"
            for row in (self.a, self.b)
        )
        if a == b == str(self.a.n):
            return f"{counted(self.a.n, 'seed')} each"
        return f"{a} and {b} seeds"

    def _method(self) -> str:
        test = "paired t-test" if self.paired else "Welch's t-test"
        text = f"{test}, p < 0.001" if self.p < 0.001 else f"{test}, p = {self.p:.3f}"
        if self._test.choices > 1:
            text += f", allowing for the {self._test.choices:,} pairs that the scores could pick"
        return text

    def _caveats(self, name_a: str, name_b: str) -> str:
        is_significant = self.p < ERROR_RATE
        text = "" if is_significant else ", which these seeds cannot tell from chance"
        behind = [name for name, row in ((name_a, self.a), (name_b, self.b)) if row.fell_behind]
        if behind:
            text += f", but a race dropped {' and '.join(behind)} for these seeds' scores, "
            return text + "which biases the test"
        # The ranking borrows the noise of other rows, and may have been looked at more often.
        if self._is_score and not self.paired and self.a.leads != self.b.leads:
            if self.a.tied and self.b.tied and is_significant:
                text += ", though by the ranking's bound they are still tied"
            elif self.a.tied != self.b.tied and not is_significant:
                text += " by themselves, though the ranking can, as it knows the other rows' noise"
        return text


@dataclass(frozen=True, slots=True)
class _Side:
    """One row of a pair, which is the best of ``among`` rows by its score."""

    row: Row
    among: int = 1


def choose_pair(rows: Sequence[Row], design: Design, a: object, b: object) -> Pair:
    """Return the rows that ``compare`` was asked for.

    By default ``a`` is the winner, and ``b`` the baseline or else the next best row.
    """
    if design.confirmed:
        # The sweep's winner comes first in its confirmation too, even if it has lost there.
        places = {config: place for place, config in enumerate(design.confirmed)}
        rows = sorted(
            rows, key=lambda row: min(places.get(design.config(t), math.inf) for t in row.trials)
        )
    first, second = _given(rows, design, "a", a), _given(rows, design, "b", b)
    if first is None:
        first = _best(_other_than(second, rows))
        if first and second is None:  # One of the rows will be the other side.
            first = _Side(first.row, max(first.among - 1, 1))
    if second is None:
        others = _other_than(first, rows)
        second = _best([row for row in others if row.baseline] or others)
    if first is None or second is None:
        raise _too_few(rows, design)

    choices = max(first.among, second.among)
    if design.confirmed:  # The choice was made on other seeds.
        choices = 1
    elif isinstance(a, Row) and isinstance(b, Row) and (a.leads or b.leads):
        other = b if a.leads else a
        is_next_best = len(rows) > 1 and other.trials == rows[1].trials
        if not (other.baseline or is_next_best):  # It too was picked from the sorted table.
            choices = max(choices * (choices + 1) // 2, 1)
    return Pair(first.row, second.row, choices, rows)


def describe_confirmation(
    rows: Sequence[Row], design: Design, metric: str
) -> Comparison | str | None:
    """Return what the rows of a confirmation have shown, which prints as a sentence."""
    if not any(row.n for row in rows):
        return None
    if len(rows) > 1:
        return Comparison.of(choose_pair(rows, design, None, None), metric, read_score)
    (row,), (name,) = rows, row_names(rows)
    mean = show_mean(row.mean, row.std)
    return printable(f"Mean {metric} was {mean} with {name} ({counted(row.n, 'seed')}).")


def _given(rows: Sequence[Row], design: Design, name: str, given: object) -> _Side | None:
    if given is None:
        return None
    if isinstance(given, Mapping):
        return _with_params(rows, given)
    if not isinstance(given, Row):
        raise ArgumentError(
            f"{name} is a row of summary() or parameters that pick one, such as {{'lr': 0.1}}, "
            f"not {type(given).__name__}."
        )
    if design.confirmed and not any(given.trials[0] in row.trials for row in rows):
        # A row of the ranking stands for its configuration, which was measured anew.
        return _with_params([row for row in rows if row.code == given.code], given.params)
    if given.leads and given.standings:
        return _Side(given, max(len(given.standings.entries) - 1, 1))
    return _Side(given)


def _with_params(rows: Sequence[Row], params: Mapping[str, Any]) -> _Side:
    """Return the best of the rows that have these parameters."""
    found = rows_with(params, rows, lambda row: row.params)
    asked = show_params(params) or "{}"
    if not found:
        known = f"The rows are: {some([show_params(row.params) for row in rows])}."
        raise ArgumentError(f"No row has {asked}. {known if rows else 'There are no trials.'}")
    is_unranked = found[0].standings is None
    if len(found) > 1 and (is_unranked or len({row.code for row in found}) > 1):
        raise ArgumentError(
            f"{asked} matches {len(found):,} rows: {some(row_names(found))}. "
            "Name more parameters, or pass a row of summary()."
        )
    return _Side(found[0], len(found))


def _best(rows: Sequence[Row]) -> _Side | None:
    return _Side(rows[0], len(rows)) if rows else None


def _other_than(taken: _Side | None, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if taken is None or row.trials != taken.row.trials]


def _too_few(rows: Sequence[Row], design: Design) -> QdaqError:
    if not rows:
        return QdaqError(
            "There are no trials to compare. "
            "For a confirmation, pass confirm and baseline to run_sweep."
        )
    text = f"A comparison takes two rows, and there is only {row_names(rows)[0]}."
    if design.confirmed:
        text += " A confirmation has two only with a baseline that did not win."
    return QdaqError(text)


def _shared_seeds(pair: Pair, read: Reading) -> list[tuple[float, float]]:
    """Return both rows' values for each seed that both have completed."""
    a, b = (
        dict(zip((seed[0].seed for seed in row.seeds), seed_values(row.seeds, read), strict=True))
        for row in (pair.a, pair.b)
    )
    shared = [(value, b[seed]) for seed, value in a.items() if seed in b]
    if not shared:
        names = " and ".join(row_names([pair.a, pair.b]))
        raise ArgumentError(f"{names} have completed no seed in common. Pass paired=False.")
    return shared
