"""What a sweep ranks by, and which of two values is the better."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Literal

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.outcomes import Mode

ScoreRule = Literal["best", "last", "mean", "returned"] | int
_SCORE_WORDS = ("best", "last", "mean", "returned")


@dataclass(frozen=True, slots=True)
class Objective:
    """The arguments ``monitor``, ``mode`` and ``score`` of a sweep.

    Attributes:
        monitor: The metric that ranks trials, or ``None`` if they return their scores.
        mode: Which end is best. With ``None``, nothing is ranked.
        score: Which value is a trial's score. With ``None``, the one that it clearly means.

    Example:
        >>> Objective("val_acc", "max").is_better(0.9, than=0.8)
        True
    """

    monitor: str | None = None
    mode: Mode | None = None
    score: ScoreRule | None = None

    def __post_init__(self) -> None:
        if self.score is not None:
            check_score_rule("score", self.score)
        if isinstance(self.score, numbers.Integral):
            object.__setattr__(self, "score", int(self.score))  # JSON cannot hold NumPy's.

    def __str__(self) -> str:
        end = {"min": "the lowest", "max": "the highest", None: "the unranked"}[self.mode]
        rule = "" if self.score is None else f" (score={self.score!r})"
        return f"{end} {self.monitor or 'score'}{rule}"

    @property
    def has_direction(self) -> bool:
        return self.mode is not None

    @property
    def sign(self) -> int:
        """1 if a higher value is better, and -1 if a lower one is."""
        return 1 if self.require_direction("Comparing scores") == "max" else -1

    def require_direction(self, what: str) -> Mode:
        """Return the mode, or raise an ``ArgumentError`` which says that ``what`` needs one."""
        if self.mode is None:
            raise ArgumentError(
                f"{what} needs mode='min' or mode='max', to know whether a lower or a higher "
                "score is better."
            )
        return self.mode

    def check(self) -> None:
        """Refuse arguments that do not go together."""
        if self.monitor is not None:
            self.require_direction(f"monitor={self.monitor!r}")
        elif self.score not in (None, "returned"):
            raise ArgumentError(
                f"score={self.score!r} picks among the values of a metric, so it needs a monitor, "
                "such as monitor='val_loss'."
            )

    def as_loss(self, value: float) -> float:
        """Return ``value`` with the sign that makes the lowest the best."""
        return -self.sign * value

    def is_better(self, value: float | None, *, than: float | None) -> bool:
        """Return whether ``value`` beats ``than``. A number beats NaN, and NaN beats ``None``."""
        if value is None or than is None:
            return value is not None
        if math.isnan(than):
            return not math.isnan(value)
        return self.as_loss(value) < self.as_loss(than)

    def sort_key(self, score: float | None) -> float:
        """Return a key that sorts the best score first, and one that is not finite last."""
        if score is None or not math.isfinite(score):
            return math.inf
        return self.as_loss(score)


def check_score_rule(name: str, value: object) -> None:
    """Refuse a value that the argument ``score`` cannot take."""
    if isinstance(value, str) and value in _SCORE_WORDS:
        return
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1:
        return
    raise ArgumentError(
        f"{name} must be 'best', 'last', 'mean', 'returned', or how many of the last reports to "
        f"average, not {value!r}."
    )
