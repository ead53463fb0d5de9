"""``race``, through the scheduler and a real folder."""

import math
import random

import pytest
from hypothesis import given, settings, strategies as st

from tests.sweep.strategies.tables import Sweep, failing_once, noisy

GRID = {"x": [9, 0.05, 4, 0, 7]}
RACE = {"seeds": range(6), "race": True}


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_those_clearly_behind_get_no_more_seeds_and_the_rest_get_all(mode, sign):
    sweep = Sweep(lambda x, seed: sign * noisy(x, seed), GRID, mode=mode, **RACE)
    assert sweep.seeds == {0: 6, 0.05: 6, 4: 1, 7: 1, 9: 1}
    assert [trial.status for trial in sweep.results] == ["completed"] * 15
    assert sweep.results.best_params == {"x": 0}
    assert "clearly behind after 1 seed" in sweep.dropped[9]
    assert sweep.dropped.keys() == {4, 7, 9}
    closing = "Dropped 3 of 5 configurations, which saved 15 of 30 trials (50%)."
    assert (sweep.agenda.savings(), sweep.agenda.remaining) == (closing, 0)


def random_table(key):
    draw = random.Random(key)
    means = [draw.gauss(0, 3) for _ in range(7)]
    mishaps = {0: None, 1: math.nan, 2: 99.0}
    table = [[mishaps.get(draw.randrange(40), draw.gauss(m, 1)) for _ in range(6)] for m in means]
    return lambda x, seed: table[x][seed]


def decisions(sweep):
    return sweep.dropped, sweep.results.best_params


@settings(max_examples=25)
@given(st.integers(), st.integers(2, 9), st.randoms(use_true_random=True), st.integers(1, 20))
def test_slots_timing_and_an_interruption_change_no_decision(key, slots, draw, stop_after):
    sweep = {"outcome": random_table(key), "grid": {"x": range(7)}, **RACE}
    alone = Sweep(**sweep)
    sweep |= {"slots": slots, "ticks": lambda attempt: draw.choice([0, 1, 2, 30])}
    assert decisions(Sweep(**sweep)) == decisions(alone)
    Sweep(**sweep, stop_after=stop_after)
    resumed = Sweep(**sweep, resume=True)
    assert decisions(resumed) == decisions(alone)
    assert {trial.status for trial in resumed.results} <= {"completed", "failed"}


@pytest.mark.parametrize("slots", [2, 4, 12])
def test_no_slot_idles_until_the_last_trial_has_started(slots):
    def ticks(attempt):
        return 40 if (attempt.params["x"], attempt.seed) == (0, 0) else attempt.seed % 3

    sweep = Sweep(noisy, {"x": [0, 0.01, 0.02, 0.03]}, slots=slots, ticks=ticks, **RACE)
    attempts = sweep.runner.attempts
    assert len(attempts) == 24
    for now in range(attempts[-1].start):
        assert sum(a.start <= now < a.end for a in attempts) == slots


def test_a_free_slot_is_not_spent_on_those_behind():
    sweep = Sweep(noisy, GRID, slots=3, ticks=lambda a: 50 * (a.params["x"] == 7), **RACE)
    assert (sweep.seeds[9], sweep.seeds[4]) == (1, 1)


def test_the_same_call_runs_nothing_more_can_be_added_and_a_plain_call_fills_in():
    first = Sweep(noisy, GRID, **RACE)
    again = Sweep(noisy, GRID, resume=True, **RACE)
    assert (again.ran, again.dropped, again.agenda.kept) == ([], first.dropped, 15)

    wider = {"x": [*GRID["x"], -3]}
    more = Sweep(noisy, wider, resume=True, seeds=range(8), race=True)
    assert more.seeds == {-3: 8}
    assert more.dropped.keys() == set(GRID["x"])

    rest = Sweep(noisy, wider, resume=True, seeds=range(8))
    assert (len(rest.ran), len(rest.results), rest.dropped) == (48 - 23, 48, {})


def test_a_race_takes_over_from_an_interrupted_grid():
    Sweep(noisy, GRID, seeds=range(6), stop_after=3)
    sweep = Sweep(noisy, GRID, resume=True, **RACE)
    assert {trial.status for trial in sweep.results} == {"completed"}
    assert sweep.dropped.keys() == {4, 7, 9}


@pytest.mark.parametrize(
    ("mishap", "reason"), [(None, "failed"), (math.nan, "scored NaN"), (-math.inf, "scored -inf")]
)
def test_a_leader_with_a_bad_seed_is_out_and_those_it_beat_come_back(mishap, reason):
    sweep = Sweep(
        lambda x, seed: mishap if (x, seed) == (-5, 3) else noisy(x, seed),
        {"x": [-5, 0, 9]},
        **RACE,
    )
    assert (sweep.seeds[-5], sweep.seeds[0], sweep.results.best_params) == (4, 6, {"x": 0})
    assert f"seed 3 {reason}" in sweep.dropped[-5]
    assert 0 not in sweep.dropped


def test_a_failure_counts_only_when_no_retry_is_left():
    assert Sweep(failing_once(0, 1), GRID, retries=1, **RACE).dropped.keys() == {4, 7, 9}


def test_a_configuration_that_is_cancelled_between_its_seeds_is_out_for_good():
    sweep = Sweep(noisy, GRID, requests={4: "cancel x=0"}, **RACE)
    assert (sweep.seeds[0], sweep.results.best_params) == (1, {"x": 0.05})
    assert "seed 1 was cancelled" in sweep.dropped[0]
    again = Sweep(noisy, GRID, resume=True, **RACE)
    assert (again.ran, again.dropped) == ([], sweep.dropped)


def test_a_cancel_that_is_refused_brings_no_further_seeds():
    sweep = Sweep(noisy, GRID, requests={2: "cancel x=9 typo=1"}, **RACE)
    assert sweep.seeds == {0: 6, 0.05: 6, 4: 1, 7: 1, 9: 1}


def test_a_failed_seed_that_is_run_again_takes_the_drop_back():
    sweep = Sweep(failing_once(0, 0), GRID, requests={9: "retry x=0"}, **RACE)
    assert decisions(sweep) == decisions(Sweep(noisy, GRID, **RACE))


def test_a_cancelled_configuration_that_may_run_again_is_back_in_the_race():
    sweep = Sweep(noisy, GRID, requests={4: "cancel x=0", 9: "retry x=0"}, **RACE)
    assert decisions(sweep) == decisions(Sweep(noisy, GRID, **RACE))
    assert sweep.seeds[0] == 6


@pytest.mark.parametrize("x", [9, 20])
def test_the_baseline_gets_all_seeds_however_it_does(x):
    def outcome(x, seed):
        return None if (x, seed) == (20, 0) else noisy(x, seed)

    sweep = Sweep(outcome, GRID, baseline={"x": x}, **RACE)
    assert (sweep.seeds[x], sweep.results.baseline.params) == (6, {"x": x})
    assert x not in sweep.dropped


def test_a_baseline_without_noise_does_not_hide_that_of_the_leaders():
    def outcome(x, seed):
        return 50.0 if x == 50 else [0.0, 0.3][x] + [0.5, -0.5][(seed + x) % 2]

    assert not Sweep(outcome, {"x": [0, 1]}, baseline={"x": 50}, **RACE).dropped


def test_under_over_a_seed_is_the_mean_of_its_folds():
    def outcome(x, fold, seed):
        return noisy(x, seed) + 100 * fold + (20 - 40 * fold) * (x == 0)

    sweep = Sweep(outcome, GRID | {"fold": [0, 1]}, over="fold", **RACE)
    assert sweep.seeds == {0: 12, 0.05: 12, 4: 2, 7: 2, 9: 2}
    assert (sweep.dropped.keys(), sweep.rows[0].params) == ({4, 7, 9}, {"x": 0})
