"""The proposals of a ``search``, as rows of the sweep."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from lightning_qdaq.command.command import Command
from lightning_qdaq.store.events import Proposal
from lightning_qdaq.store.identity import decode, encode_params
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.candidates import Candidate, make_candidate
from lightning_qdaq.sweep.planning.plan import Plan, check_proposed
from lightning_qdaq.sweep.planning.space import Search, TrialSpec


class Proposals:
    """Asks the search for rows, and tells it once how each proposal has ended."""

    def __init__(self, plan: Plan, state: SweepState, search: Search) -> None:
        self._search = search
        self._plan = plan
        self._state = state
        self._asked = 0
        self._untold: dict[str, list[str]] = {}  # Keys by row: proposals may repeat one.
        self._search.begin(plan.mode, plan.options.monitor, default_pruner=not plan.options.prune)

    @property
    def remaining(self) -> int:
        return self._search.n_trials - self._asked

    def restore(self) -> Iterator[Candidate]:
        """Yield the rows that earlier calls were given."""
        recorded = self._state.proposals.get(self._plan.group, [])
        for encoded in recorded[: self._search.n_trials]:
            key, drawn = self._new_key(), {k: decode(v) for k, v in encoded.items()}
            yield self._row(key, self._search.restore(key, drawn))

    def ask(self) -> tuple[Proposal, Candidate]:
        """Return what the search has drawn, for the journal, and the row that follows from it."""
        key = self._new_key()
        try:
            drawn, params = self._search.ask(key)
            row = self._row(key, params)  # A proposal that is refused must not stay in the folder.
        except Exception:
            self._asked -= 1
            self._search.discard(key)
            raise
        return Proposal(encode_params(drawn), self._plan.group), row

    def should_prune(self, row: Candidate, values: Sequence[float]) -> bool:
        keys = self._untold.get(row.id)
        return keys is not None and self._search.should_prune(keys[0], values)

    def tell(self, row: Candidate, trials: Sequence[TrialSpec]) -> None:
        state = self._state
        for key in self._untold.pop(row.id, ()):
            self._search.tell(key, [state.result(state.records[t.id], t.params) for t in trials])

    def _new_key(self) -> str:
        self._asked += 1
        return f"{self._state.calls[0].uid}/{self._asked}"

    def _row(self, key: str, params: dict[str, Any]) -> Candidate:
        plan = self._plan
        if self._search.names is None:
            check_proposed(params, plan.constants)
            if isinstance(plan.options.fn, Command):
                plan.options.fn.check(params, complete=False)
        row = make_candidate(params, plan.folds, plan.seeds, {*params, *plan.over, *plan.by})
        self._untold.setdefault(row.id, []).append(key)
        return row
