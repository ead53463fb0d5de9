"""The rules of ``race`` and ``prune``, on tables."""

import math
import random

import pytest
from hypothesis import given, strategies as st
from scipy import stats

from lightning_qdaq.analysis.statistics.bound import Entry, Standard, Standings
from lightning_qdaq.analysis.statistics.inference import Sample
from lightning_qdaq.sweep.strategies.pruning import checks_at, forecast, spread
from lightning_qdaq.sweep.strategies.race import Exit, RaceRules, rounds


def play(table, margin=None):
    """Return each row's number of seeds, and the drops. A score is hidden until it is due."""
    scores = {}
    rules = RaceRules(len(next(iter(table.values()))), margin)
    for latest in rounds(list(table), rules, scores):
        assert scores.keys().isdisjoint(latest.due)
        scores |= {(row, seed): table[row][seed] for row, seed in latest.due}
    return {row: sum(row == other for other, _ in scores) for row in table}, latest.dropped


def test_the_limit_is_the_hypotenuse_of_both_reaches():
    # The leader's variance is 1. The rival's two equal scores borrow from the pooled 2 / 3.
    leader = stats.t.isf(0.01 / (1 + 5 * math.log(3)), 3) * math.sqrt(1 / 3)
    rival = stats.t.isf(0.01 / (1 + 5 * math.log(2)), 3) * math.sqrt(2 / 3 * 2 / 3 / 2)
    close = 2 + math.hypot(leader, rival)
    entries = [Entry(Sample.of([1, 3, 2])), Entry(Sample.of([close - 0.5] * 2))]
    assert Standings(entries, "min", Standard(math.inf)).regret(1) == pytest.approx(0.5)


def test_equal_scores_drop_nobody_and_with_no_noise_any_gap_is_clear():
    seeds, dropped = play({"a": [0.1] * 7, "b": [0.1] * 7, "c": [0.1000001] * 7})
    assert (seeds, dropped.keys()) == ({"a": 7, "b": 7, "c": 1}, {"c"})


def test_a_rows_own_spread_protects_it():
    steady = {name: [0.01 * ((i + len(name)) % 3) for i in range(6)] for name in ("a", "bb", "ccc")}
    assert "wild" not in play(steady | {"wild": [0, 50, 0, 0, 0, 0]})[1]


def test_one_bad_seed_drops_nobody_once_a_contender_has_had_one_as_bad():
    calm = {str(row): [0.01 * ((seed + row) % 3) for seed in range(30)] for row in range(8)}
    unlucky = {"unlucky": [50] + [-2] * 29}
    assert play(calm | unlucky)[1]["unlucky"].seeds == 1
    assert "unlucky" not in play(calm | unlucky | {"0": [0, 0, 50] + [0] * 27})[1]


@pytest.mark.parametrize("fall", [math.nan, math.inf, -math.inf, 1e6])
def test_those_behind_come_back_when_the_leader_falls(fall):
    seeds, _ = play({"a": [0, 0.1, 0, 0.1, fall], "b": [5, 5.1, 5, 5.1, 5], "c": [9] * 5})
    assert seeds["b"] == 5


def test_a_margin_ends_the_race_before_the_leader_has_all_seeds():
    table = {"a": [0, 0.1, 0.05] * 10, "b": [0.01, 0.11, 0.06] * 10, "c": [9] * 30}
    seeds, dropped = play(table, margin=0.5)
    assert seeds["a"] < 6
    assert (dropped["b"].cause, dropped["c"].cause) == (Exit.WITHIN_MARGIN, Exit.BEHIND)
    assert play(table)[0] == {"a": 30, "b": 30, "c": 1}


def test_a_row_that_always_fails_does_not_get_half_of_30_seeds():
    seeds, dropped = play({"a": [0, 0.1] * 15, "broken": [None] * 30}, margin="auto")
    assert (seeds["broken"], dropped["broken"].cause) == (5, Exit.LOST_SEEDS)


scores = st.one_of(st.integers(0, 3), st.floats(-1e3, 1e3), st.floats(), st.none())


def is_sound(row):
    return all(score is not None and math.isfinite(score) for score in row)


@given(st.lists(st.lists(scores, min_size=4, max_size=4), min_size=1, max_size=12))
def test_each_row_is_dropped_or_gets_all_seeds_and_a_sound_row_leaves_a_winner(rows):
    table = {str(index): row for index, row in enumerate(rows)}
    seeds, dropped = play(table)
    assert all(seeds[row] == (dropped[row].seeds if row in dropped else 4) for row in table)
    if any(map(is_sound, rows)):
        assert len(dropped) < len(table)


def test_the_best_of_close_rows_is_seldom_dropped_and_distant_rows_are_cheap():
    draw, lost, spent = random.Random(0).gauss, 0, 0
    for _ in range(40):
        for width in (0.5, 3):
            means = {str(row): draw(0, width) for row in range(20)}
            seeds, dropped = play({r: [draw(m, 1) for _ in range(10)] for r, m in means.items()})
            lost += min(means, key=means.get) in dropped
        spent += sum(seeds.values())
    assert lost <= 1
    assert spent / 40 <= 0.42 * 200


def test_few_of_many_equal_rows_are_dropped():
    draw = random.Random(0).gauss
    tables = [{str(r): [draw(0, 1) for _ in range(10)] for r in range(20)} for _ in range(10)]
    assert sum(len(play(table)[1]) for table in tables) <= 0.05 * 20 * 10


def test_curves_are_checked_at_10_and_30_percent_but_not_at_their_first_or_last_report():
    assert [checks_at(n) for n in (0, 2, 3, 10, 30, 90)] == [[], [], [2], [2, 3], [3, 9], [9, 27]]


def test_the_forecast_gains_as_much_in_each_doubling_as_in_the_last():
    assert forecast([9, 8, 7.5, 7], length=32) == pytest.approx(4)
    assert forecast([math.inf, 3], length=32) == 3


@pytest.mark.parametrize("size", [10, 21, 64, 1000])
def test_the_first_few_of_the_order_reach_both_halves_of_a_grid(size):
    order = spread(range(size))
    assert sorted(order) == list(range(size))
    assert min(order[:3]) < size / 2 <= max(order[:3])
