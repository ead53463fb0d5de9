"""The strategy that decides by rows: under ``race``, ``prune``, ``max_trials`` or a search.

A contest has three stages:

1. Every row runs its first seed. A search adds a row whenever a lane is free, so that its proposal
   rests on all results so far. Under ``prune``, poor curves pause.
2. Paused trials go on if the finished ones show that they may win.
3. The other seeds run: those that the race asks for, or else all.

A trial is asked for only once it is to run, so those that prove needless leave no record. A lane
that would idle runs ahead: it gets a trial that will probably be due.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from lightning_qdaq.store.events import Dropped, RanAhead
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.candidates import Candidate
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.strategies.base import Decision, Define, Run, Savings, Strategy
from lightning_qdaq.sweep.strategies.budget import Budget, is_capped
from lightning_qdaq.sweep.strategies.field import Field, was_begun
from lightning_qdaq.sweep.strategies.pauses import Pauses
from lightning_qdaq.sweep.strategies.pruning import spread
from lightning_qdaq.sweep.strategies.race import Cell, Drop, Race, RaceRules
from lightning_qdaq.sweep.strategies.search import Proposals


class Contest(Strategy):
    """Decides among the rows of one plan, and looks at no other trial in the folder.

    Attributes:
        field: The rows, and how far each has come.
    """

    def __init__(self, plan: Plan, state: SweepState) -> None:
        options = plan.options
        self.field = Field(state)
        self._plan = plan
        self._state = state
        self._seed_places = {seed: place for place, seed in enumerate(plan.seeds)}
        self._budget = Budget(plan.max_trials)
        self._pauses = Pauses(options.objective, state, self._budget)
        self._proposals = Proposals(plan, state, plan.search) if plan.search else None
        self._race = None
        if options.race:
            rules = RaceRules(len(plan.seeds), options.margin_in_use, plan.baseline)
            self._race = Race(rules, self._is_repeat)
        # Whether the other seeds wait until every row has been tried.
        self._has_stages = options.race or options.is_limited

        self._decisions: list[Decision] = []
        self._wanted: deque[Sequence[TrialSpec]] = deque()  # They wait for the budget.
        self._awaiting_first: set[str] = set()  # Rows whose first trial has not ended.
        self._lacks_budget_to_resume = False
        self._are_firsts_reviewed = False  # Whether the second stage is over.
        self._race_drops: dict[str, Drop] = {}
        self._surplus: list[str] = []  # The trials that ran ahead in vain.
        self._ahead: list[TrialSpec] | None = None  # For an idle lane, until something changes.
        self._begin()

    @property
    def is_over(self) -> bool:
        """Whether nothing runs and nothing will, once ``decide`` has no more to say."""
        return not self.field.open and not self.can_propose()

    @property
    def remaining(self) -> int:
        if self.is_over:
            return 0
        most = self.field.reserve + self._unasked * len(self._plan.seeds) * self._plan.width
        # A first trial that pauses leaves most of its cost to another.
        may_pause = len(self._awaiting_first) + self._unasked if self._plan.prunes else 0
        return int(max(min(most, self._budget.left + may_pause), 0))

    def decide(self) -> list[Decision]:
        # What the folder holds comes first, so that it counts before anything new is allowed.
        if not self._decisions:
            self._advance()
            self._run_wanted()
        decisions, self._decisions = self._decisions, []
        return decisions

    def finished(self, trial: TrialSpec) -> None:
        row, record = self.field.row_of(trial), self._state.records[trial.id]
        self.field.end(trial)
        self._budget.settle(record)
        self._ahead = None
        if trial.id == row.first.id:
            self._first_ended(row)
        place = self._seed_places[trial.seed]
        if self._race and self.field.have_ended(row.seeds[place]) and record.status != "pruned":
            self._race.put((row.id, place), self._loss(row.seeds[place]))
        self._tell_search(row)

    def can_fill_lane(self) -> bool:
        return self.can_propose() or bool(self._trial_for_idle_lane())

    def fill_lane(self) -> list[Decision]:
        if self._proposals and self.can_propose():
            proposal, row = self._proposals.ask()
            self._decisions.append(proposal)
            self._enter(row)
            return self.decide()
        for trial in self._trial_for_idle_lane():
            row = self.field.row_of(trial)
            if row.id in self._pauses.rows:
                self._resume(row)
            else:
                self._run([trial])
        return self.decide()

    def should_prune(self, trial: TrialSpec) -> bool:
        row = self.field.row_of(trial)
        # Unlike the option prune, plan.prunes also covers the pruner of a search.
        if not self._plan.prunes or trial.id != row.first.id:
            return False
        values = self._pauses.follow(row)
        if not self._may_be_pruned(row) or not self._pauses.is_past_last_pause(row):
            return False
        if self._plan.options.prune and self._pauses.is_at_check(row):
            self._ahead = None
            unstarted = self._unasked + sum(
                not self._has_started(name) for name in self._awaiting_first
            )
            unfunded = self._unasked + len(self._wanted)
            if self._pauses.should_pause(row, unstarted, unfunded):
                return True
        return bool(self._proposals and self._proposals.should_prune(row, values))

    def foreseeable(self) -> list[TrialSpec]:
        return [trial for row in self.field.rows.values() for trial in self.field.untaken(row)]

    def savings(self) -> Savings:
        field = self.field
        saved = sum(field.count_untaken(field.rows[row]) for row in field.dropped)
        if self._race and self._race.is_over:
            saved += field.reserve
        return Savings(
            rows=len(field.rows),
            dropped=len(field.dropped),
            planned=len(field.rows) * len(self._plan.seeds) * self._plan.width,
            saved=saved,
            pruned=len(self._pauses.rows),
            cut_short=int(bool(self._wanted or self._lacks_budget_to_resume or self._unasked)),
        )

    def rows_in_grid_order(self) -> list[Candidate]:
        """Return the rows in the order of the results, which decides between equal means."""
        planned = {row.id: row for row in self._plan.candidates}
        return list((planned | self.field.rows).values())

    # Rows enter, and run their first seed.

    def _begin(self) -> None:
        rows = self._plan.candidates
        if self._plan.options.prune:  # The baseline's curve is whole in any case, so it goes first.
            rows = sorted(spread(rows), key=lambda row: row.id != self._plan.baseline)
        if self._plan.options.prune or self._has_stages:
            self._decisions.append(Define([row.first for row in self._plan.candidates]))
        for row in rows:
            self._enter(row)
        if self._proposals:
            for row in self._proposals.restore():
                self._enter(row)

    def _enter(self, row: Candidate) -> None:
        if row.id in self.field.rows:  # A search has proposed it before.
            self._tell_search(self.field.rows[row.id])
            return
        self.field.enter(row)
        self._awaiting_first.add(row.id)
        self._are_firsts_reviewed = False
        pauses = self._plan.options.prune
        if not (pauses or self._has_stages):
            self._run(row.trials)
            return
        # What an earlier call has begun is finished, whether it is due or not.
        self._run([trial for trial in row.trials if was_begun(self._state, trial)])
        self._wanted.append([row.first] if pauses else row.seeds[0])

    def _first_ended(self, row: Candidate) -> None:
        self._awaiting_first.discard(row.id)
        self._are_firsts_reviewed = False
        options = self._plan.options
        if self._plan.prunes or self._state.records[row.first.id].status == "pruned":
            self._pauses.note_end(row)
        if row.id in self._pauses.rows:
            if options.prune or self._has_stages:
                self._set_dropped(row, self._pauses.explain(row))
        elif not self._has_stages:
            self._wanted.append(row.trials)
        elif options.prune:
            self._wanted.append(row.seeds[0])

    def _has_started(self, name: str) -> bool:
        record = self._state.records.get(self.field.rows[name].first.id)
        return bool(record and record.attempts)

    def _may_be_pruned(self, row: Candidate) -> bool:
        """Return whether the row has only its first trial so far, and is not the baseline."""
        return self.field.count_taken(row) == 1 and row.id != self._plan.baseline

    # The search.

    @property
    def _unasked(self) -> int:
        return self._proposals.remaining if self._proposals else 0

    def can_propose(self) -> bool:
        """Return whether the search has a proposal left that the budget allows."""
        cost = 1 if self._plan.options.prune else self._plan.width
        return self._unasked > 0 and not self._wanted and cost <= self._budget.left

    def _tell_search(self, row: Candidate) -> None:
        if not self._proposals:
            return
        told: Sequence[TrialSpec] = row.trials
        if row.id in self._pauses.rows:
            told = [row.first]
        elif self._has_stages:
            told = row.seeds[0]
        if self.field.have_ended(told):
            self._proposals.tell(row, told)

    # After the first seeds.

    def _advance(self) -> None:
        if self._awaiting_first or self._unasked:
            return
        if not self._are_firsts_reviewed:
            if self._resume_a_paused_row():
                return
            self._are_firsts_reviewed = True
            self._begin_other_seeds()
        if self._race:
            self._advance_race(self._race)

    def _resume_a_paused_row(self) -> bool:
        """Let the most promising one go on, if any. Its end may show that the others need not."""
        if not self._plan.options.prune:
            return False
        promising = self._pauses.promising()
        for row in promising:
            if self._pauses.can_afford(row):
                self._resume(row)
                return True
        # One that only the budget holds back is not dropped, so it keeps the verdict open.
        held_back = {row.id for row in promising}
        self._lacks_budget_to_resume = bool(held_back)
        for row in self._pauses.rows.values():
            self._set_dropped(row, "" if row.id in held_back else self._pauses.explain(row))
        return False

    def _resume(self, row: Candidate) -> None:
        self._pauses.resume(row)
        self._awaiting_first.add(row.id)
        self._set_dropped(row, "")
        self.field.take(row.first)
        self._decisions.append(Run([row.first]))
        self._ahead = None

    def _begin_other_seeds(self) -> None:
        rows = [row for row in self.rows_in_grid_order() if row.id not in self._pauses.rows]
        if self._race:
            self._race.set_rows([row.id for row in rows])
        elif self._has_stages:
            for place in range(1, len(self._plan.seeds)):
                self._wanted.extend(row.seeds[place] for row in rows)

    def _advance_race(self, race: Race) -> None:
        before = race.round
        for name, place in race.advance():
            self._wanted.append(self.field.rows[name].seeds[place])
        if race.round is before:
            return
        drops = dict(race.round.dropped)
        for name in self._race_drops | drops:
            if drops.get(name) != self._race_drops.get(name) and name not in self._pauses.rows:
                row = self.field.rows[name]
                reason = self.field.explain(row, drops[name]) if name in drops else ""
                self._set_dropped(row, reason)
        self._race_drops = drops
        self._set_surplus(self._unread(race) if race.is_over else [])

    def _unread(self, race: Race) -> list[str]:
        """Return the trials that ran ahead in vain: the race has ended without their scores."""
        unread = []
        for row in self.field.rows.values():
            for place, folds in enumerate(row.seeds):
                if place and not race.has_read((row.id, place)):
                    unread += [trial.id for trial in folds if self.field.is_taken(trial)]
        return unread

    def _is_repeat(self, cell: Cell) -> bool:
        name, place = cell
        return self.field.is_repeat(self.field.rows[name], place)

    def _loss(self, folds: Sequence[TrialSpec]) -> float | None:
        """Return one seed's score, signed so that lower is better; ``None`` if it was lost."""
        score = self.field.score(folds)
        return None if score is None else self._plan.options.objective.as_loss(score)

    # Lanes that would idle.

    def _trial_for_idle_lane(self) -> list[TrialSpec]:
        """Return the trial for a lane that would idle, if there is one."""
        if self._ahead is None:
            self._ahead = self._likeliest()
        return self._ahead

    def _likeliest(self) -> list[TrialSpec]:
        field = self.field
        if not field.open or self._wanted:
            return []
        if self._plan.options.prune and not self._are_firsts_reviewed:
            for row in self._pauses.promising():
                if self._pauses.can_afford(row):
                    return [row.first]
        # Under a cap, a wasted seed displaces a due one, so results would depend on the lanes.
        if is_capped(self._plan) or not field.reserve or (self._race and self._race.is_over):
            return []
        names = [name for name in field.rows if name not in self._pauses.rows]
        if self._race:
            names = self._race.contenders(names)
        rows = [row for row in map(field.rows.__getitem__, names) if self._may_run_ahead(row)]
        if not rows:
            return []
        # The likelier rows may run further ahead than the others.
        width = self._plan.width
        best = min(range(len(rows)), key=lambda i: field.count_taken(rows[i]) / width + i / 2)
        return [next(field.untaken(rows[best]))]

    def _may_run_ahead(self, row: Candidate) -> bool:
        may_yet_pause = row.id in self._awaiting_first and self._may_be_pruned(row)
        if may_yet_pause and self._pauses.has_checks_ahead(row):
            return False
        return self.field.count_untaken(row) > 0

    # Decisions.

    def _run_wanted(self) -> None:
        """Run what is wanted, in order, as far as the budget allows."""
        while self._wanted:
            trials = [trial for trial in self._wanted[0] if not self.field.is_taken(trial)]
            if trials and len(trials) > self._budget.left:
                return
            self._wanted.popleft()
            self._run(trials)

    def _run(self, trials: Iterable[TrialSpec]) -> None:
        for trial in list(trials):
            self.field.take(trial)
            self._budget.reserve(trial.id)
            self._decisions.append(Run([trial], keeps_pruned=self._stays_pruned(trial)))
            self._ahead = None

    def _stays_pruned(self, trial: TrialSpec) -> bool:
        """Return whether the trial stays as it is if an earlier call has pruned it.

        A call without ``prune`` fills in what that left out, but a search's verdicts hold.
        """
        row = self.field.row_of(trial)
        if row.id == self._plan.baseline or trial.id != row.first.id:
            return False
        return self._plan.options.prune or bool(self._state.proposals)

    def _set_dropped(self, row: Candidate, reason: str) -> None:
        """Take the row out of the running or, with an empty ``reason``, put it back."""
        if reason != self.field.dropped.get(row.id, ""):
            self.field.set_dropped(row, reason)
            self._decisions.append(Dropped([trial.config_id for trial in row.seeds[0]], reason))

    def _set_surplus(self, trials: list[str]) -> None:
        if trials == self._surplus:
            return
        if self._surplus:
            self._decisions.append(RanAhead(self._surplus, in_vain=False))
        if trials:
            self._decisions.append(RanAhead(trials, in_vain=True))
        self._surplus = trials
