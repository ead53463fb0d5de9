"""Merge what the ranks have logged over an epoch into one value for all."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from lightning import Trainer

from lightning_qdaq.callbacks.evaluation.gathering import from_finished_ranks
from lightning_qdaq.private import epoch_values
from lightning_qdaq.private.epoch_values import EpochValue


def merge_logged(
    trainer: Trainer, samples: int, *, with_steps: bool, is_divided: bool = True
) -> None:
    """Give every rank the epoch's values over all ranks. Every rank calls this.

    Args:
        samples: How many this rank has seen. They weigh a mean that it logs once for the epoch.
        with_steps: Whether to include the values that are logged for each batch.
        is_divided: Whether it is known that no two ranks have had the same samples.
    """
    own = []
    for logged in epoch_values.read(trainer):
        if not logged.is_per_batch:
            own.append(dataclasses.replace(logged, samples=samples))
        elif with_steps:
            own.append(logged)
    parts_by_key: dict[str, list[EpochValue]] = {}
    for rank in from_finished_ranks(own):
        for logged in rank:
            parts_by_key.setdefault(logged.key, []).append(logged)
    # The order is the same on all ranks, as it must be for computing their metrics together.
    for parts in parts_by_key.values():
        epoch_values.settle(trainer, parts[0], merge(parts, is_divided=is_divided))


def merge(parts: Sequence[EpochValue], *, is_divided: bool) -> float | None:
    """Return the value of all ranks' parts, or ``None`` if a metric computes it."""
    first = parts[0]
    if first.value is None:
        return None
    if first.reduction == "mean" and any(part.samples for part in parts):
        parts = [part for part in parts if part.samples]  # The mean of nothing is often NaN.
    values = [part.value for part in parts if part.value is not None]
    if any(math.isnan(value) for value in values):
        return math.nan
    are_equal = len(set(values)) == 1
    if first.reduction == "sum":
        is_repeated = are_equal and not is_divided and not first.is_synced
        return values[0] if is_repeated else sum(values)
    if first.reduction == "min":
        return min(values)
    if first.reduction == "max" or are_equal:
        return max(values)
    weights = [part.samples or 1 for part in parts]
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)
