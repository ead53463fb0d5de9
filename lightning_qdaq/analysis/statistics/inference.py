"""What a few seeds can say about a mean. SciPy is imported by the first question that needs it."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from lightning_qdaq.analysis.values import sample_std

ERROR_RATE = 0.05
Interval = tuple[float, float]

# Poor rows vary far more than good ones, so only so many give the noise.
_LEADERS = 8
# A row whose variance is this unlikely beside that of the better rows has noise of another kind.
_OUTLIER_LEVEL = 0.01
# Welch's degrees of freedom hold for samples of at least this size, however large the other is.
_LARGE_ENOUGH = 6


@dataclass(frozen=True, slots=True)
class Sample:
    """One value per seed, in brief.

    Attributes:
        mean: NaN if there is no value, or one is NaN.
        std: The sample standard deviation; NaN for fewer than two values.
        stand_in: The deviation to assume if ``std`` is zero. A coarse value, such as an accuracy,
            can be the same for a few seeds by chance.
    """

    mean: float
    std: float
    n: int
    stand_in: float = field(default=0.0, repr=False, compare=False)

    @classmethod
    def of(cls, values: Sequence[float]) -> Sample:
        centre = mean(values)
        has_spread = len(values) > 1 and math.isfinite(centre)
        return cls(centre, sample_std(values, centre) if has_spread else math.nan, len(values))

    @property
    def variance(self) -> float:
        return self.std * self.std

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return (self.std or self.stand_in) / math.sqrt(self.n) if self.n else math.nan

    @property
    def interval(self) -> Interval:
        """The 95% t interval of the mean."""
        return _interval(self.mean, self.error, self.n - 1, ERROR_RATE)


@dataclass(frozen=True, slots=True)
class Noise:
    """The variance between seeds, pooled over the best rows, and its degrees of freedom."""

    variance: float = 0.0
    freedom: int = 0

    @classmethod
    def of(cls, best_first: Iterable[Sample]) -> Noise:
        noise, pooled = cls(), 0
        for sample in best_first:
            if math.isnan(sample.std) or noise.is_exceeded_by(sample):
                continue
            freedom = noise.freedom + sample.n - 1
            squares = noise.variance * noise.freedom + sample.variance * (sample.n - 1)
            noise, pooled = cls(squares / freedom, freedom), pooled + 1
            if pooled == _LEADERS:
                break
        return noise

    @property
    def std(self) -> float:
        return math.sqrt(self.variance)

    @property
    def is_known(self) -> bool:
        """Two equal accuracies are no proof that there is no noise."""
        return self.freedom >= (1 if self.variance else 2)

    def is_exceeded_by(self, sample: Sample) -> bool:
        """Return whether an F-test finds the sample noisier, as when one of its runs diverged."""
        if not self.variance:
            return False
        return sample.variance > self.variance * _f_quantile(sample.n - 1, self.freedom)


def with_stand_ins(best_first: Sequence[Sample]) -> list[Sample]:
    """Return the samples, of which those without spread assume the noise of the best rows."""
    if all(sample.std != 0 for sample in best_first):
        return list(best_first)
    stand_in = Noise.of(best_first).std
    return [replace(sample, stand_in=stand_in) for sample in best_first]


@dataclass(frozen=True, slots=True)
class TTest:
    """A two-sided t-test of a difference.

    Attributes:
        error: The standard error of the difference; NaN if a side has fewer than two seeds.
        choices: How many such differences could have been picked for the test. They share the
            error rate (Bonferroni).
    """

    difference: float
    error: float
    freedom: float
    choices: int = 1

    @classmethod
    def welch(cls, a: Sample, b: Sample, choices: int = 1) -> TTest:
        """Test ``a.mean - b.mean`` without assuming equal variances."""
        error = math.hypot(a.error, b.error)
        fewer, more = sorted((a.n, b.n))
        if not 0 < error < math.inf:
            freedom = 1.0  # Any number gives the same answers.
        elif fewer < _LARGE_ENOUGH and more >= 2 * fewer:
            # Welch's formula is too confident when the few seeds happen to be close.
            freedom = fewer - 1
        else:
            freedom = 1 / sum((each.error / error) ** 4 / (each.n - 1) for each in (a, b))
        return cls(a.mean - b.mean, error, freedom, choices)

    @classmethod
    def paired(cls, differences: Sample, choices: int = 1) -> TTest:
        """Test the mean of the differences between two rows, seed by seed."""
        return cls(differences.mean, differences.error, differences.n - 1, choices)

    @property
    def interval(self) -> Interval:
        return _interval(self.difference, self.error, self.freedom, ERROR_RATE / self.choices)

    @property
    def p(self) -> float:
        if math.isnan(self.error):
            return math.nan
        if self.error == 0:
            return 0.0 if self.difference else math.nan
        from scipy.special import stdtr

        p = 2 * float(stdtr(self.freedom, -abs(self.difference) / self.error))
        return min(p * self.choices, 1.0)


def mean(values: Sequence[float]) -> float:
    """Return the mean. That of equal values is that value, so that they have no spread."""
    if not values:
        return math.nan
    if not all(map(math.isfinite, values)):
        return sum(values)
    if min(values) == max(values):
        return values[0]
    try:
        return statistics.fmean(values)
    except OverflowError:
        return statistics.mean(values)


@functools.lru_cache(maxsize=4096)
def t_quantile(freedom: float, level: float) -> float:
    """Return the value that Student's t exceeds with the probability ``level``."""
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, level))


@functools.lru_cache(maxsize=4096)
def _f_quantile(freedom: int, pooled_freedom: int) -> float:
    from scipy.special import fdtri

    return float(fdtri(freedom, pooled_freedom, 1 - _OUTLIER_LEVEL))


def _interval(centre: float, error: float, freedom: float, error_rate: float) -> Interval:
    if math.isnan(error):
        return math.nan, math.nan
    reach = t_quantile(freedom, error_rate / 2) * error
    return centre - reach, centre + reach
