"""Folders of earlier formats keep their scores, histories and ranking."""

import json
import shutil
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError, ScoreError, load_results
from lightning_qdaq.store.events import Outcome
from tests.sweep.fakes import FakeRunner, ending, simulate

JOURNAL = Path("out/journal.jsonl")
GRID = {"x": [1, 2]}


def released(*facts, **options):
    """Write ``out`` as format 2 has it, with ``facts(x)`` between each trial's start and end."""
    simulate(FakeRunner(lambda attempt: ending(Outcome("completed", 0.0))), GRID)
    lines, values = [{"journal": "lightning-qdaq", "format": 2}], {}
    for event in map(json.loads, JOURNAL.read_text().splitlines()[1:]):
        if event["event"] == "call":
            old = ("event", "uid", "time", "threads", "code")
            call = {"monitor": None, "mode": "min", "races": False}
            lines.append({key: event[key] for key in old} | call | options)
        elif event["event"] == "end":
            about = {"id": event["id"], "time": event["time"]}
            lines += [about | fact(values[event["id"]]) for fact in facts]
        else:
            lines.append(event)
        if event["event"] == "trial":
            values[event["id"]] = event["params"]["x"]
    JOURNAL.write_text("".join(json.dumps(line) + "\n" for line in lines))


def report(index, source, acc):
    return lambda x: (
        {"event": "report", "index": index, "metrics": {"acc": acc(x)}} | {"source": source}
    )


def end(score=lambda x: None, status="completed", error=None):
    return lambda x: {"event": "end", "status": status, "score": score(x), "error": error}


def idle():
    return FakeRunner(lambda attempt: ending(Outcome("completed", float(attempt.params["x"]))))


def test_a_folder_of_format_2_opens_whole():
    shutil.copytree(Path(__file__).parents[1] / "sweep/format-2", "out")
    before = JOURNAL.read_bytes()
    histories = {}
    for event in map(json.loads, before.splitlines()[1:]):
        if event["event"] == "report":
            histories.setdefault(event["id"], {})[event["index"]] = event["metrics"]
    results = load_results("out")
    assert [trial.status for trial in results] == ["completed"] * 3 + ["failed"]
    for trial in results:
        assert trial.history == list(histories[trial.id].values())
        assert trial.score == min(entry["val_loss"] for entry in trial.history)
        assert (trial.checkpoint.name, trial.warnings) == ("best.ckpt", ())
    assert results.baseline.params == {"lr": 0.01}
    assert JOURNAL.read_bytes() == before


def test_a_folder_that_was_ranked_lowest_first_stays_so_until_a_mode_is_given():
    released(end(float))
    assert load_results("out").best_params == {"x": 1}
    for grid in ({"x": [1, 2]}, {"x": [0, 1, 2]}):
        assert simulate(idle(), grid, mode=None).best_params == {"x": min(grid["x"])}
    assert simulate(idle(), GRID, mode="max").best_params == {"x": 2}
    with pytest.raises(ArgumentError, match="mode"):
        _ = simulate(idle(), GRID, mode=None).best


@pytest.mark.parametrize(
    ("facts", "stored"),
    [
        ([report(1, "test", lambda x: 10 - x), end()], [9, 8]),
        ([report(1, "fit 2", lambda x: 10 - x), end()], [9, 8]),
        ([end(lambda x: 10.5 - x)], [9.5, 8.5]),
    ],
    ids=["test set", "folds", "returned"],
)
def test_a_doubtful_score_is_kept_but_nothing_is_built_on_it(facts, stored):
    options = {"monitor": "acc", "mode": "max"}
    released(report(0, "fit 1", float), *facts, **options)
    for results in (load_results("out"), simulate(idle(), GRID, **options)):
        assert [trial.score for trial in results] == stored
        assert "an earlier release stored" in results.warnings[0]
    for more in ({"grid": {"x": [1, 2, 3]}}, {"grid": GRID, "keep": 1}):
        with pytest.raises(ScoreError, match="score='best'"):
            simulate(idle(), **more, **options)
    assert not simulate(idle(), GRID, score="best", **options).warnings


def test_a_trial_that_lacked_a_mistyped_monitor_is_known_by_its_words():
    error = "The trial neither reported the monitor 'ac' nor returned a number."
    released(report(0, None, float), end(status="failed", error=error), monitor="ac")
    results = simulate(runner := idle(), GRID, monitor="acc", mode="max")
    assert (results.best_params, runner.attempts) == ({"x": 2}, [])
