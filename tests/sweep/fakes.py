"""A sweep with a real folder, but with no processes and no clock."""

import io
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from lightning_qdaq import load_results
from lightning_qdaq.backends.base import Lane, Runner
from lightning_qdaq.console.live_view import LiveView
from lightning_qdaq.console.screens import Screen
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.options import Options
from lightning_qdaq.snapshot.pickling import deserialize
from lightning_qdaq.store.events import Outcome
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.sweep.execution import begin_call
from lightning_qdaq.sweep.planning.plan import make_plan
from lightning_qdaq.sweep.scheduling.scheduler import Scheduler
from lightning_qdaq.sweep.scheduling.steering import Steering
from lightning_qdaq.sweep.strategies import make_agenda
from lightning_qdaq.sweep.versions.changes import Review

COMPLETED, FAILED = Outcome("completed", 0.0), Outcome("failed", error="Broken.")


@dataclass
class Attempt:
    params: dict
    seed: int
    number: int
    slot: list
    start: int
    end: int | None = None
    pruned: bool = False


class FakeRunner(Runner):
    """Plays ``script(attempt)``, a generator, by one step per ``wait``, which is one tick.

    The script yields progress, or ``None`` to pass the time, and returns the outcome.
    """

    def __init__(self, script, slots=("cpu",)):
        self.lanes = [
            Lane(index, [device], ("uuid",) * (device != "cpu"))
            for index, device in enumerate(slots)
        ]
        self.now = 0
        self.attempts = []
        self.stops = []
        self.holds_idle_lane = False
        self.on_tick = lambda: None
        self._script = script
        self._running = {}

    def take(self, wish):
        free = (lane for lane in self.lanes if lane.index not in self._running)
        lane = next((lane for lane in free if tuple(lane.slot) not in wish.avoid), None)
        self.holds_idle_lane = lane is not None
        return lane

    def start(self, lane, assignment, listener):
        params = deserialize(assignment.arguments)[0]
        attempt = Attempt(params, assignment.seed, assignment.attempt, lane.slot, self.now)
        self.attempts.append(attempt)
        self._running[lane.index] = attempt, self._script(attempt)
        self.holds_idle_lane = False

    def wait(self, timeout, listener):
        assert not self.holds_idle_lane
        assert self.now < 100_000, "the sweep does not end"
        self.now += 1
        self.on_tick()
        for lane, (attempt, steps) in list(self._running.items()):
            try:
                if (message := next(steps)) and listener.on_progress(lane, message):
                    attempt.pruned = True
                    self._running[lane] = attempt, ending(Outcome("pruned"))
            except StopIteration as end:
                del self._running[lane]
                attempt.end = self.now
                listener.on_outcome(lane, end.value)

    def rest(self):
        self.holds_idle_lane = False

    def stop(self, lane, *, force):
        self.stops.append((lane, force))
        self._running[lane] = (
            self._running[lane][0],
            ending(Outcome("interrupted"), 0 if force else 3),
        )

    def close(self):
        pass

    def obstacles(self):
        return []


class NoCode:
    """Scripted attempts run no code, so there is none to freeze or to watch."""

    def ignore(self, *arguments):
        return None

    check_for_edits = started = note = record = ignore


def ending(outcome, ticks=0):
    yield from [None] * ticks
    return outcome


def simulate(runner, grid=None, *, agenda=make_agenda, **options):
    """Run a sweep into ``out`` on ``runner``, and return what the folder then holds."""
    options.setdefault("mode", "min")
    plan = make_plan(Options(lambda trial: None, grid, devices=["cpu"], **options))
    plan.backend.slots = [Slot(lane.slot[0]) for lane in runner.lanes]
    runner.screen = io.StringIO()
    with closing(SweepFolder(Path("out"))) as folder:
        folder.sync = lambda: None  # Waiting for the disk is most of the time.
        begin_call(plan, folder, Review({}))
        chosen = agenda(plan, folder)
        view = LiveView(Screen(runner.screen), folder.state, lambda: runner.now, verbose=True)
        runner.scheduler = Scheduler(
            plan, folder, chosen, runner, view, NoCode(), lambda: runner.now
        )
        runner.scheduler.periodic_tasks.append(Steering(runner.scheduler))
        runner.scheduler.run()
    return load_results("out")
