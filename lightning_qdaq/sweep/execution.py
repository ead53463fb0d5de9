"""Carry out a plan: open the folder, start the backend, run, and answer for the result."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_qdaq import checks
from lightning_qdaq.analysis.loading import results_of
from lightning_qdaq.analysis.results import SweepResults
from lightning_qdaq.backends.registry import review_jobs
from lightning_qdaq.code.units import to_stored
from lightning_qdaq.console import messages
from lightning_qdaq.console.live_view import LiveView
from lightning_qdaq.console.screens import Screen, choose_screen
from lightning_qdaq.console.verdicts import LiveVerdict
from lightning_qdaq.errors import FolderError, QdaqError, SweepError, warn
from lightning_qdaq.process.limits import explaining_limits
from lightning_qdaq.runtime.environment import SUPERVISOR_VARIABLE
from lightning_qdaq.runtime.messages import Rules, Setup
from lightning_qdaq.store.events import Call, Finished, Outcome
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.sweep.cleaning import Cleaning
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.scheduling.scheduler import Scheduler
from lightning_qdaq.sweep.scheduling.score_check import ScoreCheck
from lightning_qdaq.sweep.scheduling.steering import Steering
from lightning_qdaq.sweep.scheduling.time_limit import TimeLimit
from lightning_qdaq.sweep.sending import Shipment
from lightning_qdaq.sweep.strategies import make_agenda
from lightning_qdaq.sweep.strategies.budget import is_capped
from lightning_qdaq.sweep.versions.changes import Review
from lightning_qdaq.sweep.versions.edits import CodeWatch
from lightning_qdaq.sweep.versions.freezing import CallCode
from lightning_qdaq.system.clock import steady_clock

_LAST_WORDS_SECONDS = 1.0  # After Ctrl-C, a terminal that is stalled gets no longer than this.


@dataclass(frozen=True)
class Ending:
    results: SweepResults
    last_outcome: Outcome | None

    def checked(self, on_failure: str) -> SweepResults:
        if messages.failed_trials(self.results) and on_failure != "continue":
            raise SweepError(messages.failures(self.results), self.results)
        return self.results


def execute(
    plan: Plan,
    *,
    resume_hint: str = messages.SAME_CALL,
    says_doubts: bool = True,
    folder: SweepFolder | None = None,
) -> Ending:
    """Run the plan's trials.

    Args:
        resume_hint: Says how to go on after an interruption, in the folder ``{out}``.
        says_doubts: False if the caller prints the ranking, below which they stand.
        folder: The plan's, if the caller holds it across several plans. A pause then lasts too.
    """
    _refuse_rerun_by_lightning()
    backend, role = plan.backend, plan.role
    shipment = Shipment.prepare(plan)
    code = CallCode(plan, folder)
    screen = choose_screen(
        redraw=plan.options.progress and role.lasts and not backend.is_in_process
    )
    call = None
    try:
        with explaining_limits(), backend.connected(plan.size), _opened(plan, folder) as opened:
            call = _Call(plan, opened, screen, shipment, code)
            results = call.run()
        call.say_how_it_ended(results, resume_hint if role.lasts else "")
        # Someone who only asks for best_params would never see them.
        if says_doubts and role.lasts and any(trial.score is not None for trial in results):
            for doubt in results.warnings:
                screen.say(f"Warning: {doubt}")
    finally:
        shipment.close()
        screen.catch_up(_LAST_WORDS_SECONDS if call and call.signals else None)
    if call.scheduler is None:
        return Ending(results, None)
    call.scheduler.interrupts.pass_on()
    return Ending(results, call.scheduler.last_outcome)


@contextmanager
def _opened(plan: Plan, held: SweepFolder | None) -> Iterator[SweepFolder]:
    with ExitStack() as stack:
        out = plan.out if _keeps_folder(plan) else stack.enter_context(TemporaryDirectory("-qdaq"))
        yield held or stack.enter_context(closing(SweepFolder(Path(out) if out else None)))


def _keeps_folder(plan: Plan) -> bool:
    return plan.role.lasts or plan.out is not None


class _Call:
    """One call into a folder. It has no ``scheduler`` if the folder held all of its trials."""

    def __init__(
        self, plan: Plan, folder: SweepFolder, screen: Screen, shipment: Shipment, code: CallCode
    ) -> None:
        self._plan, self._folder, self._screen = plan, folder, screen
        self._out = folder.root if _keeps_folder(plan) else None
        if not plan.backend.has_jobs:
            _refuse_beside_jobs(folder)
        self._code, self._review = code, code.freeze(folder)
        rules = replace(begin_call(plan, folder, self._review), code=code.for_trials())
        self._shipment, task = shipment, shipment.task
        self._setup = Setup(rules, task, shipment.process, task.needs_program, folder.guard)
        self._clock = steady_clock()
        self._began = self._clock()
        self._agenda = make_agenda(plan, folder)
        self._cleaning = Cleaning(plan.options.keep, folder.state, self._results, self._clock)
        self.scheduler: Scheduler | None = None

    @property
    def signals(self) -> list[int]:
        return self.scheduler.interrupts.received if self.scheduler else []

    def run(self) -> SweepResults:
        status = 2
        self._open()
        try:
            if self._agenda.remaining:
                self._schedule()
                self._folder.catch_up()  # With jobs of an earlier call that this one did not need.
            self._clean()
            results = self._results()
            has_failed = bool(messages.failed_trials(results))
            status = 128 + self.signals[0] if self.signals else int(has_failed)
            self._folder.ownership.renew()
            return results
        finally:
            with suppress(FolderError):  # The folder's fault has been raised already.
                self._folder.record([Finished(self._clock(), status, self._left)])

    def say_how_it_ended(self, results: SweepResults, resume_hint: str) -> None:
        if self.signals:
            self._screen.say(messages.broken_off("Interrupted", results, resume_hint))
        elif self.scheduler and self.scheduler.was_told_to_stop:
            self._screen.say(messages.broken_off("Stopped", results, resume_hint))
        elif self._plan.options.progress:
            self._screen.say(f"{messages.closing(results)} {self._agenda.savings()}".rstrip())

    @property
    def _left(self) -> int:
        return self.scheduler.unfinished_count if self.scheduler else self._agenda.remaining

    def _open(self) -> None:
        plan, agenda = self._plan, self._agenda
        if self._review.notice:
            self._screen.say(self._review.notice)
        restarted = self._review.restarted
        opening = messages.Opening(agenda.remaining, agenda.kept, restarted, self._out)
        for line in opening.lines(plan.options, plan.backend.slots, self._setup.rules):
            self._screen.say(line)
        if self._folder.ownership.claim.activity != "paused":
            self._folder.ownership.announce("running")

    def _schedule(self) -> None:
        plan, folder = self._plan, self._folder
        for remark in self._shipment.remarks_for(folder):
            self._screen.say(remark)
        view = LiveView(self._screen, folder.state, self._clock, verbose=plan.options.progress)
        view.kept = self._agenda.kept
        if plan.role.is_ranked and plan.options.mode:
            view.verdict = LiveVerdict(self._results)
        with closing(view), closing(plan.backend.open(self._setup, folder.root)) as runner:
            if not plan.backend.is_in_process:
                self._screen.never_wait()  # Only now: a process with a thread cannot be forked.
            code = CodeWatch(plan, folder, self._code, self._clock)
            self.scheduler = Scheduler(plan, folder, self._agenda, runner, view, code, self._clock)
            self.scheduler.pack_arguments = self._shipment.task.pack_arguments
            self.scheduler.periodic_tasks += [Steering(self.scheduler), self._cleaning]
            if plan.options.max_time is not None:
                seconds = checks.duration("max_time", plan.options.max_time)
                self.scheduler.periodic_tasks.append(
                    TimeLimit(self.scheduler, seconds, self._began)
                )
            with self.scheduler.interrupts:
                self.scheduler.run()

    def _clean(self) -> None:
        self._cleaning.clean(is_over=not self._left)
        if self._cleaning.count and self._plan.options.progress:
            self._screen.say(messages.freed(self._cleaning.count, self._cleaning.size))
        for remark in self._cleaning.remarks:
            self._screen.say(remark)

    def _results(self) -> SweepResults:
        trials = {trial.id: trial.params for trial in self._agenda.trials.values()}
        return results_of(self._folder.state, trials, self._out)


def begin_call(plan: Plan, folder: SweepFolder, review: Review) -> Rules:
    """Record this call in the folder, and return what holds for its trials."""
    options, calls = plan.options, folder.state.calls
    # The thread count changes results, so a folder keeps the one that it has.
    share = plan.backend.default_threads(plan.size, plan.role)
    threads, doubts = int(options.threads or (calls and calls[-1].threads) or share), []
    if threads > share and not options.threads:
        doubts.append(messages.oversubscribed(threads, share))
        warn(doubts[0])
    # A folder that a release ranked lowest first, for want of a mode, stays so.
    assumes_min = options.mode is None and bool(calls) and calls[-1].assumes_min
    call = Call(
        uid=secrets.token_hex(8),
        time=time.time(),
        monitor=options.monitor,
        mode="min" if assumes_min else options.mode,
        score=options.objective.score,
        assumes_min=assumes_min,
        threads=threads,
        code=to_stored(review.code),
        accepted=review.accepted,
        baselines=plan.baselines,
        by=plan.by,
        over=plan.over,
        warnings=doubts,
        races=options.race or options.prune,
        seeds=len(plan.seeds),
        is_sequential=options.race or any(map(is_capped, plan.contests)),
        margin=options.margin_in_use,
        sweep="search" if options.search else folder.ownership.claim.token,
        configs=list(dict.fromkeys(trial.config_id for trial in plan.trials)),
    )
    folder.record([call, *review.origin])
    folder.record(review.moves)
    ScoreCheck(plan, folder.state).check_folder()
    return Rules(
        role=plan.role,
        threads=threads,
        monitor=call.monitor,
        mode=call.mode,
        score=call.score,
        timeout=None if options.timeout is None else float(options.timeout),
        stall=None if options.stall is None else float(options.stall),
        prunes=plan.prunes,
        out=folder.root if plan.role.lasts else None,
    )


def _refuse_beside_jobs(folder: SweepFolder) -> None:
    review_jobs(folder.root)
    folder.catch_up()
    if any(record.status == "running" for record in folder.state.records.values()):
        raise FolderError(
            f"{folder.root} has jobs on a cluster, which this backend cannot take up. Go on with "
            "the backend that submitted them, or end them with `qdaq stop --now`."
        )


def _refuse_rerun_by_lightning() -> None:
    is_rerun = os.environ.get("LOCAL_RANK", "0") != "0" and "TORCHELASTIC_RUN_ID" not in os.environ
    if is_rerun and SUPERVISOR_VARIABLE in os.environ:
        raise QdaqError(
            "A Trainer in a job has started another rank by running this script again, which would "
            "start the jobs again. Use run_sweep with a slot of several devices, or launch."
        )
