"""The scheduler's decisions, against a fake backend."""

import shutil
import signal

import pytest
from hypothesis import given, strategies as st

from lightning_qdaq import FolderError, load_results
from lightning_qdaq.store.events import Cause, Outcome, Report
from lightning_qdaq.sweep.strategies.agenda import Agenda
from lightning_qdaq.sweep.strategies.base import Run, Strategy
from tests.sweep.fakes import COMPLETED, FAILED, FakeRunner, ending, simulate
from tests.sweeping import statuses


def test_a_free_lane_gets_the_next_trial_at_once():
    runner = FakeRunner(lambda attempt: ending(COMPLETED, attempt.params["ticks"]), [0, 1])
    results = simulate(runner, {"ticks": [9, 1, 2, 3]})
    assert [(a.slot, a.start) for a in runner.attempts] == [([0], 0), ([1], 0), ([1], 2), ([1], 5)]
    assert [trial.seconds for trial in results] == [10, 2, 3, 4]


def test_a_retry_comes_before_new_trials():
    runner = FakeRunner(lambda attempt: ending(COMPLETED if attempt.params["n"] else FAILED))
    assert statuses(simulate(runner, {"n": [0, 1]}, retries=2)) == ["failed", "completed"]
    assert [attempt.params["n"] for attempt in runner.attempts] == [0, 0, 0, 1]


def test_a_lost_supervisor_costs_no_retry_until_the_fifth_time():
    (trial,) = simulate(FakeRunner(lambda attempt: ending(Outcome("interrupted"))))
    assert (trial.status, trial.attempts) == ("failed", 5)


def test_on_failure_stop_stops_each_running_lane_once_and_starts_no_more():
    runner = FakeRunner(lambda a: ending(FAILED, 99 * a.params["n"]), [0, 1, 2])
    results = simulate(runner, {"n": range(4)}, on_failure="stop")
    assert statuses(results) == ["failed", "interrupted", "interrupted", "pending"]
    assert runner.stops == [(1, False), (2, False)]


def test_a_second_ctrl_c_forces_and_a_failure_meanwhile_is_an_interruption():
    runner = FakeRunner(lambda attempt: ending(FAILED, 99 * attempt.params["n"]), [0, 1])
    runner.on_tick = lambda: runner.scheduler.interrupts.received.append(signal.SIGINT)
    assert statuses(simulate(runner, {"n": [0, 1]})) == ["interrupted"] * 2
    assert runner.stops == [(1, False), (1, True)]


class InPairs(Strategy):
    """Starts two trials, and the next two only when both have ended."""

    def __init__(self, trials):
        self.waiting, self.running = list(trials), set()

    @property
    def remaining(self):
        return len(self.waiting)

    def decide(self):
        if self.running or not self.waiting:
            return []
        pair, self.waiting = self.waiting[:2], self.waiting[2:]
        self.running = {trial.id for trial in pair}
        return [Run(pair)]

    def finished(self, trial):
        self.running.remove(trial.id)

    def should_prune(self, trial):
        return trial.params["ticks"] == 4


def in_pairs(plan, folder):
    return Agenda(InPairs(plan.trials), plan, folder)


def test_a_strategy_can_wait_and_no_lane_is_held_meanwhile():
    runner = FakeRunner(lambda attempt: ending(COMPLETED, attempt.params["ticks"]), [0, 1, 2])
    simulate(runner, {"ticks": [1, 5, 2, 3]}, agenda=in_pairs)
    assert [attempt.start for attempt in runner.attempts] == [0, 0, 6, 6]


def test_only_a_report_that_awaits_a_verdict_can_prune():
    def script(attempt):
        yield from (Report(index, {"loss": 1}, awaits_verdict=index == 1) for index in range(3))
        return COMPLETED

    results = simulate(FakeRunner(script), {"ticks": [3, 4]}, agenda=in_pairs)
    assert [(t.status, len(t.history)) for t in results] == [("completed", 3), ("pruned", 2)]


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=1, max_size=8),
    st.integers(1, 3),
    st.integers(0, 2),
)
def test_each_trial_is_tried_until_it_completes_or_has_no_retry_left(trials, lanes, retries):
    def script(attempt):
        ticks, failures = trials[attempt.params["n"]]
        return ending(FAILED if attempt.number <= failures else COMPLETED, ticks)

    shutil.rmtree("out", ignore_errors=True)
    results = simulate(
        FakeRunner(script, ["cpu"] * lanes), {"n": range(len(trials))}, retries=retries
    )
    assert [(trial.status, trial.attempts) for trial in results] == [
        ("completed" if failures <= retries else "failed", min(failures, retries) + 1)
        for _, failures in trials
    ]


def test_a_trial_that_asks_to_restart_uses_no_retry_and_a_hopeless_one_gets_none():
    def script(attempt):
        if attempt.number == 1:
            yield Cause(attempt.params["cause"], "The reason.")
        return FAILED if attempt.number == 1 else COMPLETED

    (again,) = simulate(FakeRunner(script), {"cause": "restart"})
    assert (again.status, again.attempts) == ("completed", 2)
    hopeless = simulate(FakeRunner(script), {"cause": "hopeless"}, retries=3)[1]
    assert (hopeless.attempts, hopeless.error) == (1, "The reason.\n\nBroken.")


def test_a_full_disk_ends_the_sweep_and_fails_no_trial():
    def script(attempt):
        yield from [None] * 99 if attempt.params["n"] else [Cause("no space", "No space left.")]
        return FAILED

    with pytest.raises(FolderError, match=r"No space left\. All that was recorded is kept"):
        simulate(FakeRunner(script, [0, 1]), {"n": range(3)}, retries=3)
    assert statuses(load_results("out")) == ["interrupted", "interrupted", "pending"]


def test_interruptions_are_free_for_as_long_as_the_trial_makes_progress():
    def script(attempt):
        yield Report(attempt.number - 1, {"loss": 1})
        return Outcome("interrupted") if attempt.number < 20 else COMPLETED

    assert statuses(simulate(FakeRunner(script))) == ["completed"]


def test_a_mistyped_monitor_is_not_retried_and_the_corrected_call_runs_nothing():
    def script(attempt):
        yield Report(0, {"val/acc": 0.9})
        return Outcome("completed")

    (trial,) = simulate(FakeRunner(script), monitor="val_acc", mode="max", retries=3)
    assert (trial.status, trial.attempts) == ("failed", 1)
    (trial,) = simulate(FakeRunner(script), monitor="val/acc", mode="MAX")
    assert (trial.status, trial.attempts, trial.score) == ("completed", 1, 0.9)


def test_a_cause_is_printed_once():
    runner = FakeRunner(lambda a: ending(Outcome("failed", error=f"ValueError: {a.seed} is odd")))
    simulate(runner, seeds=[1, 3, 5])
    shown = runner.screen.getvalue()
    assert (shown.count("is odd"), shown.count("the same cause as for seed=1")) == (1, 2)


def test_a_thread_count_that_now_oversubscribes_is_kept_as_a_doubt(monkeypatch):
    monkeypatch.setattr("lightning_qdaq.backends.local.usable_cores", lambda: 8)
    simulate(FakeRunner(lambda attempt: ending(COMPLETED), range(4)))
    with pytest.warns(UserWarning, match="8 threads.*Pass threads=2"):
        results = simulate(
            FakeRunner(lambda a: ending(Outcome("completed", a.seed)), range(4)), seeds=range(4)
        )
    assert any("Pass threads=2" in warning for warning in results.warnings)
