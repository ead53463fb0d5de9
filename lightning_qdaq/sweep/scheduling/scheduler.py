"""The loop that starts trials on free lanes, and records what comes back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from lightning_qdaq.backends.base import Lane, Runner
from lightning_qdaq.console.live_view import LiveView
from lightning_qdaq.devices.leases import POLL_SECONDS
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.errors import FolderError, QdaqError, ScoreError
from lightning_qdaq.outcomes import FAILED, Reason
from lightning_qdaq.runtime.diagnosis import is_out_of_memory
from lightning_qdaq.runtime.messages import Assignment
from lightning_qdaq.snapshot.task import Task
from lightning_qdaq.store.events import Cause, Doubt, Notice, Outcome, Progress, Report, Start, Used
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.record import Record
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.scheduling.attempts import ActiveAttempt, OutcomeJudge, is_disk_full
from lightning_qdaq.sweep.scheduling.health import SlotKey
from lightning_qdaq.sweep.scheduling.interrupts import Interrupts
from lightning_qdaq.sweep.scheduling.packing import Packing
from lightning_qdaq.sweep.scheduling.placement import Placer
from lightning_qdaq.sweep.scheduling.retries import Retries
from lightning_qdaq.sweep.scheduling.score_check import ScoreCheck
from lightning_qdaq.sweep.strategies.agenda import Agenda, Next
from lightning_qdaq.sweep.versions.edits import CodeWatch
from lightning_qdaq.text import counted, show_slot


class Scheduler:
    """Runs the trials of ``agenda`` on the lanes of ``runner``.

    ``run`` is the loop. The runner calls back ``on_progress`` and ``on_outcome`` from within it.
    Which lane a trial gets is decided by ``Placer``, and whether it runs again by ``Retries``.

    Attributes:
        running: The attempts under way, by the index of their lane.
        is_paused: Nothing starts, but the sweep waits to be resumed.
        was_told_to_stop: Nothing starts, and the sweep ends when its running trials have.
        periodic_tasks: Each is called once per turn of the loop, and must not block.
        last_outcome: The outcome of the attempt that ended last.
        pack_arguments: Pickles a trial's parameters and its function for the runner.
    """

    def __init__(
        self,
        plan: Plan,
        folder: SweepFolder,
        agenda: Agenda,
        runner: Runner,
        view: LiveView,
        code: CodeWatch,
        clock: Callable[[], float],
    ) -> None:
        options = plan.options
        self.folder = folder
        self.agenda = agenda
        self.runner = runner
        self.view = view
        self.clock = clock
        self.retries = Retries(options.retries)
        self.interrupts = Interrupts(runner.on_signal)
        self.running: dict[int, ActiveAttempt] = {}
        self.is_paused = folder.ownership.claim.activity == "paused"
        self.was_told_to_stop = False
        self.periodic_tasks: list[Callable[[], None]] = []
        self.last_outcome: Outcome | None = None
        self.pack_arguments = Task(options.fn).pack_arguments

        self._options = options
        self._backend = plan.backend
        self._judge = OutcomeJudge(needs_number=bool(options.search and not options.monitor))
        self._score_check = ScoreCheck(plan, folder.state)
        self._code = code
        self._packs_by_memory = options.trials_per_device == "auto"
        self._packing = Packing(folder.state.records.values() if self._packs_by_memory else ())
        self._placer = Placer(runner, agenda, self.retries, self._packing)
        self._planned_slot_sizes = {len(slot.devices) for slot in plan.backend.slots}
        self._slot_names: dict[SlotKey, str] = {}
        self._is_aborting = False  # Running trials are ended, and nothing starts.
        self._error: QdaqError | None = None  # Nothing starts, and it is raised once none runs.
        self.set_slots(plan.backend.slots)

    # The loop, and what steers it

    def run(self) -> None:
        """Run trials until none is left, or the sweep is stopped and its last trial has ended."""
        while True:
            self._acquit_untested_slots()
            self._fill_lanes()
            self.do_housekeeping()
            if not self.running and (self.is_stopping or self.unfinished_count == 0):
                break
            if self.interrupts.received:
                self.view.say_once("Stopping the running trials. Ctrl-C ends them at once.")
            if self._is_aborting or self.interrupts.received:
                self.stop_attempts(self.running, force=self.interrupts.insisted)
            self.view.tick(self.waiting_count, self.runner.obstacles())
            self.runner.wait(POLL_SECONDS, self)
        if self._error is not None:
            raise self._error

    @property
    def is_stopping(self) -> bool:
        """Whether nothing will start any more, for whatever reason."""
        if self._error is not None:
            return True
        return self.was_told_to_stop or self._is_aborting or bool(self.interrupts.received)

    @property
    def waiting_count(self) -> int:
        """The most trials that may still start. A race or a search may need fewer."""
        return len(self.retries.waiting) + self.agenda.remaining

    @property
    def unfinished_count(self) -> int:
        """The most trials that are running or may start. It is 0 only when the sweep is done."""
        if not self.running and self._placer.outlook() is Next.DONE:
            return 0
        return max(self.waiting_count + len(self.running), 1)

    def abort(self, error: FolderError) -> None:
        """Interrupt the running trials, start no more, and then raise ``error`` from ``run``."""
        self._is_aborting = True
        if self._error is None:
            self._error = error

    def stop_attempts(self, lanes: Iterable[int], *, force: bool = False) -> None:
        """Interrupt the attempts on these lanes: gracefully, or at once with ``force``."""
        for lane in lanes:
            attempt = self.running[lane]
            is_first_request = attempt.forced is None
            if is_first_request or (force and not attempt.forced):
                self.runner.stop(lane, force=force)
                attempt.forced = force

    def set_slots(self, slots: Sequence[Slot]) -> None:
        """Note that the runner now has these slots. Those set aside get another chance."""
        self._backend.slots = list(slots)  # A later plan on the same backend starts from these.
        if self._backend.has_jobs:  # A slot is only a request there, and names no GPU.
            self.retries.use([])
        else:
            self.retries.use([tuple(slot.devices) for slot in slots])

    def is_unplanned_size(self, devices: Sequence[int | str]) -> bool:
        """Return whether only ``qdaq use`` has brought slots with this many devices."""
        return bool(self._planned_slot_sizes) and len(devices) not in self._planned_slot_sizes

    def _busy_slots(self) -> set[SlotKey]:
        return {attempt.slot for attempt in self.running.values()}

    def _acquit_untested_slots(self) -> None:
        """Stop suspecting a GPU when no other is available to show whose fault a failure was."""
        if self.is_paused:
            return
        if self.retries.health.acquit(self._busy_slots(), self.clock()):
            self._finish(self.retries.review())

    # Starting attempts

    def _fill_lanes(self) -> None:
        while not self.is_stopping and not self.is_paused and self._placer.outlook() is Next.TRIAL:
            placement = self._placer.place_next(self._busy_slots(), self.clock())
            if placement is not None:
                self._start(placement.trial, placement.lane)
            elif self._placer.outlook() is Next.TRIAL:
                return  # A trial waits for a lane, so the runner keeps its place in the queue.
        self.runner.rest()

    def _start(self, trial: TrialSpec, lane: Lane) -> None:
        try:
            warning = self._code.check_for_edits()
        except FolderError as error:  # The running trials have begun with the right code.
            self.retries.add(trial)  # It goes back into the queue, and uses no retry.
            self.was_told_to_stop = True
            self._error = self._error or error
            return
        if warning:
            self.view.warn(warning)
        record = self.folder.state.records[trial.id]
        assignment = self._record_start(trial, record, lane)

        attempt = ActiveAttempt(trial, record, tuple(lane.slot))
        for other in self.running.values():
            if lane.gpus and other.slot == attempt.slot:
                other.had_company = True
                attempt.had_company = True
        self.running[lane.index] = attempt
        self._slot_names[attempt.slot] = lane.place or show_slot(lane.slot)
        self.retries.health.started(attempt.slot)

        self.view.started(record, self.waiting_count)
        self.runner.start(lane, assignment, self)
        if lane.index not in self.running:  # It has run inline, and is over already.
            self.do_housekeeping()

    def _record_start(self, trial: TrialSpec, record: Record, lane: Lane) -> Assignment:
        """Write an attempt's start to the journal, and return what its process needs to know."""
        state = self.folder.state
        trial_folder = self.folder.trial_folder(record)
        # A cluster's job that has outlived its launcher is running already, and is only taken up.
        if record.status != "running":
            has_checkpoint = state.last_checkpoint(record) is not None
            start = Start(lane.slot, lane.index, has_checkpoint)
            self.folder.record_fact(record, start, self.clock())
        if self.is_unplanned_size(lane.slot):
            doubt = Doubt(
                f"After qdaq use it ran on {counted(len(lane.slot), 'device')}, unlike the sweep's "
                "earlier trials. With DDP that changes the batch size, so the scores may not "
                "compare."
            )
            self.folder.record_fact(record, doubt, self.clock())
        self._code.started(record, trial, lane)
        return Assignment(
            id=trial.id,
            name=trial.name,
            seed=trial.seed,
            attempt=len(record.attempts),
            dir=trial_folder,
            log=state.log(record),
            arguments=self.pack_arguments(trial.params, trial.function),
            marks=_earlier_numbers(record),
            slot=lane.slot,
            gpus=lane.gpus,
            evaluated=trial.checkpoint,
        )

    # What the runner calls back

    def do_housekeeping(self) -> None:
        """Do the periodic tasks, and write the journal to disk."""
        for task in self.periodic_tasks:
            task()
        self.folder.sync()

    def on_progress(self, lane: int, message: Progress) -> bool:
        """Record a message from a running attempt. Return whether the attempt is to be pruned."""
        attempt = self.running[lane]
        if isinstance(message, Notice):
            self.view.warn_once(message.text)
        elif isinstance(message, Cause):
            if attempt.cause is None:
                attempt.cause = message
        elif isinstance(message, Used):
            self._code.note(attempt.record, message)
        else:
            self._code.record(attempt.record)
            self.folder.record_fact(attempt.record, message, self.clock())

        if not isinstance(message, Report):
            return False
        self.view.reported(attempt.record)
        return message.awaits_verdict and self.agenda.should_prune(attempt.trial)

    def on_outcome(self, lane: int, outcome: Outcome) -> None:
        """Record how an attempt has ended, and queue its trial again or finish it."""
        attempt = self.running.pop(lane)
        self._record_end(attempt, outcome)

        trial = attempt.trial
        record = attempt.record
        if self._error is None:
            self._error = self._score_check.error_about(record)
        if record.status in ("interrupted", "pending"):
            self.retries.add(trial)
        elif record.has_failed:
            self._finish(self._note_failure(attempt))
        elif record.is_kept:
            self.retries.forget(trial)
            self._finish([trial, *self._note_success(attempt)])
        else:  # It was cancelled.
            self.retries.forget(trial)
            self._finish([trial])

        will_run_again = trial.id in self.retries.waiting and not self.is_stopping
        self.view.ended(record, self.waiting_count, again=will_run_again)

    # Ending attempts

    def _record_end(self, attempt: ActiveAttempt, outcome: Outcome) -> None:
        ended_at = self.clock()
        if outcome.seconds:  # A launcher that was suspended hears of the end late.
            ended_at = min(ended_at, attempt.record.attempts[-1].start + outcome.seconds)
        if outcome.status in FAILED:
            outcome = self._excuse_if_not_its_fault(attempt, outcome)
        outcome = self._judge.judge(attempt, outcome, signalled=bool(self.interrupts.received))
        self.last_outcome = outcome
        self._code.record(attempt.record)
        self.folder.record_fact(attempt.record, outcome, ended_at)

    def _excuse_if_not_its_fault(self, attempt: ActiveAttempt, failure: Outcome) -> Outcome:
        """Turn a failure by a full disk or a crowded GPU into an interruption: it uses no retry.

        A full disk also aborts the sweep.
        """
        self.folder.ownership.renew()  # This raises if the failure came from losing the folder.
        root = self.folder.root
        if attempt.is_caused_by(Reason.NO_SPACE) or is_disk_full(root):
            cause = attempt.cause.text if attempt.cause else f"The disk of {root} is full."
            self.abort(
                FolderError(
                    f"{cause} All that was recorded is kept. Once the disk has space, the same "
                    "call goes on."
                )
            )
            return Outcome("interrupted")
        if self._packs_by_memory and attempt.had_company and is_out_of_memory(failure.error):
            self._packing.crowded_out(attempt.trial)
            return Outcome("interrupted", error="It ran out of memory in company, and runs alone.")
        return failure

    def _note_failure(self, attempt: ActiveAttempt) -> list[TrialSpec]:
        """Count a failure against the trial's retries. Return the trials that now have none."""
        if attempt.record.is_unscored or attempt.is_caused_by(Reason.HOPELESS):
            return [attempt.trial]  # Another attempt would end in the same way.
        return self.retries.failed(attempt.trial, attempt.slot, attempt.record, self.clock())

    def _note_success(self, attempt: ActiveAttempt) -> list[TrialSpec]:
        """Learn from a success how much memory trials need, and which GPUs are healthy.

        Returns:
            The trials that now have no retry left, because the GPU that they blamed is cleared.
        """
        if self._packs_by_memory:
            was_measured = self._packing.learn(attempt.record)
            if not was_measured:
                self.view.say_once(
                    f"The memory that trials use on {show_slot(attempt.slot)} cannot be measured, "
                    "so trials_per_device='auto' runs one at a time there."
                )
        for slot in self.retries.health.succeeded(attempt.slot, attempt.trial.id):
            self.view.warn(
                f"{self._slot_names[slot]} is set aside for this sweep: trials that failed on it "
                "have succeeded elsewhere. They lose no retry. See what nvidia-smi says of it."
            )
        return self.retries.review()

    def _finish(self, trials: Iterable[TrialSpec]) -> None:
        """Tell the agenda of trials that will not run again, and apply ``on_failure="stop"``."""
        if isinstance(self._error, ScoreError):
            return  # It would drop, confirm or propose by scores that are in doubt.
        for trial in trials:
            has_failed = self.folder.state.records[trial.id].has_failed
            if has_failed and self._options.on_failure == "stop":
                self._is_aborting = True
            self.agenda.finished(trial)


def _earlier_numbers(record: Record) -> list[dict[str, float]]:
    """Return the numbers of each earlier report, by which a retry finds its place."""
    return [
        {name: value for name, value in entry.items() if isinstance(value, int | float)}
        for entry in record.entries[: record.length]
    ]
