"""The queue of trials that wait for a lane, and the one place that records decisions."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Sequence

from lightning_qdaq.store import paths
from lightning_qdaq.store.events import Definition
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.identity import encode_params
from lightning_qdaq.store.record import Record
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.strategies.base import Decision, Define, Run, Strategy


class Next(enum.Enum):
    TRIAL = "a free lane could be used now"
    WAIT = "what comes depends on trials that have not ended"
    DONE = "no more will come"


class Agenda:
    """Carries out a strategy's decisions, and gives the scheduler the trials that must run.

    Attributes:
        trials: All of this call's so far, by id.
    """

    def __init__(self, strategy: Strategy, plan: Plan, folder: SweepFolder) -> None:
        self.trials: dict[str, TrialSpec] = {}
        self._strategy = strategy
        self._plan = plan
        self._folder = folder
        self._queue: deque[TrialSpec] = deque()
        self._open: set[str] = set()  # The trials that are queued or running.
        self._kept: set[str] = set()
        self._refusal: Exception | None = None  # Of a proposal; raised once no trial is open.
        self._catch_up()

    @property
    def kept(self) -> int:
        """How many of the trials the folder held already."""
        return len(self._kept)

    @property
    def remaining(self) -> int:
        """At most so many more will come."""
        return len(self._queue) + self._strategy.remaining

    @property
    def upcoming(self) -> TrialSpec | None:
        """What ``next`` will return, if that is known already."""
        return self._queue[0] if self._queue else None

    def outlook(self) -> Next:
        """Say what comes. Ask before taking a lane, so that no GPU is queued for in vain."""
        if self._queue or self._can_fill_lane():
            return Next.TRIAL
        if self._open:
            return Next.WAIT
        if self._refusal:
            raise self._refusal
        return Next.DONE

    def next(self) -> TrialSpec | None:
        """Return the trial for a lane that is free now. After ``None``, the outlook has changed."""
        while not self._queue and self._can_fill_lane():
            try:
                decisions = self._strategy.fill_lane()
            except Exception as error:  # A search's space may be a function of the user's.
                self._refusal = error
                return None
            self._carry_out(decisions)
            self._catch_up()
        return self._queue.popleft() if self._queue else None

    def should_prune(self, trial: TrialSpec) -> bool:
        return self._strategy.should_prune(trial)

    def finished(self, trial: TrialSpec) -> None:
        """Note that ``trial`` has ended and has no retry left.

        If someone lets it run again, the scheduler does that, and then calls this again.
        """
        self._conclude([trial])

    def foreseeable(self) -> list[TrialSpec]:
        """Return the trials that may yet come, and that are not defined."""
        return [trial for trial in self._strategy.foreseeable() if trial.id not in self.trials]

    def foresee(self, trials: Sequence[TrialSpec]) -> None:
        """Define these of the foreseeable trials, so that they can be cancelled."""
        self._define(trials)

    def withdraw(self, trials: Sequence[TrialSpec]) -> None:
        """Note that ``trials`` were cancelled while they waited, here or for a retry."""
        ids = {trial.id for trial in trials}
        self._queue = deque(trial for trial in self._queue if trial.id not in ids)
        self._conclude(trials)

    def savings(self) -> str:
        """Return a sentence for the end of the sweep, on what did not have to run; or nothing."""
        return str(self._strategy.savings())

    def _can_fill_lane(self) -> bool:
        return self._refusal is None and self._strategy.can_fill_lane()

    def _conclude(self, trials: Sequence[TrialSpec]) -> None:
        for trial in trials:
            self._open.discard(trial.id)
            self._strategy.finished(trial)
        self._catch_up()

    def _catch_up(self) -> None:
        while decisions := self._strategy.decide():
            self._carry_out(decisions)

    def _carry_out(self, decisions: Sequence[Decision]) -> None:
        self._folder.record([each for each in decisions if not isinstance(each, Define | Run)])
        for decision in decisions:
            if isinstance(decision, Define | Run):
                self._define(decision.trials)
            if isinstance(decision, Run):
                for trial in decision.trials:
                    self._enqueue(trial, keeps_pruned=decision.keeps_pruned)

    def _define(self, trials: Sequence[TrialSpec]) -> None:
        """Give each new trial a record, and a fresh one to each whose record is of no use."""
        state = self._folder.state
        definitions = []
        for trial in trials:
            if trial.id in self.trials:
                continue
            self.trials[trial.id] = trial
            if trial.id in state.undefined:
                self._folder.record([self._definition(trial)])
            record = state.records.get(trial.id)
            has_other_weights = record is not None and record.trial.evaluates != trial.evaluates
            if record is None or has_other_weights or self._starts_afresh(record):
                definitions.append(self._definition(trial))
        self._folder.record(definitions)

    def _starts_afresh(self, record: Record) -> bool:
        return record.is_unscored  # Going on from its last checkpoint would log nothing new.

    def _enqueue(self, trial: TrialSpec, *, keeps_pruned: bool) -> None:
        status = self._folder.state.records[trial.id].status
        if status == "cancelled":
            self._strategy.finished(trial)
        elif status == "completed" or (status == "pruned" and keeps_pruned):
            self._kept.add(trial.id)
            self._strategy.finished(trial)
        elif trial.id not in self._open:
            self._kept.discard(trial.id)
            self._open.add(trial.id)
            self._queue.append(trial)

    def _definition(self, trial: TrialSpec) -> Definition:
        lost = self._folder.state.undefined.get(trial.id)
        if lost:
            folder = lost.trial.dir
        else:
            folder = paths.new_trial_folder(self._folder.root, trial.name, trial.id)
        params = encode_params(trial.params)
        log = paths.LOG if self._plan.role.lasts else None
        return Definition(
            trial.id,
            trial.config_id,
            trial.name,
            trial.seed,
            params,
            folder,
            log,
            trial.confirms,
            trial.evaluates,
        )
