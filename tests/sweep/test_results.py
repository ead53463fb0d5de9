import math
import pickle
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from lightning_qdaq import ArgumentError, QdaqError
from tests.analysis.samples import Folder, order, results, scored, trial


def test_results_are_a_sequence_that_pickles():
    sweep = scored({"a": [1.0, "failed"], "b": [2.0, 3.0]}, monitor="m", mode="max", out=Path("o"))
    copy = pickle.loads(pickle.dumps(sweep))
    assert list(copy) == list(sweep)
    assert (copy.monitor, copy.mode, copy.out) == ("m", "max", Path("o"))
    assert (len(sweep), sweep[-1].score) == (4, 3.0)
    assert sweep[:2].best.score == 1.0
    assert repr(sweep) == "<SweepResults in 'o': 3 completed, 1 failed>"


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=6))
def test_a_row_has_the_mean_and_the_sample_deviation(scores):
    (row,) = scored({"a": scores}).summary()
    assert row.mean == pytest.approx(statistics.fmean(scores), abs=1e-9)
    assert row.std == pytest.approx(statistics.stdev(scores), abs=1e-9)
    assert row.n == row.expected == len(scores)


def test_one_seed_has_no_deviation_and_equal_seeds_have_none_at_all():
    one, equal = scored({"a": [0.05], "b": [0.1, 0.1, 0.1]}).summary()
    assert math.isnan(one.std)
    assert (equal.mean, equal.std) == (0.1, 0.0)


def test_only_completed_seeds_count():
    sweep = results(
        trial({"x": 1}, 0, 1.0),
        trial({"x": 1}, 1, 0.0, "pruned"),
        trial({"x": 1}, 2, 0.0, "running"),
    )
    (row,) = sweep.summary()
    assert (row.mean, row.n, row.expected) == (1.0, 1, 3)
    assert sweep.best.seed == 0


@pytest.mark.parametrize(("mode", "whole"), [("min", ["low", "high"]), ("max", ["high", "low"])])
def test_neither_a_lucky_survivor_nor_a_row_that_diverged_ranks_first(mode, whole):
    lucky = -9.0 if mode == "min" else 9.0
    sweep = scored(
        {
            "none": ["failed", "pruned"],
            "nan": [math.nan, lucky],
            "infinite": [lucky * math.inf, lucky],
            "partial": [lucky, "failed"],
            "high": [3.0, 4.0],
            "low": [1.0, 2.0],
        },
        mode=mode,
    )
    assert order(sweep.summary()) == [whole[0], "partial", whole[1], "nan", "infinite", "none"]
    assert "A row that lacks a seed is placed" in str(sweep.summary())
    assert math.isnan(sweep.summary()[3].mean)


def test_the_best_trial_is_of_the_best_configuration_not_the_luckiest_seed():
    sweep = scored({"erratic": [0.0, 1.0], "steady": [0.7, 0.8]}, mode="max")
    assert sweep.best_params == {"x": "steady"}
    assert sweep.best.score == 0.8


def test_the_best_trial_is_not_one_that_diverged():
    assert scored({"a": [math.nan, 2.0, 1.0]}).best.score == 1.0


def test_trials_without_a_score_keep_their_order():
    sweep = scored({"c": ["failed"], "a": [None], "b": [None]})
    assert order(sweep.summary()) == ["c", "a", "b"]
    with pytest.raises(QdaqError, match="No trial has a score"):
        _ = sweep.best_params


def test_there_is_no_winner_if_every_row_has_diverged_once():
    with pytest.raises(QdaqError, match="every configuration has a seed without a finite score"):
        _ = scored({"a": [9.0, math.nan], "b": [math.nan, 1.0]}).best_params


def test_another_metric_is_shown_in_the_order_of_the_score():
    def run(x, best, test_acc):
        last = {"val_acc": 0.1, "test_acc": test_acc}
        return trial({"x": x}, 0, best, metrics=last, best_metrics={"val_acc": best})

    sweep = results(run("a", 0.5, 0.9), run("b", 0.6, 0.2), monitor="val_acc", mode="max")
    assert order(sweep.summary("test_acc")) == ["b", "a"]
    assert [row.mean for row in sweep.summary("test_acc")] == [0.2, 0.9]
    assert [row.mean for row in sweep.summary("val_acc")] == [0.6, 0.5]


@pytest.mark.parametrize("metric", ["acc", "note", "parts"])
def test_an_unknown_metric_lists_those_that_are_numbers(metric):
    metrics = {"loss": 1, "note": "fine", "parts": [1, 2], "nothing": None, "f1": 0.5}
    with pytest.raises(ArgumentError, match=rf"'{metric}'.*: loss, f1\.$"):
        results(trial({}, metrics=metrics)).summary(metric)


@pytest.mark.parametrize("metrics", [{}, {"loss": None}, {"loss": "diverged"}])
def test_a_seed_without_the_metric_makes_the_mean_nan(metrics):
    sweep = results(trial({}, 0, metrics={"loss": 1.0}), trial({}, 1, metrics=metrics))
    assert math.isnan(sweep.summary("loss")[0].mean)


def test_failed_trials_include_those_that_timed_out():
    sweep = scored({"a": ["failed", "timeout", "pruned", "interrupted", 1.0]})
    assert [t.status for t in sweep.failed] == ["failed", "timeout"]


@pytest.mark.parametrize("member", ["best", "best_params"])
def test_nothing_is_best_when_nothing_completed(member):
    with pytest.raises(QdaqError, match=r"none has completed \(2 failed\)"):
        getattr(scored({"a": ["failed", "failed"]}), member)


def test_files_are_written_with_their_folders_and_bad_paths_are_named(tmp_path):
    sweep = scored({"a": [1.0]})
    assert sweep.to_csv("new/folder/trials.csv").read_text().startswith("id,")
    with pytest.raises(ArgumentError, match="is a folder"):
        sweep.save_html(tmp_path)
    with pytest.raises(QdaqError, match="Cannot write"):
        sweep.save_html("new/folder/trials.csv/report.html")


def test_a_table_and_a_page_need_no_heavy_library():
    Folder("out").seeds("a", 0.1, 0.2).seeds("b", 0.3, 0.4).seeds("b", 0.5, first=9, confirms=True)
    code = """if True:
        import sys
        from lightning_qdaq import load_results
        sweep = load_results("out")
        assert sweep.best and sweep.best_params and sweep.summary() and not sweep.warnings
        assert "scipy" not in sys.modules
        str(sweep.summary())
        assert not {"jinja2", "scipy.stats"} & set(sys.modules)
        sweep.save_html("report.html")
        assert not {"torch", "matplotlib", "pandas"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
