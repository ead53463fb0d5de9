"""Which trial comes next: the grid's in order, or a search's proposals."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

from lightning_qdaq.sweep.folder import SweepFolder
from lightning_qdaq.sweep.ledger import monitored
from lightning_qdaq.sweep.plan import Plan
from lightning_qdaq.sweep.search import Search
from lightning_qdaq.sweep.space import TrialSpec, make_trials
from lightning_qdaq.sweep.values import decode, encode_params


class Supply:
    """The trials of this call that the folder does not hold yet.

    Attributes:
        trials: All of this call's so far, by id.
        kept: How many of them the folder held.
        restarted: How many of them start afresh because the code has changed.
    """

    def __init__(self, plan: Plan, folder: SweepFolder) -> None:
        self.trials: dict[str, TrialSpec] = {}
        self.kept = self.restarted = 0
        self._plan = plan
        self._folder = folder
        self._queue: deque[TrialSpec] = deque()
        self._admit(plan.trials)

    @property
    def remaining(self) -> int:
        """At most so many more will come."""
        return len(self._queue)

    def next(self) -> TrialSpec | None:
        return self._queue.popleft() if self._queue else None

    def again(self, trial: TrialSpec) -> None:
        self._queue.appendleft(trial)

    def should_prune(self, trial: TrialSpec) -> bool:
        return False

    def finished(self, trial: TrialSpec) -> None:
        """``trial`` will not be tried again in this call."""

    def _admit(self, trials: Sequence[TrialSpec]) -> list[TrialSpec]:
        """Take on ``trials``, and return those that join the queue."""
        ledger, new, queued = self._folder.ledger, [], []
        for trial in trials:
            if self.trials.setdefault(trial.id, trial) is not trial:
                continue
            record = ledger.records.get(trial.id)
            if record is None:
                new.append(trial)
            elif self._plan.options.on_change == "rerun" and ledger.changes(record):
                new.append(trial)
                self.restarted += 1
            elif record.is_kept:
                self.kept += 1
                continue
            queued.append(trial)
        has_log = self._plan.style == "trial"
        self._folder.record(self._folder.trial_event(trial, has_log=has_log) for trial in new)
        self._queue += queued
        return queued


class SearchSupply(Supply):
    """Asks for a proposal only when a lane is free, so that it rests on all results so far."""

    def __init__(self, plan: Plan, folder: SweepFolder, search: Search) -> None:
        super().__init__(plan, folder)
        self._search = search
        self._asked = 0
        self._open: set[str] = set()  # The ids of trials that are queued or running.
        self._keys: dict[str, list[str]] = defaultdict(
            list
        )  # Proposals may repeat a configuration.
        self._seeds_of: dict[str, list[TrialSpec]] = {}
        search.begin(plan.mode, plan.options.monitor)
        for encoded in folder.ledger.proposals[: search.n_trials]:
            key = self._new_key()
            self._take_up(key, search.restore(key, {k: decode(v) for k, v in encoded.items()}))

    @property
    def remaining(self) -> int:
        return len(self._queue) + (self._search.n_trials - self._asked) * len(self._plan.seeds)

    def next(self) -> TrialSpec | None:
        while not self._queue and self._asked < self._search.n_trials:
            key = self._new_key()
            params = self._search.ask(key)
            self._folder.record([{"event": "proposal", "params": encode_params(params)}])
            self._take_up(key, params)
        return super().next()

    def should_prune(self, trial: TrialSpec) -> bool:
        monitor, history = self._plan.options.monitor, self._folder.ledger.records[trial.id].history
        values = [entry[monitor or ""] for entry in monitored(history, monitor)]
        return self._search.should_prune(self._keys[trial.config_id][0], values)

    def finished(self, trial: TrialSpec) -> None:
        self._open.discard(trial.id)
        self._tell_if_done(trial.config_id)

    def _new_key(self) -> str:
        self._asked += 1
        return f"{self._folder.ledger.uid}/{self._asked}"

    def _take_up(self, key: str, params: dict[str, object]) -> None:
        trials = make_trials(params | self._plan.constants, self._plan.seeds, params)
        config = trials[0].config_id
        self._seeds_of[config] = trials
        self._keys[config].append(key)
        self._open.update(trial.id for trial in self._admit(trials))
        self._tell_if_done(config)

    def _tell_if_done(self, config: str) -> None:
        ledger, trials = self._folder.ledger, self._seeds_of[config]
        if not any(trial.id in self._open for trial in trials):
            results = [ledger.result(ledger.records[trial.id], trial.params) for trial in trials]
            for key in self._keys.pop(config):
                self._search.tell(key, results)
