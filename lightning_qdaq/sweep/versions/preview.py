"""What a call would run, given what its folder holds. Nothing is written."""

from __future__ import annotations

from dataclasses import dataclass

from lightning_qdaq.errors import FolderError, warn
from lightning_qdaq.store import paths
from lightning_qdaq.store.folder import read_state
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.versions.freezing import CallCode


@dataclass(frozen=True)
class Preview:
    """The trials of the plan that are still to run.

    Attributes:
        most: How many can run at most, with a search's proposals and the confirmation.
        kept: How many results the folder holds for the call.
        notice: What the call would say about changes of code.
    """

    trials: list[TrialSpec]
    most: int
    kept: int = 0
    notice: str | None = None


def has_sweep(plan: Plan) -> bool:
    return plan.out is not None and (plan.out / paths.JOURNAL).exists()


def preview(plan: Plan) -> Preview:
    """Return what the call would do. Raise what it would raise about its code."""
    code = CallCode(plan)
    if plan.out is None or not has_sweep(plan):
        return Preview(plan.trials, plan.size)
    state = read_state(plan.out.resolve())
    review = code.review(state)
    if review.refusal:
        raise FolderError(review.refusal)
    if review.warning:
        warn(review.warning)
    for event in review.moves:
        state.apply(event)  # Only to this process's idea of the folder.

    done = {key for key, record in state.records.items() if _is_done(record, plan, state)}
    planned = {trial.id for trial in plan.trials}
    # What a search proposes, and what confirms the winner, is known only from the folder.
    others = [state.records[key] for key in done - planned]
    further = sum(bool(plan.options.confirm if r.trial.confirms else plan.search) for r in others)
    trials = [trial for trial in plan.trials if trial.id not in done]
    most = len(trials) + max(plan.size - len(plan.trials) - further, 0)
    kept = sum(state.records[key].is_kept for key in done & planned) + further
    return Preview(trials, most, kept, review.notice)


def _is_done(record: Record, plan: Plan, state: SweepState) -> bool:
    if record.status == "pruned":  # A grid that prunes nothing fills in what was pruned.
        return plan.prunes or bool(state.proposals)
    if record.is_unscored:  # The call may name the right monitor at last.
        return state.result(record, objective=plan.objective).status == "completed"
    return record.status in ("completed", "cancelled")
