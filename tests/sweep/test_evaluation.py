"""``results.evaluate``, with real processes."""

import sys
import warnings
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError, Command, SweepError, load_results
from tests.analysis import samples
from tests.processes import in_process
from tests.sweeping import Net, die, sweep, train

ON_CPU = {"devices": ["cpu", "cpu"], "threads": 1, "progress": False}
RANKING = {"monitor": "acc", "mode": "max", "progress": False}


def saving(trial):
    """Saves its own parameter as its weights, unless that is 0."""
    if trial.params["x"]:
        (trial.dir / "checkpoints").mkdir()
        (trial.dir / "checkpoints/best.ckpt").write_text(str(trial.params["x"]))
    return {"acc": trial.params["x"] + trial.seed % 7 / 100}


def probe(trial):
    with open("calls.txt", "a") as calls:
        print(trial.params["x"], file=calls)
    weights = int(trial.checkpoint.read_text())
    if Path(f"crash-{weights}").exists():
        die()
    return {"ood": -weights, "acc": -1.0}


def evaluate(fn, **options):
    """Return the new results, the warnings, and the ``x`` of each call of ``probe``."""

    def call():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = load_results("out").evaluate(fn, **ON_CPU, **options)
        return results, " ".join(str(each.message) for each in caught)

    Path("calls.txt").write_text("")
    results, said = in_process(call)
    return results, said, sorted(map(int, Path("calls.txt").read_text().split()))


def column(results, name):
    return [trial.metrics.get(name) for trial in results]


def test_it_adds_metrics_and_runs_again_only_what_is_missing_or_has_changed():
    before = sweep(saving, {"x": [0, 1, 2]}, confirm=1, **RANKING)
    Path("crash-1").touch()
    with pytest.raises(SweepError, match="In the evaluation probe, 1 of 3") as failure:
        evaluate(probe)
    assert column(failure.value.results, "ood") == [None, None, -2]

    Path("crash-1").unlink()
    results, said, calls = evaluate(probe)
    assert calls == [1]
    assert "1 trial (x=0 seed=0)" in said
    assert "the new ones are: probe.acc." in said
    for seen in (results, load_results("out")):
        assert column(seen, "ood") == [None, -1, -2]
        assert column(seen.confirmation, "ood") == [-2]
        assert column(seen, "probe.acc") == [None, -1, -1]
        assert column(seen, "acc") == [trial.score for trial in seen] == column(before, "acc")
        assert [trial.status for trial in seen] == ["completed"] * 3
        assert "(x=0 seed=0) had no checkpoint to evaluate" in " ".join(seen.warnings)

    results[1].checkpoint.write_text("11")
    results[2].checkpoint.unlink()
    results, _, calls = evaluate(probe)
    assert (calls, column(results, "ood")) == ([1], [None, -11, -2])


def test_other_code_replaces_its_own_metrics_and_training_again_makes_them_lapse():
    sweep(saving, {"x": [1]}, **RANKING)
    evaluate(lambda trial: {"a": 1})
    evaluate(lambda trial: {"b": 2})
    results, _, _ = evaluate(lambda trial: {"b": 3})
    assert results[0].metrics == {"acc": 1, "a": 1, "b": 3}

    again = sweep(lambda trial: saving(trial), {"x": [1]}, on_change="rerun", **RANKING)
    assert again[0].metrics == load_results("out")[0].metrics == {"acc": 1}


def test_a_trainer_and_a_program_are_given_the_scored_checkpoint():
    def test(trial):
        trial.trainer(logger=False).test(Net(), ckpt_path=trial.checkpoint)

    sweep(train, {"lr": [0.1]}, monitor="val_loss", progress=False)
    (trial,), _, _ = evaluate(test)
    assert trial.metrics["test_loss"] == pytest.approx(trial.score)
    assert trial.evaluated == ("test_loss",)

    code = "import os, sys; print('size', os.path.getsize(sys.argv[1]))"
    program = Command([sys.executable, "-c", code, "{checkpoint}"], scrape={"size": r"size (\d+)"})
    (trial,), _, _ = evaluate(program)
    assert trial.metrics["size"] == trial.checkpoint.stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": [1]}, "evaluate has no option 'seeds'"),
        ({"name": "../x"}, "name must be"),
        ({"retries": -1}, "retries must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        samples.results().evaluate(probe, **options)


def test_a_users_own_folder_of_evaluations_is_left_alone():
    folder = samples.Folder("out").seeds(1, 0.5)
    (folder.path / "evaluations/mine").mkdir(parents=True)
    (folder.path / "evaluations/mine/journal.jsonl").write_text('{"my": "notes"}\n')
    assert load_results("out")[0].metrics == {"acc": 0.5}
