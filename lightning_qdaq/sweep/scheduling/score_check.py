"""Stop a sweep as soon as its scores would mislead, and name the remedy."""

from __future__ import annotations

from lightning_qdaq.analysis.loading import results_of
from lightning_qdaq.errors import ScoreError
from lightning_qdaq.outcomes import DoubtKind
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.text import printable

_KEEPS_TRAINING = "The corrected call with out={out!r} trains nothing again."
_RUN_AGAIN = (
    "Then pass on_change='rerun' or another out. If one run is what you want, pass a single seed."
)


class ScoreCheck:
    """Looks at each of a call's completed trials, both those of earlier calls and new ones."""

    def __init__(self, plan: Plan, state: SweepState) -> None:
        self._plan = plan
        self._state = state
        self._planned = {trial.id for trial in plan.trials}
        self._seeds = {*plan.seeds, *(trial.seed for trial in plan.trials)}

    def check_folder(self) -> None:
        """Raise a ``ScoreError`` if the results that the call would build on are in doubt."""
        for record in filter(self._counts, self._state.records.values()):
            error = self.error_about(record)
            if error:
                raise error

    def error_about(self, record: Record) -> ScoreError | None:
        """Return the error with which the sweep must stop in the light of this trial, if any."""
        role = self._plan.role
        if record.status != "completed" or not (role.lasts and role.is_ranked):
            return None
        state = self._state
        doubt = state.score(record).doubt
        if doubt and (doubt.about is DoubtKind.UNCLEAR_SCORE or self._acts_on_scores()):
            advice = _KEEPS_TRAINING.format(out=str(state.root))
            return self._error(f"{record.trial.name}: {doubt.text} {advice}")
        twin = next(filter(self._counts, state.random_states.twins(record)), None)
        if twin is None or (state.is_released(record) and state.is_released(twin)):
            return None
        doubt = state.random_states.doubt(record)
        assert doubt is not None
        return self._error(f"{twin.trial.name} and {record.trial.name}: {doubt.text} {_RUN_AGAIN}")

    def _counts(self, record: Record) -> bool:
        """Return whether this call will rank or confirm with the result that ``record`` has."""
        options, trial = self._plan.options, record.trial
        if options.on_change == "rerun" and self._state.code.changes(record):
            return False
        if trial.confirms:
            return options.confirm > 0
        return trial.id in self._planned or (bool(options.search) and trial.seed in self._seeds)

    def _acts_on_scores(self) -> bool:
        """Return whether the call does more with a release's scores than to list them."""
        options, records = self._plan.options, self._state.records
        if options.needing_direction():
            return True
        return not all(key in records and records[key].is_kept for key in self._planned)

    def _error(self, text: str) -> ScoreError:
        state = self._state
        results = results_of(state, dict.fromkeys(state.records), state.root)
        return ScoreError(printable(text), results)
