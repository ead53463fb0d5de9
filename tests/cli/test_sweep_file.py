from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError
from lightning_qdaq.cli.search_section import describe
from lightning_qdaq.cli.sweep_file import read_sweep_file


def read(*lines):
    Path("sweep.yaml").write_text("\n".join(lines))
    return read_sweep_file(Path("sweep.yaml"))


def test_keys_are_options_of_run_sweep():
    sweep = read("target: a.b:c", "grid: {lr: [1e-3]}", "timeout: 1e3", "devices: 1,3", "out: 2024")
    assert str(sweep.work) == "a.b:c"
    assert sweep.options == {
        "grid": {"lr": [0.001]},
        "timeout": 1e3,
        "devices": "1,3",
        "out": "2024",
    }


def test_a_program_gets_its_arguments_and_variables_as_they_were_typed():
    command = read('command: [run, 1e-3, true, 010, "{lr}"]', "env: {A: 1.10, B: false}").work
    assert command.arguments({"lr": 1}) == ["run", "1e-3", "true", "010", "1"]
    assert command.env == {"A": "1.10", "B": "false"}


def test_a_programs_keys_reach_its_command():
    keys = ["scrape:", r"  acc: 'Top-1: ([\d.]+)'", "metrics_file: '{dir}/a.json'"]
    command = read("command: run", *keys, "labels: [method]", "per_rank: false").work
    assert command.scrape["acc"].pattern == r"Top-1: ([\d.]+)"
    assert (command.metrics_file, command.per_rank) == ("{dir}/a.json", False)
    assert list(command.labels) == ["method"]
    command = read("command: run", "cwd: '{dir}'", "last_checkpoint: a", "best_checkpoint: b").work
    assert (command.cwd, command.last_checkpoint, command.best_checkpoint) == ("{dir}", "a", "b")


def test_a_sweep_file_of_wandb_is_named_and_the_manuals_translation_is_read():
    with pytest.raises(ArgumentError, match=r"Weights & Biases.*'Moving from W&B'"):
        read("program: a.py", "method: bayes", "command: [ '${env}' ]", "parameters: {a: {min: 0}}")
    page = (Path(__file__).parents[2] / "docs/other-tools.md").read_text("utf-8")
    section = page.partition("\n## Moving from W&B\n")[2]
    assert (
        read(section.partition("```yaml")[2].partition("```")[0]).options["search"].n_trials == 30
    )


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("seed", "seeds"), ("Grid", "grid"), ("max-retries", "retries"), ("gpus", "devices")],
)
def test_an_unknown_key_gets_the_nearest_right_one(typed, meant):
    with pytest.raises(ArgumentError, match=rf"^sweep.yaml: line 2: .*Did you mean '{meant}'\?"):
        read("target: a:b", f"{typed}:", "  - 1")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "expected lines such as"),
        (["grid: {}"], "nothing to run"),
        (["target: a:b", "command: c"], "line 2: .* not both"),
        (["target: train.py"], "must name a function"),
        (["target:"], "line 1: target has no value"),
        (["target: a:b", "env: {A: b}"], "line 2: `env` goes with `command`"),
        (["target: a:b", "labels: m"], "line 2: `labels` goes with `command`"),
        (["command: c", "scrape: acc"], "line 2: `scrape` maps names to patterns"),
        (["command: c", r'scrape: {acc: "(\d+)"}'], "line 2: .* in single quotes"),
        (["command: c", "metrics_file: {dir}/x.json"], "line 2: .*Quote text that starts with {"),
        (["command: c", "labels: a, b"], r"line 2: write \[a, b\]"),
        (["target: a:b", "lr: [1]"], "line 2: .*Parameters go under `grid`"),
        (["command: [run, {lr}]"], "line 1: .*Quote"),
        (["target: a:b", "grid:", "  lr: 0.1, 1e-2"], r"line 3: write \[0.1, 1e-2\] for several"),
        (["target: a:b", "configs:", "- betas: (0.9, 0.99)"], r"line 3: write \[0.9, 0.99\]"),
        (["target: a:b", "grid:", "  lr: [0.1 1e-2]"], r"line 3: write \[0.1, 1e-2\]"),
        (["target: a:b", "grid:", "  width:", "    16", "    32"], r"line 3: write \[16, 32\]"),
    ],
)
def test_a_file_that_is_unclear_is_refused(lines, message):
    with pytest.raises(ArgumentError, match=message):
        read(*lines)


def test_a_search_is_read_with_its_distributions():
    kinds = pytest.importorskip("optuna.distributions")
    space = "{lr: {log: [1e-4, 1e-1]}, p: {uniform: [0, 1]}, n: {int: [1, 8]}, opt: [sgd, adam]}"
    search = read("target: a:b", f"search: {{trials: 30, space: {space}}}").options["search"]
    assert search.n_trials == 30
    assert search.space == {
        "lr": kinds.FloatDistribution(1e-4, 0.1, log=True),
        "p": kinds.FloatDistribution(0, 1),
        "n": kinds.IntDistribution(1, 8),
        "opt": kinds.CategoricalDistribution(["sgd", "adam"]),
    }
    assert "0.0001 to 0.1, on a log scale" in describe(search)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("optuna", "needs `trials` and `space`"),
        ("{n_trials: 3, space: {x: [1]}}", "not 'n_trials'"),
        ("{trials: 0.5, space: {x: [1]}}", "`trials` must be a whole number"),
        ("{trials: 3, space: {}}", "`space` maps names"),
        ("{trials: 3, space: {x: 1}}", "A constant goes under `grid`"),
        ("{trials: 3, space: {x: []}}", "must be a list of choices"),
        ("{trials: 3, space: {x: [1 2]}}", r"write \[1, 2\]"),
        ("{trials: 3, space: {x: {loguniform: [1, 2]}}}", "or one of {log:"),
        ("{trials: 3, space: {x: {log: [-4, -1]}}}", "the values themselves"),
        ("{trials: 3, space: {x: {int: [1, 2.5]}}}", "two whole numbers"),
        ("{trials: 3, space: {x: {uniform: [0, .inf]}}}", "two numbers"),
        ("{trials: 3, space: {x: {uniform: [2, 1]}}}", "lower number first"),
    ],
)
def test_a_search_that_is_unclear_is_refused(search, message):
    pytest.importorskip("optuna")
    with pytest.raises(ArgumentError, match=f"line 2: .*{message}"):
        read("target: a:b", f"search: {search}")
