import pytest
import torch

from lightning_qdaq import FolderError, run_sweep
from tests.processes import Call
from tests.sweeping import TERMINAL, Net, statuses

optuna = pytest.importorskip("optuna")

from optuna.distributions import CategoricalDistribution, FloatDistribution  # noqa: E402

from lightning_qdaq.integrations.optuna import OptunaSearch  # noqa: E402

SPACE = {"x": FloatDistribution(0, 1)}


def search(fn, n_trials, space=SPACE, queued=(), study=None, **options):
    """Return the results, and the study's trials."""

    def main():
        own = optuna.create_study(
            **{"sampler": optuna.samplers.TPESampler(seed=0), **(study or {})}
        )
        for params in queued:
            own.enqueue_trial(params)
        given = {"devices": ["cpu"], "out": "out", "threads": 1, **options}
        return run_sweep(fn, search=OptunaSearch(space, n_trials, own), **given), own.trials

    return Call(main, output=TERMINAL).result()


def test_the_study_is_told_the_mean_over_seeds():
    def fn(trial):
        return trial.params["x"] + trial.params["shift"] + trial.seed

    results, told = search(fn, 3, grid={"shift": 10}, seeds=[0, 2], devices=["cpu", "cpu"])
    assert len(results) == 6
    assert [t.value for t in told] == pytest.approx([t.params["x"] + 11 for t in told])
    assert results.best_params == {"x": min(t.params["x"] for t in told), "shift": 10}


@pytest.mark.parametrize("stored", [False, True])
def test_a_search_resumes_and_counts_earlier_proposals(stored):
    study = {"storage": "sqlite:///db", "study_name": "s", "load_if_exists": True} if stored else {}
    space = SPACE | {"layer": CategoricalDistribution([torch.nn.ReLU] if not stored else ["relu"])}

    def fn(trial):
        return trial.params["x"]

    first, _ = search(fn, 2, space, study=study)
    second, told = search(fn, 4, space, study=study)
    assert list(second[:2]) == list(first)
    assert len({r.id for r in second}) == 4
    assert [t.value for t in told] == [r.score for r in second]


def fit(trial):
    trial.trainer(max_epochs=4, min_epochs=4).fit(Net(trial.params["x"]))


def report(trial):
    for epoch in range(4):
        trial.report(epoch=epoch, val_loss=-trial.params["x"])


@pytest.mark.parametrize(
    ("fn", "slot"), [(fit, "cpu"), (fit, ["cpu", "cpu"]), (report, "cpu"), (report, ["cpu", "cpu"])]
)
def test_the_pruner_stops_a_poor_trial_for_good(fn, slot):
    options = {
        "queued": [{"x": 0.2}, {"x": 0.0}],
        "study": {"pruner": optuna.pruners.MedianPruner(1, n_warmup_steps=1)},
        "devices": [slot],
        "monitor": "val_loss",
        "mode": "min",
    }
    for _ in range(2):
        results, told = search(fn, 2, **options)
        assert statuses(results) == ["completed", "pruned"]
        assert [(len(r.history), r.attempts) for r in results] == [(4, 1), (2, 1)]
        assert [t.state.name for t in told[-2:]] == ["COMPLETE", "PRUNED"]


def test_a_failed_proposal_and_a_repeated_one_are_told_as_such():
    space, queued = {"x": CategoricalDistribution([0, 1])}, [{"x": 0}, {"x": 1}, {"x": 1}]
    results, told = search(lambda t: 1 / t.params["x"], 3, space, queued, on_failure="continue")
    assert statuses(results) == ["failed", "completed"]
    assert [t.value for t in told] == [None, 1, 1]


def test_a_space_that_no_longer_holds_the_folders_proposals_is_refused():
    search(lambda trial: 0, 1)
    with pytest.raises(FolderError, match="not in this search's space"):
        search(lambda trial: 0, 2, {"x": FloatDistribution(5, 6)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OptunaSearch({"x": [1, 2]}, 3), "distribution"),
        (lambda: OptunaSearch(SPACE, 0), "n_trials"),
        (lambda: search(print, 1, mode="max"), "direction='maximize'"),
        (lambda: search(print, 1, grid={"y": [1, 2]}), "only constants"),
        (lambda: search(print, 1, grid={"x": 1}), "both grid and search"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
