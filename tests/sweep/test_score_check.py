"""A sweep names the right winner, or stops and says what it needs to know."""

import math
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError, QdaqError, ScoreError, load_results
from lightning_qdaq.cli.main import main
from lightning_qdaq.outcomes import DoubtKind
from lightning_qdaq.store.events import Doubt, Outcome, Report, Reseeded
from tests.sweep.fakes import FakeRunner, simulate

ACC = {"monitor": "acc", "mode": "max"}
FOLDS = {"steady": [0.75, 0.75, 0.75], "erratic": [0.25, 0.875, 0.5], "poor": [0.1, 0.1, 0.6]}


def folds(attempt):
    for fold, accuracy in enumerate(FOLDS[attempt.params["x"]]):
        yield Report(fold, {"epoch": 0, "acc": accuracy}, source=f"fit {fold + 1}")
    return Outcome("completed")


def returning(attempt):
    yield Report(0, {"acc": attempt.params["x"], "loss": 3 - attempt.params["x"]})
    return Outcome("completed", 3 - attempt.params["x"])


def winners(folder="out", **options):
    return [row.params["x"] for row in load_results(folder, **options).summary()]


def test_without_a_mode_trials_are_listed_in_order_and_none_wins():
    results = simulate(FakeRunner(returning), {"x": [1, 2, 0]}, mode=None)
    assert ([trial.score for trial in results], winners()) == ([2, 1, 3], [1, 2, 0])
    assert "Not ranked: pass mode" in str(results.summary())
    assert not any(row.leads or row.tied for row in results.summary())
    for ask in (lambda: results.best, lambda: results.best_params, results.compare):
        with pytest.raises(ArgumentError, match="mode='min' or mode='max'"):
            ask()
    assert load_results("out", mode="min").best_params == {"x": 2}
    again = simulate(runner := FakeRunner(returning), {"x": [1, 2, 0]}, mode="max")
    assert (again.best_params, runner.attempts) == ({"x": 0}, [])


@pytest.mark.parametrize("option", [{"race": True}, {"confirm": 1}, {"keep": 1}])
def test_an_option_that_needs_a_winner_needs_a_mode(option):
    with pytest.raises(ArgumentError, match=f"{next(iter(option))} needs mode="):
        simulate(FakeRunner(returning), {"x": [1, 2]}, seeds=[0, 1], mode=None, **option)
    assert not Path("out").exists()


@pytest.mark.parametrize("options", [{}, {"race": True, "confirm": 1, "on_failure": "continue"}])
def test_folds_stop_the_sweep_at_the_first_trial_and_the_answer_trains_nothing_again(options):
    options = {"grid": {"x": list(FOLDS)}, "seeds": [0, 1], **ACC, **options}
    for expected in (1, 0):  # The same call again is refused at once.
        with pytest.raises(ScoreError, match="score='mean'") as stop:
            simulate(runner := FakeRunner(folds), **options)
        assert len(runner.attempts) == expected
    for results in (stop.value.results, load_results("out")):
        assert not any(row.dropped for row in results.summary())
        with pytest.raises(ArgumentError, match=r"no winner yet.*score='mean'"):
            _ = results.best_params

    results = simulate(runner := FakeRunner(folds), score="mean", **options)
    assert results.best_params == {"x": "steady"}
    assert ("steady", 0) not in [(attempt.params["x"], attempt.seed) for attempt in runner.attempts]


def test_a_folder_can_be_scored_in_each_way(capsys):
    simulate(FakeRunner(folds), {"x": list(FOLDS)}, score="mean", **ACC)
    assert winners() == winners(score=2) == ["steady", "erratic", "poor"]
    assert winners(score="best") == ["erratic", "steady", "poor"]
    assert winners(score="last") == ["steady", "poor", "erratic"]
    assert load_results("out", score=2).summary("acc")[1].mean == (0.875 + 0.5) / 2
    assert main(["status", "out", "--score", "2"]) == 0
    assert "the mean of its last 2 values of acc" in capsys.readouterr().out


def test_a_row_that_a_race_dropped_may_lead_by_another_measure():
    results = simulate(FakeRunner(returning), {"x": [0, 1, 2]}, seeds=range(6), race=True)
    assert results.summary()[-1].dropped
    assert load_results("out", mode="max").best_params == {"x": 0}


def test_a_returned_loss_does_not_take_the_mode_of_the_monitor():
    grid = {"x": [1.5, 0.1, 0.9]}  # For the first, the two happen to be equal.
    runner = FakeRunner(returning, slots=["cpu"] * 2)
    with pytest.raises(ScoreError, match="no value of the monitor 'acc'") as stop:
        simulate(runner, grid, **ACC)
    assert all(trial.score is None for trial in stop.value.results)
    assert "interrupted" not in [trial.status for trial in stop.value.results]
    assert simulate(FakeRunner(returning), grid, score="best", **ACC).best.score == 1.5
    assert load_results("out", score="returned", mode="min").best.score == 1.5


def test_the_summary_says_when_the_last_value_would_change_the_winner():
    curves = {"lucky": [0.2, 0.9, 0.3], "sound": [0.5, 0.7, 0.8], "poor": [0.1, 0.2, 0.1]}

    def script(attempt):
        yield from (Report(i, {"acc": acc}) for i, acc in enumerate(curves[attempt.params["x"]]))
        return Outcome("completed")

    results = simulate(FakeRunner(script), {"x": list(curves)}, **ACC)
    assert "With score='last', x=sound would win." in str(results.summary())
    assert "would win" not in str(results[1:].summary())
    assert load_results("out", score="last").best_params == {"x": "sound"}


@pytest.mark.parametrize("score", [math.nan, math.inf, None])
def test_with_no_finite_score_there_is_no_winner(score):
    def script(attempt):
        yield
        return Outcome("completed", score)

    results = simulate(FakeRunner(script), {"x": [1, 2]}, seeds=[0, 1], confirm=1)
    assert not results.confirmation
    with pytest.raises(QdaqError, match="There is no winner"):
        _ = results.best_params


def seeded(*, is_sure=True, spread=0.0):
    def script(attempt):
        yield Reseeded(42, f"state {attempt.params['x']}", is_sure)
        return Outcome("completed", attempt.params["x"] + spread * attempt.seed)

    return FakeRunner(script)


@pytest.mark.parametrize(
    ("how", "trials"), [({"spread": 0.1}, 2), ({"is_sure": False, "spread": 1e-4}, 3)]
)
def test_seeds_from_one_random_state_stop_the_sweep_and_count_as_one(how, trials):
    runner = seeded(**how)
    for _ in range(2):
        with pytest.raises(ScoreError, match=r"sets the seed 42.*on_change='rerun'"):
            simulate(runner, {"x": [1, 2]}, seeds=range(3))
        assert len(runner.attempts) == trials
    assert load_results("out").summary()[0].n == 1
    assert simulate(runner, {"x": [1, 2]}, seeds=[0]).best_params == {"x": 1}


def test_a_shared_state_is_no_fault_if_results_differ_although_some_tie():
    accuracies = {1: [0.9, 0.9, 0.92, 0.9], 2: [0.8, 0.8, 0.8, 0.8]}

    def script(attempt):
        yield Reseeded(0, "shared weights", is_sure=False)
        return Outcome("completed", accuracies[attempt.params["x"]][attempt.seed])

    results = simulate(FakeRunner(script), {"x": [1, 2]}, seeds=range(4))
    assert ([row.n for row in results.summary()], results.warnings) == ([4, 4], [])


@pytest.mark.parametrize("race", [False, True])
def test_runs_with_the_same_whole_curve_are_one_seed(race):
    def script(attempt):
        for index in range(4):
            accuracy = attempt.params["x"] - 0.1 / (index + 1)
            yield Report(index, {"sentiment_acc": accuracy, "epoch_time": attempt.seed})
        return Outcome("completed")

    options = {"monitor": "sentiment_acc", "mode": "max", "race": race}
    results = simulate(FakeRunner(script), {"x": [0.8, 0.81]}, seeds=range(4), **options)
    assert [(row.n, row.dropped) for row in results.summary()] == [(1, None)] * 2
    assert math.isnan(results.compare().p)
    assert any("count as one seed" in warning for warning in results.warnings)


def test_an_unsound_run_has_no_score():
    def script(attempt):
        if attempt.params["x"] == 2:
            yield Doubt("It mixes two runs.", DoubtKind.UNSOUND)
        return Outcome("completed", attempt.params["x"])

    results = simulate(FakeRunner(script), {"x": [1, 2]}, mode="max")
    assert (results.best_params, results[1].score) == ({"x": 1}, None)
