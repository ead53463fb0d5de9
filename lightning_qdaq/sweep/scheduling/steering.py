"""Carry out the requests of the commands that steer a sweep, such as ``qdaq cancel``."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from lightning_qdaq.errors import ArgumentError, DeviceError
from lightning_qdaq.store.events import Marked, Steered
from lightning_qdaq.store.exchange import jobs, requests
from lightning_qdaq.store.exchange.requests import Answer, Request
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.selection import describes, select
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.scheduling.scheduler import Scheduler
from lightning_qdaq.text import counted, show_slot

_POLL_SECONDS = 0.2


def mark(folder: SweepFolder, request: Request, now: float) -> tuple[list[Record], str]:
    """Record a ``cancel`` or a ``retry``. Return the trials that changed, and what to say."""
    is_cancel = request.command == "cancel"
    can_change = _can_be_cancelled if is_cancel else _can_be_retried
    changed = []
    unchanged = Counter[str]()
    for record in select(folder.state, request.trials):
        if can_change(record):
            folder.record_fact(record, Marked("cancelled" if is_cancel else "pending"), now)
            changed.append(record)
        else:
            unchanged[record.status] += 1

    others = ", ".join(f"{count} {status}" for status, count in sorted(unchanged.items()))
    if not changed:
        raise ArgumentError(f"There is nothing to {request.command}: {others}.")
    count = counted(len(changed), "trial")
    text = f"Cancelled {count}." if is_cancel else f"{count} may run again."
    if others:
        text += f" Left as they are: {others}."
    return changed, text


def _can_be_cancelled(record: Record) -> bool:
    # A failed trial counts, since it waits for a retry or for the next call.
    return not record.is_kept and record.status != "cancelled"


def _can_be_retried(record: Record) -> bool:
    # One that was cancelled a moment ago may still be running.
    return record.status in ("failed", "timeout") or record.mark == "cancelled"


def _matching(selectors: Sequence[str], trials: Sequence[TrialSpec]) -> list[TrialSpec]:
    """Return the trials that any selector, such as ``lr=0.1``, describes."""
    return [
        trial
        for trial in trials
        if any(describes(selector, {"seed": trial.seed} | trial.params) for selector in selectors)
    ]


class Steering:
    """Looks for requests in the sweep's folder, and answers them. The scheduler calls it often."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._folder = scheduler.folder
        self._last_poll = -math.inf
        self._handlers: dict[str, Callable[[Request], str]] = {
            "cancel": self._cancel,
            "retry": self._retry,
            "pause": self._pause,
            "resume": self._resume,
            "stop": self._stop,
            "use": self._use,
        }

    def __call__(self) -> None:
        folder = self._folder
        now = self._scheduler.clock()
        if now - self._last_poll < _POLL_SECONDS:
            return
        self._last_poll = now
        for name, request in requests.pending(folder.root, folder.ownership.claim.token):
            try:
                answer = Answer(self._carry_out(request))
            except (ArgumentError, DeviceError) as error:
                answer = Answer(str(error), refused=True)
            folder.record([Steered(now, str(request), answer.text)])
            folder.sync()
            requests.answer(folder.root, name, answer)
            if not answer.refused:
                self._scheduler.view.say(f"qdaq {request.command}: {answer.text}")

    def _carry_out(self, request: Request) -> str:
        if request.command not in self._handlers:
            raise ArgumentError(f"This sweep's launcher does not know {request.command!r}.")
        if request.now:
            self._scheduler.runner.check_can_stop()
        if self._scheduler.is_stopping and request.command not in ("stop", "cancel"):
            raise ArgumentError("The sweep is stopping. Run it again when it has ended.")
        return self._handlers[request.command](request)

    def _cancel(self, request: Request) -> str:
        scheduler = self._scheduler
        agenda = scheduler.agenda
        # A race has not yet defined its later seeds. To be cancelled, they must be defined first.
        undefined = agenda.foreseeable()
        # Check before defining them, since a trial that is defined and not cancelled would run.
        self._check_cancel(request, undefined)
        agenda.foresee(_matching(request.trials, undefined))

        changed, text = mark(self._folder, request, scheduler.clock())
        cancelled = [record.trial.id for record in changed]
        lane_of = {attempt.trial.id: lane for lane, attempt in scheduler.running.items()}
        waiting = []
        for trial_id in cancelled:
            if trial_id in lane_of:
                scheduler.stop_attempts([lane_of[trial_id]])
            elif trial_id in agenda.trials:
                waiting.append(agenda.trials[trial_id])
        jobs.order_stop(self._folder.root, cancelled)  # Also the jobs that are not taken up yet.
        for trial in waiting:
            scheduler.retries.forget(trial)
        agenda.withdraw(waiting)
        return text

    def _check_cancel(self, request: Request, undefined: Sequence[TrialSpec]) -> None:
        """Raise if a selector matches nothing, or a running trial that cannot be stopped."""
        selectors = [each for each in request.trials if not _matching([each], undefined)]
        selected = select(self._folder.state, selectors)
        running = [attempt.trial for attempt in self._scheduler.running.values()]
        running_ids = {trial.id for trial in running}
        selects_running = any(record.trial.id in running_ids for record in selected)
        if selects_running or _matching(request.trials, running):
            self._scheduler.runner.check_can_stop()

    def _retry(self, request: Request) -> str:
        scheduler = self._scheduler
        selected = select(self._folder.state, request.trials)
        already_queued = {record.trial.id for record in selected if self._is_left_over(record)}
        changed, text = mark(self._folder, request, scheduler.clock())

        not_in_this_call = 0
        for record in reversed(changed):  # The retry that is added last starts first.
            trial = scheduler.agenda.trials.get(record.trial.id)
            if trial is None:
                not_in_this_call += 1
            elif record.status == "pending" and trial.id not in already_queued:
                scheduler.retries.forget(trial)
                scheduler.retries.add(trial)
        if not_in_this_call:
            text += (
                f" {not_in_this_call} of them will, when a call includes them: this one does not."
            )
        return text

    def _is_left_over(self, record: Record) -> bool:
        """Return whether an earlier call ran it last. This call has then queued it by itself."""
        if record.mark or not record.attempts:
            return False
        calls = self._folder.state.calls
        return calls[record.attempts[-1].call].uid != calls[-1].uid

    def _pause(self, request: Request) -> str:
        self._scheduler.is_paused = True
        self._folder.ownership.announce("paused")
        return f"Paused. {self._wind_down_all(request)}"

    def _resume(self, request: Request) -> str:
        was_paused = self._scheduler.is_paused
        self._scheduler.is_paused = False
        self._folder.ownership.announce("running")
        return "Resumed." if was_paused else "The sweep was not paused."

    def _stop(self, request: Request) -> str:
        self._scheduler.was_told_to_stop = True
        self._folder.ownership.announce("stopping")
        return f"Stopping. {self._wind_down_all(request)}"

    def _use(self, request: Request) -> str:
        scheduler = self._scheduler
        slots = scheduler.runner.use(request.devices)
        scheduler.set_slots(slots)
        text = f"The slots are now {'; '.join(show_slot(slot.devices) for slot in slots)}."
        if any(scheduler.is_unplanned_size(slot.devices) for slot in slots):
            text += " Trials on slots of a new size may score differently, and get a warning."
        retired = [lane for lane in scheduler.running if scheduler.runner.is_retired(lane)]
        if retired:
            text += f" On the others: {self._wind_down(retired, request)}"
        return text

    def _wind_down_all(self, request: Request) -> str:
        if request.now:
            jobs.order_stop(self._folder.root)
        return self._wind_down(list(self._scheduler.running), request)

    def _wind_down(self, lanes: Sequence[int], request: Request) -> str:
        """Interrupt the trials on ``lanes`` if the request says ``--now``, and say what happens."""
        if not lanes:
            return "No trial is running."
        if request.now:
            self._scheduler.stop_attempts(lanes)
            return f"Interrupting {counted(len(lanes), 'trial')}, which uses no retry."
        return f"{counted(len(lanes), 'trial')} will run to the end; --now would interrupt."
