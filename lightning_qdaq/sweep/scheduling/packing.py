"""Under ``trials_per_device="auto"``: how much memory each trial is expected to need."""

from __future__ import annotations

from collections.abc import Iterable

from lightning_qdaq.store.record import Record
from lightning_qdaq.sweep.planning.space import TrialSpec


class Packing:
    """A trial needs what its configuration has used, or else the most that any trial has."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._peaks: dict[str, int] = {}
        self._most = 0
        self._crowded_out: set[str] = set()
        for record in records:
            self.learn(record)

    def learn(self, record: Record) -> bool:
        """Take in a trial's peak, if it ran to its end. Return whether it has one."""
        peak = max((attempt.peak_memory or 0 for attempt in record.attempts), default=0)
        if peak and record.is_kept:
            config = record.trial.config
            self._peaks[config] = max(self._peaks.get(config, 0), peak)
            self._most = max(self._most, peak)
        return peak > 0

    def crowded_out(self, trial: TrialSpec) -> None:
        """Note that it has run out of memory in company."""
        self._crowded_out.add(trial.id)

    def must_be_alone(self, trial: TrialSpec) -> bool:
        return trial.id in self._crowded_out

    def need(self, trial: TrialSpec | None) -> int | None:
        """Return the bytes that it needs, or ``None`` if it is to run alone.

        ``trial`` is ``None`` if it has yet to be chosen.
        """
        if trial and self.must_be_alone(trial):
            return None
        return (trial and self._peaks.get(trial.config_id)) or self._most or None
