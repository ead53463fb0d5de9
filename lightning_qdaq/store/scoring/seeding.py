"""Find the seeds of a configuration that trained from one random state."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction

from lightning_qdaq.outcomes import DoubtKind
from lightning_qdaq.store.events import Doubt, Reseeded
from lightning_qdaq.store.history import is_incidental
from lightning_qdaq.store.record import Record

# Relative differences between two results of one computation: on a GPU, and where all is exact.
_KERNEL_NOISE = 1e-3
_ROUNDING = 1e-5
_BEYOND_CHANCE = 2  # Seeds whose results agree with another's.

_State = tuple[str, str]  # A configuration's id, and the digest of a random state.


class RandomStates:
    """The trials whose code has seeded a generator, by the random state that came of it."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self._records = records
        self._trials: dict[_State, dict[str, None]] = {}
        self._shared: dict[_State, None] = {}  # The states of more than one trial.

    def add(self, trial_id: str, fact: Reseeded) -> None:
        record = self._records.get(trial_id)
        if record is None:
            return
        state = (record.trial.config, fact.digest)
        self._trials.setdefault(state, {})[trial_id] = None
        if len(self._trials[state]) > 1:
            self._shared[state] = None

    def twins(self, record: Record) -> Iterator[Record]:
        """Yield the other completed seeds that are the same run as ``record``."""
        if record.reseeded is None or record.status != "completed":
            return
        state = (record.trial.config, record.reseeded.digest)
        if state in self._shared and (record.reseeded.is_sure or self._results_agree()):
            yield from (other for other in self._completed(state) if other is not record)

    def doubt(self, record: Record) -> Doubt | None:
        """Return the doubt about a trial that has a twin."""
        if record.reseeded is None or next(self.twins(record), None) is None:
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

    def _completed(self, state: _State) -> Iterator[Record]:
        for trial_id in self._trials[state]:
            record = self._records[trial_id]
            # It may have started afresh since, under other code.
            is_current = record.reseeded is not None and record.reseeded.digest == state[1]
            if is_current and record.status == "completed":
                yield record

    def _results_agree(self) -> bool:
        """Return whether seeds that share a state always share their results, and not by chance.

        All configurations run the same code, so one pair that differs shows that the trial's seed
        has another way in.
        """
        evidence = 0
        for state in self._shared:
            results = map(_final_numbers, self._completed(state))
            first = next(results, {})
            for other in results:
                if not _are_close(first, other, _KERNEL_NOISE):
                    return False
                is_exact = _are_close(first, other, _ROUNDING)
                is_telling = is_exact and not all(map(_may_be_a_share, first.values()))
                evidence += _BEYOND_CHANCE if is_telling else 1
        return evidence >= _BEYOND_CHANCE


def _are_close(a: Mapping[str, float], b: Mapping[str, float], tolerance: float) -> bool:
    if not a or a.keys() != b.keys():
        return False
    return all(math.isclose(a[name], b[name], rel_tol=tolerance) for name in a)


def _may_be_a_share(value: float) -> bool:
    """Return whether it is as round as an accuracy, which two runs may well have in common."""
    if not math.isfinite(value):
        return True
    nearby = (round(value, 4), float(Fraction(value).limit_denominator(200)))
    return any(math.isclose(value, each, rel_tol=2e-7) for each in nearby)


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
