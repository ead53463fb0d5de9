"""Bad GPUs and bad trials, against a fake backend. A tick is a second."""

import math
import shutil
import warnings
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

from lightning_qdaq.backends.base import LaneRequest
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.store.events import Outcome
from tests.sweep.fakes import COMPLETED, FakeRunner, ending, simulate
from tests.sweeping import statuses

ECC = Outcome("failed", error="RuntimeError: CUDA error: uncorrectable ECC error encountered")
VAGUE = Outcome("failed", error="RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED")
BUG = Outcome("failed", error="KeyError: 'lr'")


def machine(bad, error, gpus=4, ticks=60):
    return FakeRunner(
        lambda attempt: ending(error) if attempt.slot[0] in bad else ending(COMPLETED, ticks),
        range(gpus),
    )


@pytest.mark.parametrize("error", [ECC, VAGUE])
@pytest.mark.parametrize("bad", [{2}, {0, 1}])
def test_a_bad_gpu_is_set_aside_and_named_and_its_trials_lose_no_retry(bad, error):
    runner = machine(bad, error)
    with pytest.warns(UserWarning, match="is set aside") as said:
        results = simulate(runner, {"n": range(24)})
    assert statuses(results) == ["completed"] * 24
    assert sorted(str(warning.message)[:5] for warning in said) == [f"GPU {n}" for n in sorted(bad)]
    assert all(sum(a.slot == [gpu] for a in runner.attempts) <= 7 for gpu in bad)


@pytest.mark.parametrize("error", [BUG, ECC])
def test_a_bug_that_fails_everywhere_costs_no_gpu_and_no_time(error):
    runner = machine({0, 1, 2, 3}, error)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = simulate(runner, {"n": range(24)})
    assert [(trial.status, trial.attempts) for trial in results] == [("failed", 1)] * 24
    assert runner.now == 6


def test_bad_configurations_in_a_row_on_a_good_gpu_are_not_run_twice():
    runner = FakeRunner(
        lambda a: (
            ending(BUG)
            if a.params["n"] in (1, 2)
            else ending(COMPLETED, 99 if a.params["n"] == 0 else 9)
        ),
        [0, 1],
    )
    results = simulate(runner, {"n": range(6)})
    assert [trial.attempts for trial in results] == [1] * 6
    assert [trial.params["n"] for trial in results.failed] == [1, 2]


def test_a_retry_prefers_another_gpu_but_does_not_wait_long_for_it():
    def slots_of_the_retry(other_ticks):
        def script(attempt):
            if attempt.params["n"]:
                return ending(COMPLETED, other_ticks)
            return ending(BUG if attempt.number == 1 else COMPLETED)

        shutil.rmtree("out", ignore_errors=True)
        return [
            s.slot for s in simulate(FakeRunner(script, [0, 1]), {"n": [0, 1]}, retries=1)[0].spans
        ]

    assert slots_of_the_retry(10) == [[0], [1]]
    assert slots_of_the_retry(1000) == [[0], [0]]


def test_the_only_gpu_is_never_set_aside():
    results = simulate(machine({0}, ECC, gpus=1), {"n": range(3)}, retries=1)
    assert [(trial.status, trial.attempts) for trial in results] == [("failed", 2)] * 3


@pytest.mark.filterwarnings("ignore:.*is set aside")
@given(
    st.sets(st.integers(0, 3), max_size=3),
    st.lists(st.tuples(st.booleans(), st.integers(0, 30)), min_size=1, max_size=12),
    st.integers(0, 2),
)
def test_only_bad_trials_fail_and_only_bad_gpus_are_set_aside(bad, trials, retries):
    def script(attempt):
        is_buggy, ticks = trials[attempt.params["n"]]
        return (
            ending(ECC) if attempt.slot[0] in bad else ending(BUG if is_buggy else COMPLETED, ticks)
        )

    shutil.rmtree("out", ignore_errors=True)
    runner = FakeRunner(script, range(4))
    results = simulate(runner, {"n": range(len(trials))}, retries=retries)
    assert statuses(results) == ["failed" if is_buggy else "completed" for is_buggy, _ in trials]
    assert runner.scheduler.retries.health.set_aside <= {(gpu,) for gpu in bad}
    assert max(Counter(a.params["n"] for a in runner.attempts).values()) <= retries + 4


class Shared(FakeRunner):
    """Others hold GPU 1 until the tick ``free_at``."""

    free_at = math.inf

    def take(self, request):
        held = {(1,)} if self.now < self.free_at else set()
        return super().take(LaneRequest(request.avoid | held))


def test_a_bug_fails_promptly_though_others_hold_the_gpu_that_could_prove_it():
    runner = Shared(lambda attempt: ending(BUG), [0, 1])
    results = simulate(runner, {"n": range(8)})
    assert [(trial.status, trial.attempts) for trial in results] == [("failed", 1)] * 8
    assert runner.now < 30


@pytest.mark.filterwarnings("ignore:.*is set aside")
def test_an_error_of_the_hardware_is_worth_waiting_for_another_gpu():
    runner = Shared(lambda attempt: ending(COMPLETED if attempt.slot == [1] else ECC), [0, 1])
    runner.free_at = 100
    assert statuses(simulate(runner, {"n": range(8)})) == ["completed"] * 8


def use_at(runner, tick, gpus):
    def on_tick():
        if runner.now == tick:
            runner.lanes = [lane for lane in runner.lanes if lane.slot[0] in gpus]
            runner.scheduler.set_slots([Slot(gpu) for gpu in gpus])

    runner.on_tick = on_tick


def test_taking_a_bad_gpu_away_costs_its_trials_no_retry():
    runner = machine({1}, ECC, gpus=2)
    use_at(runner, 30, [0])
    assert statuses(simulate(runner, {"n": range(6)})) == ["completed"] * 6


def test_trials_run_on_a_suspect_if_it_is_mended_and_made_the_only_gpu():
    runner = Shared(lambda attempt: ending(ECC if attempt.start < 30 else COMPLETED), [0, 1])
    use_at(runner, 30, [0])
    assert statuses(simulate(runner, {"n": range(2)})) == ["completed"] * 2


def test_a_gpu_of_a_cluster_is_named_by_where_it_is():
    runner = machine({1}, ECC, gpus=2)
    runner.lanes[1] = replace(runner.lanes[1], place="GPU 5 of the node b")
    with pytest.warns(UserWarning, match="GPU 5 of the node b is set aside"):
        simulate(runner, {"n": range(3)})
