import math
import random

import pytest

from lightning_qdaq import ArgumentError, load_results
from lightning_qdaq.analysis.design import Design
from lightning_qdaq.analysis.statistics.bound import Standard
from tests.analysis.samples import Folder, order, results, scored, trial

CLOSE = {"a": [0.90, 0.91, 0.92], "b": [0.89, 0.90, 0.91], "c": [0.50, 0.51, 0.52]}


def judged(scores, **standard):
    runs = (trial({"x": x}, seed, s) for x, row in scores.items() for seed, s in enumerate(row))
    return results(*runs, mode="max", design=Design(standard=Standard(**standard))).verdict


def test_a_clear_winner_is_decided_and_the_sentence_names_what_that_assumes():
    verdict = judged({"a": CLOSE["a"], "c": CLOSE["c"]})
    assert (verdict.state, verdict.rivals, verdict.regret) == ("decided", (), 0)
    assert str(verdict) == (
        "Decided: x=a has the best mean score of 2 configurations, assuming no rare collapse, "
        "which its 3 seeds cannot exclude."
    )


def test_an_open_verdict_names_the_rivals_and_the_seeds_that_would_settle_it():
    verdict = judged(CLOSE)
    assert (verdict.state, [row.params["x"] for row in verdict.rivals]) == ("open", ["b"])
    assert str(verdict) == (
        f"Open: x=a leads, but x=b may be better by up to {verdict.regret:.2g} in score; about "
        f"{verdict.more_seeds} more seeds in all would settle it."
    )
    repeats = (3 + verdict.more_seeds // 2) // 3
    assert judged({x: row * repeats for x, row in CLOSE.items()}).state == "decided"


def test_a_margin_above_the_regret_settles_it():
    regret = judged(CLOSE).regret
    assert judged(CLOSE, margin=0.99 * regret).state == "open"
    verdict = judged(CLOSE, margin=1.01 * regret)
    assert (verdict.state, verdict.regret, len(verdict.rivals)) == ("within margin", regret, 1)
    assert str(verdict).startswith("Within margin: x=a leads")


def test_equal_rows_need_a_margin():
    assert "a margin would" in str(judged({"a": [1.0, 2.0], "b": [2.0, 1.0]}))


def test_one_seed_leaves_an_infinite_regret():
    verdict = judged({"a": [0.9], "b": [0.1]}, margin=100)
    assert (verdict.state, verdict.regret) == ("open", math.inf)
    assert "with one seed" in str(verdict)


def test_a_row_that_has_not_run_yet_is_a_rival_and_one_that_has_failed_is_none():
    scores = {"a": [1.0, 1.1, 1.2], "c": [9.0, 9.1, 9.2]}
    assert scored(scores | {"b": ["pending"]}).verdict.regret == math.inf
    assert "1 of them without a finite score" in str(scored(scores | {"b": ["failed"]}).verdict)


def test_without_a_score_it_is_open_and_without_a_mode_there_is_none():
    assert scored({"a": ["failed"]}).verdict.state == "open"
    with pytest.raises(ArgumentError, match="mode"):
        _ = scored(CLOSE, mode=None).verdict


def test_equal_rows_are_seldom_decided():
    draw = random.Random(0).gauss
    tables = [{x: [draw(0, 1) for _ in range(3)] for x in "ab"} for _ in range(400)]
    assert sum(judged(table).state == "decided" for table in tables) <= 0.025 * 400


def test_adding_seeds_to_a_grid_is_a_second_look_and_takes_more_evidence():
    once, twice = Folder("once", seeds=3), Folder("twice", seeds=2).call(seeds=3)
    for folder in (once, twice):
        folder.seeds("a", 0.90, 0.91, 0.92).seeds("b", 0.865, 0.875, 0.885)
    assert [load_results(f.path).verdict.state for f in (once, twice)] == ["decided", "open"]


def test_nine_good_seeds_of_ten_win_and_one_lucky_seed_of_three_does_not():
    good = [0.95, 0.951, 0.952] * 3
    nine = scored({"poor": [0.6, 0.601] * 5, "good": [*good, "failed"]}, mode="max")
    assert (order(nine.summary())[0], nine.verdict.state) == ("good", "decided")
    lucky = scored({"lucky": [0.95, "failed", "timeout"], "sound": [0.6, 0.61, 0.62]}, mode="max")
    assert (order(lucky.summary())[0], lucky.verdict.state) == ("sound", "open")


def test_a_lost_seed_costs_a_close_lead():
    scores = {"lost": [0.91, 0.92, "failed"], "whole": [0.90, 0.91, 0.92]}
    assert order(scored(scores, mode="max").summary()) == ["whole", "lost"]


def test_a_row_near_chance_is_not_tied_and_does_not_widen_the_bound_of_the_others():
    scores = {"a": [0.908, 0.91, 0.912], "b": [0.888, 0.89, 0.892], "wild": [0.10, 0.15, 0.29]}
    assert [row.tied for row in scored(scores, mode="max").summary()] == [True, False, False]
