"""``race``, through the scheduler and a real folder."""

import math
import random

import pytest
from hypothesis import Phase, given, settings, strategies as st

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


def random_table(key, may_diverge):
    draw = random.Random(key)
    means = [draw.gauss(0, 3) for _ in range(7)]
    mishaps = {0: None, 1: math.nan, 2: 99.0} if may_diverge else {0: None}
    table = [[mishaps.get(draw.randrange(40), draw.gauss(m, 1)) for _ in range(6)] for m in means]
    return lambda x, seed: table[x][seed]


def decisions(sweep):
    verdict = sweep.results.verdict
    return sweep.dropped, sweep.results.best_params, verdict.state, verdict.regret


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.integers(),
    st.integers(2, 9),
    st.randoms(use_true_random=True),
    st.integers(1, 20),
    st.sampled_from([{}, {"margin": 3}, {"max_trials": 15}]),
)
def test_slots_timing_and_an_interruption_change_no_decision(key, slots, draw, stop_after, limits):
    table = random_table(key, may_diverge="margin" not in limits)
    sweep = {"outcome": table, "grid": {"x": range(7)}, **RACE, **limits}
    alone = Sweep(**sweep)
    sweep |= {"slots": slots, "ticks": lambda attempt: draw.choice([0, 1, 2, 30])}
    assert decisions(Sweep(**sweep)) == decisions(alone)
    Sweep(**sweep, stop_after=stop_after)
    resumed = Sweep(**sweep, resume=True)
    assert decisions(resumed) == decisions(alone)
    assert {trial.status for trial in resumed.results} <= {"completed", "failed"}


def test_a_seed_that_was_never_due_counts_if_it_shows_that_the_winner_diverges():
    def outcome(x, seed):
        return math.nan if (x, seed) == (0, 5) else noisy(x, seed)

    options = {"grid": {"x": [0, 4, 9]}, "margin": 0.1, **RACE}
    assert Sweep(outcome, **options).results.best_params == {"x": 0}
    Sweep(outcome, {"x": [0]}, seeds=range(6))
    sweep = Sweep(outcome, resume=True, **options)
    assert (sweep.results.best_params, sweep.results.verdict.state) == ({"x": 4}, "decided")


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
    ("lost", "winner"), [({3}, -5), ({0, 1}, -5), ({1, 2, 3}, 0), ({3, 4, 5}, 0)]
)
def test_a_row_that_loses_seeds_wins_only_if_most_complete_as_in_the_full_grid(lost, winner):
    def outcome(x, seed):
        return None if x == -5 and seed in lost else noisy(x, seed)

    for race in (True, False):
        sweep = Sweep(outcome, {"x": [-5, 0, 9]}, seeds=range(6), race=race)
        assert (sweep.results.best_params, sweep.seeds[winner]) == ({"x": winner}, 6)


@pytest.mark.parametrize("seeds", [2, 6])
def test_if_every_row_loses_a_seed_the_baseline_does_not_win_for_that(seeds):
    def outcome(x, seed):
        return noisy(x, seed) if seed else None

    sweep = Sweep(
        outcome, GRID | {"x": [9, 0, 4]}, baseline={"x": 9}, seeds=range(seeds), race=True
    )
    assert sweep.results.best_params == {"x": 0}


def test_a_poor_baseline_ranks_below_the_dropped_rows_that_beat_it():
    sweep = Sweep(noisy, GRID, baseline={"x": 9}, **RACE)
    assert [row.params["x"] for row in sweep.rows] == [0, 0.05, 4, 7, 9]


@pytest.mark.parametrize(
    ("mishap", "reason"), [(math.nan, "scored NaN"), (-math.inf, "scored -inf")]
)
def test_a_leader_with_a_diverged_seed_is_out_and_those_it_beat_come_back(mishap, reason):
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
