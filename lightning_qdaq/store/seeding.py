"""Find the seeds of a configuration that trained from one random state."""

from __future__ import annotations

import math
from collections.abc import Mapping

from lightning_qdaq.outcomes import DoubtKind
from lightning_qdaq.store.events import Doubt, Reseeded
from lightning_qdaq.store.history import is_incidental
from lightning_qdaq.store.record import Record

_KERNEL_NOISE = 1e-3  # By this share, a GPU's rounding may change a result of one computation.


class RandomStates:
    """The trials whose code has seeded a generator, by the random state that came of it."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self._records = records
        self._trials: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, trial_id: str, fact: Reseeded) -> None:
        record = self._records.get(trial_id)
        if record is not None:
            self._trials.setdefault((record.trial.config, fact.digest), {})[trial_id] = None

    def twins(self, record: Record) -> list[Record]:
        """Return the other completed seeds that trained from the random state of ``record``."""
        if record.reseeded is None or record.status != "completed":
            return []
        ids = self._trials.get((record.trial.config, record.reseeded.digest), ())
        others = (self._records[trial_id] for trial_id in ids if trial_id != record.trial.id)
        return [other for other in others if _is_one_run(record, other)]

    def doubt(self, record: Record) -> Doubt | None:
        if record.reseeded is None or not self.twins(record):
            return None
        seed = record.reseeded.seed
        what = "a seed of its own" if seed is None else f"the seed {seed}"
        text = (
            "The seeds trained from an identical random state, so they count as one: the code or "
            f"its config sets {what}. Remove that, as the sweep seeds each trial, or pass it "
            "trial.seed, or {seed} in a command. If it only fixes a split or the initial weights, "
            "call seed_everything(trial.seed) after those."
        )
        return Doubt(text, DoubtKind.SAME_RANDOM_STATE)


def _is_one_run(a: Record, b: Record) -> bool:
    if not (a.reseeded and b.reseeded) or b.status != "completed":
        return False
    if a.reseeded.digest != b.reseeded.digest:  # One of them has started afresh since.
        return False
    return (a.reseeded.is_sure and b.reseeded.is_sure) or _results_agree(a, b)


def _results_agree(a: Record, b: Record) -> bool:
    """Return whether the two end with the same numbers, but for rounding."""
    ours, theirs = _final_numbers(a), _final_numbers(b)
    if not ours or ours.keys() != theirs.keys():
        return False
    return all(math.isclose(ours[name], theirs[name], rel_tol=_KERNEL_NOISE) for name in ours)


def _final_numbers(record: Record) -> dict[str, float]:
    numbers = {
        name: value
        for entry in record.history
        for name, value in entry.items()
        if isinstance(value, int | float) and not is_incidental(name)
    }
    if record.returned is not None:
        numbers[""] = record.returned
    return numbers
