"""A contest's rows, and how far each has come."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from lightning_qdaq.analysis.replicates import independent
from lightning_qdaq.analysis.statistics.inference import mean
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.candidates import Candidate
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.strategies.race import Drop, Exit
from lightning_qdaq.text import counted

_MISHAPS = {"failed": "failed", "timeout": "timed out", "cancelled": "was cancelled"}


class Field:
    """Knows which trials of each row were asked for, which have ended, and which rows are out.

    Attributes:
        rows: By their ids, in the order in which they entered.
        open: The ids of the trials that were asked for and have not ended.
        dropped: Why a row gets no more seeds, by its id.
        reserve: How many trials of the other rows were not asked for.
    """

    def __init__(self, state: SweepState) -> None:
        self.rows: dict[str, Candidate] = {}
        self.open: set[str] = set()
        self.dropped: dict[str, str] = {}
        self.reserve = 0
        self._state = state
        self._row_of_config: dict[str, Candidate] = {}
        self._taken: set[str] = set()
        self._untaken = Counter[str]()  # By row.

    def enter(self, row: Candidate) -> None:
        self.rows[row.id] = row
        for trial in row.seeds[0]:
            self._row_of_config[trial.config_id] = row
        self._untaken[row.id] = len(row.trials)
        self.reserve += self._untaken[row.id]

    def row_of(self, trial: TrialSpec) -> Candidate:
        return self._row_of_config[trial.config_id]

    def take(self, trial: TrialSpec) -> None:
        """Note that the trial was asked for, for the first time or after a pause."""
        self.open.add(trial.id)
        if trial.id in self._taken:
            return
        self._taken.add(trial.id)
        row = self.row_of(trial)
        self._untaken[row.id] -= 1
        if row.id not in self.dropped:
            self.reserve -= 1

    def end(self, trial: TrialSpec) -> None:
        self.take(trial)  # It may have been cancelled before it was asked for.
        self.open.discard(trial.id)

    def set_dropped(self, row: Candidate, reason: str) -> None:
        """Take the row out of the running or, with an empty ``reason``, put it back."""
        if self.dropped.pop(row.id, None):
            self.reserve += self._untaken[row.id]
        if reason:
            self.dropped[row.id] = reason
            self.reserve -= self._untaken[row.id]

    def is_taken(self, trial: TrialSpec) -> bool:
        return trial.id in self._taken

    def count_taken(self, row: Candidate) -> int:
        return len(row.seeds) * len(row.seeds[0]) - self._untaken[row.id]

    def count_untaken(self, row: Candidate) -> int:
        return self._untaken[row.id]

    def untaken(self, row: Candidate) -> Iterator[TrialSpec]:
        """Yield the row's trials that were not asked for, seed by seed."""
        for folds in row.seeds:
            yield from (trial for trial in folds if trial.id not in self._taken)

    def ended(self, trial: TrialSpec) -> Record | None:
        """Return the trial's record, if this call will not run it, or not again."""
        if trial.id not in self._taken or trial.id in self.open:
            return None
        return self._state.records[trial.id]

    def have_ended(self, trials: Sequence[TrialSpec]) -> bool:
        return all(self.ended(trial) for trial in trials)

    def is_repeat(self, row: Candidate, place: int) -> bool:
        """Return whether the seed at ``place`` only repeats the run of an earlier one.

        It must have completed, and all earlier ones must have ended.
        """
        completed = [folds for folds in row.seeds[: place + 1] if self.score(folds) is not None]
        runs = [[self._result(trial) for trial in folds] for folds in completed]
        return independent(runs)[-1] is not runs[-1]

    def explain(self, row: Candidate, drop: Drop) -> str:
        """Return in words why the race has dropped the row."""
        seeds = counted(drop.seeds, "seed")
        if drop.cause is Exit.BEHIND:
            return f"clearly behind after {seeds}"
        if drop.cause is Exit.WITHIN_MARGIN:
            return f"within the margin after {seeds}"
        read = row.seeds[: drop.seeds]
        if drop.cause is Exit.NOT_FINITE:
            read = [folds for folds in read if self.score(folds) is not None]
        mishaps = [self._mishap(folds) for folds in read]
        first, *others = filter(None, mishaps)
        return f"{first}, and {len(others)} more gave no score" if others else first

    def _mishap(self, folds: Sequence[TrialSpec]) -> str:
        """Return why a seed that has ended has no finite score, or nothing if it has one."""
        seed = f"seed {folds[0].seed}"
        for trial in folds:
            record = self._state.records[trial.id]
            if record.status != "completed":
                return f"{seed} {_MISHAPS.get(record.status, 'did not complete')}"
            if self._state.score(record).value is None:
                return f"{seed} has no score"
        score = self.score(folds) or 0.0
        if math.isnan(score):
            return f"{seed} scored NaN"
        return f"{seed} scored {score}" if math.isinf(score) else ""

    def _result(self, trial: TrialSpec) -> TrialResult:
        return self._state.result(self._state.records[trial.id], trial.params)

    def score(self, folds: Sequence[TrialSpec]) -> float | None:
        """Return the mean score of trials that have ended, or ``None`` unless all completed.

        As in the ranking, a trial that completed without a score makes the mean NaN.
        """
        records = [self._state.records[trial.id] for trial in folds]
        if any(record.status != "completed" for record in records):
            return None
        scores = [self._state.score(record).value for record in records]
        return mean([math.nan if score is None else score for score in scores])


def was_begun(state: SweepState, trial: TrialSpec) -> bool:
    """Return whether an earlier call has started the trial, or someone has cancelled it."""
    record = state.records.get(trial.id) or state.undefined.get(trial.id)
    return record is not None and (bool(record.attempts) or record.status == "cancelled")
