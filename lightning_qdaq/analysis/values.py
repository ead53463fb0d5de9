"""Metrics as numbers, and numbers and parameters as the cells of a table."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence

from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.redaction import redact_values
from lightning_qdaq.store.identity import Text
from lightning_qdaq.text import printable, show_value

ABSENT = "-"
WIDEST_CELL = 48
CLOCKS = ("epoch", "step")  # What says when a report was made, and is no result.


def as_number(value: object) -> float | None:
    """Return ``value`` as a float, or ``None`` if it is text, a container or the like."""
    if type(value) is float:  # Histories are long, and the test for Real is slow.
        return value
    if not isinstance(value, numbers.Real):
        return None
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def drawable(value: object) -> float:
    """Return ``value`` as a float, or NaN if an axis could not hold it without overflowing."""
    number = as_number(value)
    return number if number is not None and abs(number) < 1e150 else math.nan


def sample_std(values: Sequence[float], mean: float) -> float:
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def numeric_metrics(trials: Iterable[TrialResult]) -> list[str]:
    """Return the metrics whose last value is a number in some trial, in the order first seen."""
    return list(
        dict.fromkeys(
            name
            for trial in trials
            for name, value in trial.metrics.items()
            if as_number(value) is not None
        )
    )


def number_style(size: float, *, resolving: float = 0.0) -> str:
    """Return the format for numbers of that size, in which a difference of ``resolving`` shows."""
    if size == 0 or 1e-2 <= size < 1e2:
        decimals = 4
    elif 1e-4 <= size < 1e7:
        decimals = 6 if size < 1 else 1
    else:
        return ".3e"
    if resolving:
        decimals = max(decimals, 1 - math.floor(math.log10(abs(resolving))))
    return f".{min(decimals, 12)}f"


def show_mean(mean: float, std: float = math.nan, digits: int | None = None) -> str:
    """Return ``0.8012 ± 0.0031``, with ``digits`` decimals or as many as the size calls for."""
    size = max(abs(mean), std) if math.isfinite(std) else abs(mean)
    style = number_style(size) if digits is None else f".{digits}f"
    return f"{mean:{style}}" if math.isnan(std) else f"{mean:{style}} ± {std:{style}}"


def show_bytes(count: int | None) -> str:
    if count is None:
        return ABSENT
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def shorten(text: str, width: int = WIDEST_CELL) -> str:
    """Cut the middle out of a long text: paths and reprs tend to differ at either end."""
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def parameter_columns(configs: Sequence[Mapping[str, object]]) -> dict[str, list[str]]:
    """Return each parameter's text in each configuration. Different values never look alike."""
    configs = [redact_values(params) for params in configs]
    names = dict.fromkeys(name for params in configs for name in params)
    return {name: _column(name, configs) for name in names}


def varied(columns: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return the columns that tell configurations apart; all of them if none does."""
    return {name: cells for name, cells in columns.items() if len(set(cells)) > 1} or dict(columns)


def _column(name: str, configs: Sequence[Mapping[str, object]]) -> list[str]:
    exact = [repr(params[name]) if name in params else ABSENT for params in configs]
    plain = [
        printable(show_value(params[name]) or "''") if name in params else ABSENT
        for params in configs
    ]
    brief = [_brief(params.get(name), cell) for params, cell in zip(configs, plain, strict=True)]
    for cells in (brief, plain):
        if len(set(cells)) == len(set(exact)):
            return cells
    return [printable(cell) for cell in exact]


def _brief(value: object, cell: str) -> str:
    if type(value) is float:
        return repr(float(f"{value:.6g}"))
    # Unlike a path, a list of settings such as a Recipe tells as much in its middle as at its ends.
    has_settings = isinstance(value, Text) or dataclasses.is_dataclass(value)
    return shorten(cell, 2 * WIDEST_CELL if has_settings else WIDEST_CELL)
