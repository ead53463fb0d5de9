"""Sweeps whose scores come from a function of the parameters and the seed."""

import shutil
import signal
from collections import Counter

from lightning_qdaq.store.events import Outcome, Report
from lightning_qdaq.store.exchange.requests import Request, post
from lightning_qdaq.sweep.scheduling.time_limit import TimeLimit
from lightning_qdaq.sweep.strategies import make_agenda
from tests.sweep.fakes import FAILED, FakeRunner, simulate


def noisy(x, seed):
    """``x``, with noise of about 0.1."""
    return x + [0.1, -0.1, 0.05, -0.05, 0.0][(seed + round(x * 7)) % 5]


def falling(x, seed, length=9):
    """A curve that ends near ``x``."""
    return [noisy(x, seed) + 2 / (step + 1) for step in range(length)]


def failing_once(x, seed):
    """``noisy``, but for the first attempt at one trial."""
    failures = [(x, seed)]

    def outcome(x, seed):
        return failures.clear() if (x, seed) in failures else noisy(x, seed)

    return outcome


class Sweep:
    """Runs at once. ``outcome(**params, seed=)`` is a score or a curve. ``None`` is a failure.

    ``requests`` has commands such as ``"cancel x=1"`` by their tick, and ``stop_after`` interrupts
    when so many trials have started.
    """

    def __init__(
        self,
        outcome,
        grid=None,
        *,
        slots=1,
        ticks=lambda attempt: 0,
        requests=None,
        stop_after=None,
        resume=False,
        **options,
    ):
        def script(attempt):
            yield from [None] * ticks(attempt)
            result = outcome(**attempt.params, seed=attempt.seed)
            if not isinstance(result, list):
                return FAILED if result is None else Outcome("completed", result)
            for index, value in enumerate(result):
                if value is None:
                    return FAILED
                yield Report(index, {"loss": value}, awaits_verdict=self.plan.prunes)
            return Outcome("completed")

        def choose(plan, folder):
            self.plan, self.folder, self.agenda = plan, folder, make_agenda(plan, folder)
            return self.agenda

        def tick():
            if "max_time" in options and self.runner.now == 1:
                scheduler = self.runner.scheduler
                scheduler.periodic_tasks.append(TimeLimit(scheduler, options["max_time"], 0))
            if words := (requests or {}).get(self.runner.now, "").split():
                token = self.folder.ownership.claim.token
                post(self.folder.root, token, Request(words[0], words[1:]))
            if stop_after is not None and len(self.runner.attempts) >= stop_after:
                self.runner.scheduler.interrupts.received.append(signal.SIGINT)

        if not resume:
            shutil.rmtree("out", ignore_errors=True)
        self.runner = FakeRunner(script, ["cpu"] * slots)
        self.runner.on_tick = tick
        self.results = simulate(self.runner, grid, agenda=choose, **options)
        self.rows = self.results.summary()
        self.dropped = {row.params.get("x"): row.dropped for row in self.rows if row.dropped}
        self.ran = [(attempt.params.get("x"), attempt.seed) for attempt in self.runner.attempts]
        self.seeds = Counter(x for x, _ in self.ran)
        held = {trial.id for trial in (*self.results, *self.results.confirmation)}
        assert self.agenda.trials.keys() <= held
