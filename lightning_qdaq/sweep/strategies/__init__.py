"""What runs next. A ``Strategy`` decides, and the ``Agenda`` records and queues."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.strategies.agenda import Agenda
from lightning_qdaq.sweep.strategies.base import Strategy
from lightning_qdaq.sweep.strategies.confirming import Confirming, confirming_seeds
from lightning_qdaq.sweep.strategies.contest import Contest
from lightning_qdaq.sweep.strategies.grid import Grid
from lightning_qdaq.sweep.strategies.groups import GroupContests


def make_agenda(plan: Plan, folder: SweepFolder) -> Agenda:
    """Return the agenda of the strategy that the plan calls for."""
    new_seeds = confirming_seeds(plan, folder.state)
    if not plan.groups:
        return Agenda(make_strategy(plan, folder.state, new_seeds), plan, folder)
    contests = {each.group: make_strategy(each, folder.state, new_seeds) for each in plan.groups}
    is_grid = all(isinstance(contest, Grid) for contest in contests.values())
    return Agenda(GroupContests(contests, plan.by, plan.trials if is_grid else ()), plan, folder)


def make_strategy(plan: Plan, state: SweepState, new_seeds: Sequence[int]) -> Strategy:
    """Return the strategy for one contest. ``new_seeds`` are those that confirm its winner."""
    if new_seeds:
        return Confirming(plan, state, new_seeds)
    options = plan.options
    if options.race or options.prune or plan.search or plan.max_trials is not None:
        return Contest(plan, state)
    return Grid(plan, state)
