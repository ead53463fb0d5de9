"""``run_sweep`` with nothing going wrong, and with arguments that it refuses."""

import math
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_qdaq import QdaqError, current_trial, load_results, run_sweep
from tests.processes import in_process
from tests.sweeping import TERMINAL, announce, announced, statuses, sweep


def test_trials_come_in_the_order_of_the_grid_and_rank_by_their_mean():
    results = sweep(
        lambda trial: trial.params["a"] * trial.params["b"] + trial.seed,
        {"b": np.array([2, 1]), "note": "constant"},
        configs=[{"a": 10}, {"a": -10}],
        seeds=[0, 2],
        mode="max",
    )
    assert [r.score for r in results] == [20, 22, 10, 12, -20, -18, -10, -8]
    assert results.best_params == {"a": 10, "b": 2, "note": "constant"}
    assert (results.summary()[0].mean, results.best.seed) == (21, 2)
    assert list(load_results("out")) == list(results)


def test_a_free_slot_takes_the_next_trial_while_another_still_runs():
    def fn(trial):
        announce(trial.params["n"])
        if trial.params["n"] == 0:
            announced(3)

    results = sweep(fn, {"n": range(4)})
    assert [r.spans[0].lane for r in results] == [0, 1, 1, 1]


def test_trials_per_device_share_one_slot_at_once():
    def fn(trial):
        announce(trial.params["n"])
        announced(1 - trial.params["n"])

    results = sweep(fn, {"n": [0, 1]}, devices=["cpu"], trials_per_device=2)
    assert statuses(results) == ["completed"] * 2


def test_the_trial_knows_its_facts():
    def fn(trial):
        assert current_trial() is trial
        assert trial.dir.is_dir()
        facts = ("id", "name", "seed", "attempt", "slot", "rank", "checkpoint")
        return {name: getattr(trial, name) for name in facts} | {"device": str(trial.device)}

    (result,) = sweep(fn, {"lr": 0.1}, seeds=[5])
    assert result.metrics == {
        "id": result.id,
        "name": "lr=0.1 seed=5",
        "seed": 5,
        "attempt": 1,
        "slot": ["cpu"],
        "rank": 0,
        "checkpoint": None,
        "device": "cpu",
    }
    assert current_trial() is None


def test_the_score_is_what_was_returned_or_else_the_monitors_best():
    def fn(trial):
        for value in (math.nan, 1, torch.tensor(3.0), 2):
            trial.report(acc=value, other=-1)
        return {"number": np.float32(2), "dict": {"test": 9}}.get(trial.params["returns"])

    grid = {"returns": ["nothing", "number", "dict"]}
    results = sweep(fn, grid, monitor="acc", mode="max")
    assert [r.score for r in results] == [3, 2, 3]
    assert results[0].best_metrics == {"acc": 3, "other": -1}
    assert results[2].metrics == {"acc": 2, "other": -1, "test": 9}
    assert math.isnan(load_results("out")[0].history[0]["acc"])


def test_a_trial_without_the_monitor_fails_and_lists_what_it_reported():
    options = {"monitor": "val_acc", "mode": "max", "on_failure": "continue"}
    (result,) = sweep(lambda trial: trial.report(accuracy=1), **options)
    assert result.status == "failed"
    assert "'val_acc'" in result.error
    assert "It reported: accuracy." in result.error


def test_output_goes_to_each_trials_own_log():
    def fn(trial):
        print("python", trial.params["n"])
        os.system(f"echo shell {trial.params['n']} >&2")

    logs = [r.log.read_text() for r in sweep(fn, {"n": [0, 1]})]
    assert logs == ["python 0\nshell 0\n", "python 1\nshell 1\n"]
    assert "shell" not in TERMINAL.read_text()


def test_a_parameters_text_stays_text_in_folder_names_and_on_the_terminal():
    texts = ["../../x", "a/b\n\x1b[2J", "$(touch hit)", "é" * 500, "\udc80"]
    results = sweep(lambda trial: trial.params, {"text": texts})
    assert [r.metrics["text"] for r in results] == texts
    assert [r.params["text"] for r in load_results("out")] == texts
    assert {r.dir.parent for r in results} == {Path("out/trials").resolve()}
    assert "\x1b" not in TERMINAL.read_text()


def test_without_out_each_call_gets_a_new_folder_under_runs():
    first, second = (sweep(lambda trial: 1, out=None).out for _ in range(2))
    assert first != second
    assert first.parent == second.parent == Path("runs").resolve()


def test_auto_says_what_it_chose():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sweep(lambda trial: 1, devices="auto", progress=False)
    assert "no GPU is visible" in TERMINAL.read_text()


def test_threads_are_the_cores_divided_among_the_trials_that_run_at_once():
    def with_eight_cores(count):
        from lightning_qdaq.backends import local

        local.usable_cores = lambda: 8
        grid = {"n": range(count)}
        return run_sweep(lambda trial: torch.get_num_threads(), grid, devices=["cpu"] * 4)[0].score

    assert [in_process(with_eight_cores, count) for count in (2, 5)] == [4, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": "train.py"}, "Command"),
        ({"fn": lambda: 0}, "one argument"),
        ({"grid": {"size": (1, 2)}}, r"\[1, 2\] to try each value, or \[\(1, 2\)\]"),
        ({"grid": {"lr": (x for x in [1])}}, "ambiguous"),
        ({"grid": {"lr": []}}, "empty"),
        ({"grid": {"lr": [1, 1]}}, "given twice"),
        ({"grid": {"act": [lambda x: x]}}, "'act' holds a lambda"),
        ({"grid": {"net": object()}}, "'net' holds"),
        ({"grid": {"a": range(10**4), "b": range(10**4)}}, "limit"),
        ({"grid": {"lr": [1]}, "configs": [{"lr": 2}]}, "both grid and configs"),
        ({"configs": []}, "empty"),
        ({"seeds": 3}, r"range\(3\)"),
        ({"seeds": [-1]}, "seeds"),
        ({"seeds": [1, 1]}, "twice"),
        ({"devices": 2}, "a count or an index"),
        ({"monitor": "loss"}, "needs mode"),
        ({"mode": "best"}, "'min' or 'max'"),
        ({"timeout": 0}, "timeout"),
        ({"retries": -1}, "retries"),
        ({"threads": 0}, "threads"),
        ({"trials_per_device": 0.5}, "trials_per_device"),
        ({"min_free_fraction": 90}, "from 0 to 1"),
        ({"on_failure": "ignore"}, "on_failure"),
        ({"on_change": "ignore"}, "on_change"),
        ({"backend": "dask"}, "'local', 'inline', 'ray' or 'slurm'"),
        ({"backend": "inline", "timeout": 5}, "cannot enforce a timeout"),
        ({"backend": "inline", "devices": [["cpu", "cpu"]]}, "several devices"),
        ({"out": "s3://bucket"}, "file system"),
        ({"search": "tpe"}, "OptunaSearch"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        run_sweep(**{"fn": lambda trial: 0, "devices": "cpu", **arguments})
    assert isinstance(caught.value, QdaqError)
    assert not os.listdir()


def test_a_function_that_cannot_travel_is_refused_before_anything_is_written():
    os.environ["QDAQ_START_METHOD"] = "template"
    with pytest.raises(ValueError, match="cannot be sent"):
        run_sweep(partial(print, (n for n in ())), devices="cpu")
    assert not os.listdir()
