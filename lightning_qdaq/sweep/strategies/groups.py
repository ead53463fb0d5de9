"""The strategy for ``by``: a contest for each group, which take turns on the lanes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from lightning_qdaq.sweep.planning.candidates import group_key
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.strategies.base import Decision, Define, Run, Savings, Strategy


class GroupContests(Strategy):
    """Runs the groups' strategies side by side.

    The groups' trials are queued in turn, and a free lane goes to the one that has had the fewest.
    So whenever the sweep is stopped, no group has been tuned much less than another.

    Only a group in which something has happened is asked anything, so that the cost of a trial does
    not grow with the number of groups.

    Args:
        contests: Each group's strategy, by ``group_key``.
        planned: Trials that are sure to run, in the order that they should have in the results.
    """

    def __init__(
        self, contests: Mapping[str, Strategy], by: Sequence[str], planned: Sequence[TrialSpec] = ()
    ) -> None:
        self._contests = contests
        self._by = by
        self._planned = planned
        self._group_of: dict[str, str] = {}  # By the id of a configuration.
        self._given = Counter[str]()  # How many trials each group has asked for.
        self._remaining = dict.fromkeys(contests, 0)
        self._total_remaining = 0
        # Dicts as ordered sets: the order of the groups must not depend on hashes.
        self._undecided = dict.fromkeys(contests)
        self._changed = dict.fromkeys(contests)
        self._hungry: dict[str, None] = {}  # The groups that have a use for a free lane.

    def decide(self) -> list[Decision]:
        decisions: list[Decision] = []
        if self._planned:
            decisions.append(Define(self._planned))
            self._planned = ()
        turns = []
        for group in list(self._undecided):
            own = self._contests[group].decide()
            self._changed[group] = None
            if not own:
                del self._undecided[group]
            decisions += [_without_running(decision) for decision in own]
            turns.append(list(self._single_runs(group, own)))
        for turn in itertools.zip_longest(*turns):
            decisions += [run for run in turn if run is not None]
        return decisions

    def finished(self, trial: TrialSpec) -> None:
        group = self._group(trial)
        self._contests[group].finished(trial)
        self._undecided[group] = None

    @property
    def remaining(self) -> int:
        self._review_changed()
        return self._total_remaining

    def can_fill_lane(self) -> bool:
        self._review_changed()
        return bool(self._hungry)

    def fill_lane(self) -> list[Decision]:
        self._review_changed()
        group = min(self._hungry, key=self._given.__getitem__)
        self._undecided[group] = None
        self._changed[group] = None
        decisions = self._contests[group].fill_lane()
        self._given[group] += sum(len(run.trials) for run in decisions if isinstance(run, Run))
        return decisions

    def should_prune(self, trial: TrialSpec) -> bool:
        group = self._group(trial)
        self._changed[group] = None  # A report can make it worth running ahead.
        return self._contests[group].should_prune(trial)

    def foreseeable(self) -> list[TrialSpec]:
        return [trial for contest in self._contests.values() for trial in contest.foreseeable()]

    def savings(self) -> Savings:
        return sum((contest.savings() for contest in self._contests.values()), Savings())

    def _group(self, trial: TrialSpec) -> str:
        if trial.config_id not in self._group_of:
            self._group_of[trial.config_id] = group_key(trial.params, self._by)
        return self._group_of[trial.config_id]

    def _single_runs(self, group: str, decisions: Sequence[Decision]) -> Iterator[Run]:
        for decision in decisions:
            if isinstance(decision, Run):
                self._given[group] += len(decision.trials)
                for trial in decision.trials:
                    yield Run([trial], decision.keeps_pruned)

    def _review_changed(self) -> None:
        """Ask the groups in which something has happened what they still need."""
        for group in self._changed:
            contest = self._contests[group]
            self._total_remaining += contest.remaining - self._remaining[group]
            self._remaining[group] = contest.remaining
            if contest.can_fill_lane():
                self._hungry[group] = None
            else:
                self._hungry.pop(group, None)
        self._changed.clear()


def _without_running(decision: Decision) -> Decision:
    """Return the decision, but only define its trials. They are run when their turn comes."""
    return Define(decision.trials) if isinstance(decision, Run) else decision
