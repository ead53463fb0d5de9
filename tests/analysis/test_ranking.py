import math

import pytest

from lightning_qdaq import ArgumentError
from tests.analysis.samples import order, results, scored, trial


def folds(scores):
    """For each configuration and seed, a score per fold. ``None`` stands for no trial."""
    return results(
        *(
            trial({"x": x, "fold": fold}, seed, *((None, s) if isinstance(s, str) else (s,)))
            for x, seeds in scores.items()
            for seed, values in enumerate(seeds)
            for fold, s in enumerate(values)
            if s is not None
        )
    )


def test_no_lost_seed_helps_a_row():
    sweep = scored(
        {
            "pruned": ["pruned"],
            "nan": [0.0, math.nan],
            "dropped": [1.0, 2.0],
            "cancelled": [3.0, "cancelled"],
            "whole": [4.0, 5.0],
        },
        dropped=["dropped", "pruned"],
    )
    assert order(sweep.summary()) == ["whole", "dropped", "cancelled", "nan", "pruned"]
    assert "1 cancelled" in str(sweep.summary())


def test_over_averages_within_a_seed_and_measures_the_spread_between_seeds():
    (row,) = folds({"a": [[1.0, 3.0], [2.0, 6.0]]}).summary(over="fold")
    assert (row.params, row.mean, row.n, row.expected, len(row.trials)) == ({"x": "a"}, 3, 2, 2, 4)
    assert row.std == pytest.approx(math.sqrt(2))


@pytest.mark.parametrize("hard", [None, "failed", "cancelled", "running"])
def test_a_seed_that_lacks_the_hard_fold_does_not_count(hard):
    sweep = folds({"never": [[0.0, hard]], "once": [[0.0, hard], [0.0, 8.0]], "all": [[1.0, 9.0]]})
    rows = sweep.summary(over=["fold"])
    assert [(r.params["x"], r.n, r.expected) for r in rows] == [
        ("all", 1, 1),
        ("once", 1, 2),
        ("never", 0, 1),
    ]
    assert rows[1].mean == 4
    assert ("lacks fold=1" if hard is None else f"1 {hard}") in str(rows)


def test_a_row_without_the_parameter_needs_none_of_its_values():
    sweep = results(*folds({"a": [[1.0, 3.0]]}), trial({"x": "b"}, 0, 1.5))
    assert [(row.mean, row.n) for row in sweep.summary(over="fold")] == [(1.5, 1), (2, 1)]


@pytest.fixture
def overfitted():
    history = [
        {"epoch": 0, "train": 5.0},
        {"epoch": 0, "acc": 0.9, "f1": 0.8},
        {"epoch": 1, "train": 1.0, "rare": 1.0},
        {"epoch": 1, "acc": 0.7, "f1": 0.6},
        {"test": 0.85},
    ]
    run = trial({"x": 1}, 0, 0.9, history=history, best_metrics=history[1])
    return results(run, monitor="acc", mode="max")


@pytest.mark.parametrize(("at", "f1", "train"), [("last", 0.6, 1.0), ("best", 0.8, 5.0)])
def test_several_metrics_are_read_at_the_end_or_where_the_score_was(overfitted, at, f1, train):
    summary = overfitted.summary(["f1", "acc", "train", "test"], at=at)
    assert [each.mean for each in summary[0].metrics.values()] == [f1, 0.9, train, 0.85]
    assert (summary.metric, summary[0].mean) == ("f1", f1)
    assert ("Reported only after training: test." in str(summary)) == (at == "best")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "rare", "at": "best"}, "No trial reported 'rare' together with its best 'acc'"),
        ({"metric": ["acc", "f2"]}, "'f2'. Choose one of"),
        ({"metric": []}, "list of names"),
        ({"metric": 3}, "list of names"),
        ({"at": "first"}, "at must be"),
        ({"over": "fold"}, "'fold', which is no parameter"),
    ],
)
def test_a_summary_refuses_what_it_cannot_show(overfitted, options, message):
    with pytest.raises(ArgumentError, match=message):
        overfitted.summary(**options)
