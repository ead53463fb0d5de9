"""Lists of grids, ``over`` and ``baseline``, and what is refused before anything starts."""

import pytest

from lightning_qdaq import ArgumentError, Command
from lightning_qdaq.options import Options
from lightning_qdaq.sweep.planning.plan import make_plan

GRID = {"lr": [0.1, 0.2], "wd": [0.0, 1.0], "method": "ours"}
GRIDS = [{"opt": "sgd", "momentum": [0, 0.9]}, {"opt": "adam"}, {"opt": "adam", "amsgrad": True}]


def plan(grid=GRID, fn=print, **options):
    return make_plan(Options(fn, grid, devices=["cpu"], **options))


def test_a_list_of_grids_runs_each_of_them_with_each_of_configs():
    trials = plan(GRIDS[:2], configs=[{"n": 1}, {"n": 2}]).trials
    ends = ["opt=sgd momentum=0", "opt=sgd momentum=0.9", "opt=adam"]
    assert [t.name for t in trials] == [f"n={n} {end} seed=0" for n in (1, 2) for end in ends]
    assert trials[2].params == {"n": 1, "opt": "adam"}


def test_a_command_drops_the_arguments_that_a_grid_of_the_list_lacks():
    command = Command("true {opt} --momentum={momentum}")
    lines = [command.arguments(trial.params) for trial in plan(GRIDS[:2], command).trials]
    assert lines[1:] == [["true", "sgd", "--momentum=0.9"], ["true", "adam"]]


@pytest.mark.parametrize(
    ("grid", "baseline", "params", "rows"),
    [
        (GRID, {"lr": 0.2, "wd": 0}, {"lr": 0.2, "wd": 0.0, "method": "ours"}, 4),
        (GRID, {"lr": 5, "wd": 0}, {"lr": 5, "wd": 0, "method": "ours"}, 5),
        (GRID, {"method": "theirs"}, {"method": "theirs"}, 5),
        (GRIDS, {"momentum": 0.9}, {"opt": "sgd", "momentum": 0.9}, 4),
        (GRIDS, {"opt": "adam"}, {"opt": "adam"}, 4),
        (GRIDS, {"opt": "lion"}, {"opt": "lion"}, 5),
    ],
)
def test_the_baseline_is_found_or_added(grid, baseline, params, rows):
    made = plan(grid, baseline=baseline, seeds=[0, 1])
    assert [t.params for t in made.trials if t.config_id == made.baseline] == [params] * 2
    assert len(made.trials) == 2 * rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"race": True}, "needs several"),
        ({"prune": True}, "needs a monitor"),
        ({"over": "fold"}, "'fold', which is no parameter. They are: lr, wd, method"),
        ({"over": 3}, "over must be a parameter's name"),
        ({"over": "momentum", "grid": GRIDS}, "opt=sgd lacks .* same values of momentum"),
        ({"baseline": {"lr": 0.1}}, "matches 2 rows, .* by its wd"),
        ({"baseline": {}}, "matches 4 rows"),
        ({"baseline": {"lr": 5}}, "without a value for 'wd'"),
        ({"baseline": {"lr": 5, "wd": 0, "methd": "a"}}, "Did you mean 'method'"),
        ({"baseline": {"lr": [0.1, 0.2], "wd": 0}}, "one value"),
        ({"baseline": "lr=0.1"}, "must be a dict"),
        ({"baseline": {"lr": 0.1, "wd": 0}, "over": "wd"}, "a mean over that"),
        ({"baseline": {"method": "a", "k": 1}, "fn": Command("true {lr} {wd} {method}")}, "'k'"),
        ({"confirm": 10**9, "mode": "min"}, "the limit is"),
        ({"grid": []}, "empty list"),
        ({"grid": [{"a": 1}, 2]}, "holds a int"),
        ({"grid": [{"a": [1, 2]}, {"a": 2}]}, "a=2 is given twice"),
        ({"grid": [{"a": range(600_000)}, {"b": range(600_000)}]}, "1,200,000 trials"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        plan(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"progress": "no"}, "must be True or False"),
        ({"monitor": "", "mode": "min"}, "must be a metric's name"),
        ({"out": 3}, "must be a folder's path"),
        ({"out": __file__}, "is a file"),
        ({"seeds": []}, "seeds is empty"),
        ({"seeds": [2**40]}, "is too large"),
        ({"configs": [0.1]}, "must be a list of dicts"),
        ({"grid": {1: [2]}}, "name must be a string"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        plan(**options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": []}, "a string or a list of arguments"),
        ({"env": ["A=1"]}, "env must map"),
        ({"env": {"CUDA_VISIBLE_DEVICES": 0}}, "pass devices to the sweep"),
        ({"labels": [1]}, "labels must list names"),
        ({"scrape": {"loss": 1}}, "must be a regular expression"),
    ],
)
def test_a_command_of_the_wrong_kind_is_refused(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        Command(**{"template": "true"} | arguments)
