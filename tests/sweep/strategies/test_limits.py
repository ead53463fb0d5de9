"""``seeds="auto"``, ``margin``, ``max_trials`` and ``max_time``, on the fake backend."""

import math
import random
from datetime import timedelta

import pytest

from lightning_qdaq import ArgumentError, checks, run_sweep
from tests.sweep.strategies.tables import Sweep, falling, noisy

GRID = {"x": [9, 0.02, 4, 0, 7]}
CURVES = {"prune": True, "monitor": "loss", "mode": "min"}


def drawn(x, seed):
    return random.Random(f"{x} {seed}").gauss(x, 0.1)


def test_auto_seeds_end_when_the_winner_is_clear():
    sweep = Sweep(drawn, {"x": [9, 4, 0]}, seeds="auto")
    verdict = sweep.results.verdict
    assert (verdict.state, verdict.regret, verdict.rivals) == ("decided", 0, ())
    assert (sweep.seeds[0], sweep.seeds[9], sweep.agenda.remaining) == (3, 1, 0)


def test_auto_seeds_end_within_a_deviation_when_two_rows_are_alike():
    sweep = Sweep(drawn, GRID, seeds="auto")
    verdict = sweep.results.verdict
    assert verdict.state == "within margin"
    assert 0 < verdict.regret <= verdict.margin == pytest.approx(0.1, rel=0.4)
    assert 3 < sweep.seeds[0] < 30
    assert not sweep.results.warnings
    assert Sweep(drawn, GRID, seeds="auto", resume=True).ran == []


def test_a_wider_margin_takes_fewer_seeds_and_the_baseline_keeps_pace():
    sweep = Sweep(drawn, GRID, seeds="auto", margin=1, baseline={"x": 9})
    assert sweep.seeds[9] == sweep.rows[0].n < 6
    assert sweep.results.verdict.margin == 1


def test_a_deterministic_function_does_not_get_30_seeds():
    sweep = Sweep(lambda x, seed: falling(x, 0), GRID, seeds="auto", monitor="loss")
    assert (set(sweep.seeds.values()), sweep.dropped) == ({2}, {})
    assert math.isinf(sweep.results.verdict.regret)


@pytest.mark.parametrize("race", [False, True])
@pytest.mark.parametrize("limit", [3, 5, 8])
def test_a_limit_tries_every_row_first_and_a_higher_one_goes_on(limit, race):
    options = {"seeds": range(4), "race": race, "slots": 3}
    cut = Sweep(noisy, GRID, max_trials=limit, **options)
    assert len(cut.ran) == limit
    assert {seed for _, seed in cut.ran[:5]} == {0}
    assert (len(cut.rows), cut.results.verdict.state) == (5, "open")
    assert "max_trials" in cut.agenda.savings()
    assert Sweep(noisy, GRID, max_trials=limit, resume=True, **options).ran == []

    more = Sweep(noisy, GRID, max_trials=11, resume=True, **options)
    assert sorted(cut.ran + more.ran) == sorted(Sweep(noisy, GRID, max_trials=11, **options).ran)


def test_confirming_is_extra():
    sweep = Sweep(noisy, GRID, seeds=range(4), race=True, max_trials=6, confirm=2)
    assert (len(sweep.results), len(sweep.results.confirmation)) == (6, 2)


@pytest.mark.parametrize("slots", [1, 3])
def test_a_pruned_trial_counts_by_its_share_and_every_row_is_tried(slots):
    reports = []

    def outcome(x, seed):
        return falling(x, seed, length=20)

    sweep = Sweep(outcome, {"x": range(20)}, seeds=[0, 1], max_trials=9, slots=slots, **CURVES)
    for trial in sweep.results:  # Without a checkpoint, one that goes on starts over.
        reports += [attempt.length for attempt in sweep.folder.state.records[trial.id].attempts]
    assert 7 < sum(reports) / 20 <= 9
    assert len(sweep.seeds) == 20
    assert sweep.results.best_params == {"x": 0}


def test_a_row_that_only_the_limit_keeps_paused_leaves_the_verdict_open():
    def outcome(x, seed):  # The later a curve rises, the better it ends.
        return [x + 0.01 * seed] * 9 + [-x]

    verdict = Sweep(outcome, {"x": range(12)}, max_trials=5, **CURVES).results.verdict
    assert verdict.state == "open"
    assert any(row.trials[0].status == "pruned" for row in verdict.rivals)


def test_max_time_stops_the_running_trials_and_has_tried_every_row_first():
    options = {"seeds": range(3), "ticks": lambda attempt: 4}
    cut = Sweep(noisy, GRID, max_time=32, **options)
    assert cut.ran == [(x, 0) for x in GRID["x"]] + [(9, 1), (0.02, 1)]
    assert [t.status for t in cut.results if t.attempts].count("interrupted") == 1
    assert [(t.params["x"], t.seed) for t in cut.results][:2] == [(9, 0), (9, 1)]
    assert len(Sweep(noisy, GRID, resume=True, **options).ran) == 15 - 6


def test_max_time_lets_an_inline_trial_end():
    options = {"mode": "min", "backend": "inline", "progress": False}
    results = run_sweep(lambda trial: 1.0, GRID, max_time=1e-6, out="out", **options)
    assert [trial.status for trial in results] == ["completed"] + ["pending"] * 4


@pytest.mark.parametrize("time", [5400, "5400", "90m", "1h30m", "1.5H", " 1h 30min ", "89m60s"])
def test_a_time_may_be_written_in_several_ways(time):
    assert checks.duration("max_time", time) == checks.duration("", timedelta(minutes=90))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_time": "1:30"}, "such as '8h'"),
        ({"max_time": ""}, "such as '8h'"),
        ({"max_time": 0}, "positive"),
        ({"max_trials": 0}, "at least 1"),
        ({"margin": -1}, "at least 0"),
        ({"margin": math.nan}, "at least 0"),
        ({"seeds": "many"}, "or be 'auto'"),
        ({"seeds": "auto", "mode": None}, "seeds='auto' needs mode"),
    ],
)
def test_bad_limits_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        Sweep(pytest.fail, GRID, **options)
