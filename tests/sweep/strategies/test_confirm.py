"""``confirm``, through the scheduler and a real folder."""

import pytest

from lightning_qdaq import FolderError
from tests.sweep.strategies.tables import Sweep, failing_once, noisy

GRID = {"x": [4, 0, 9]}
NEW = [1_000_000, 1_000_001]


def confirmed(sweep):
    return sorted((trial.params["x"], trial.seed) for trial in sweep.results.confirmation)


@pytest.mark.parametrize("race", [False, True])
def test_the_winner_and_the_baseline_run_on_new_seeds_that_never_count(race):
    def outcome(x, seed):
        return noisy(x, seed) + 100 * (x == 0 and seed in NEW)

    options = {"seeds": range(3), "race": race, "baseline": {"x": 9}, "confirm": 2}
    sweep = Sweep(outcome, GRID, **options)
    assert confirmed(sweep) == sorted(sweep.ran[-4:]) == [(x, s) for x in (0, 9) for s in NEW]
    assert (sweep.results.best_params, sweep.rows[0].n) == ({"x": 0}, 3)
    assert sweep.results.confirmation.compare().difference == pytest.approx(91, abs=0.3)
    again = Sweep(outcome, GRID, resume=True, **options)
    assert (again.ran, again.agenda.remaining) == ([], 0)


@pytest.mark.parametrize("baseline", [None, {"x": 0}])
def test_with_no_other_baseline_the_winner_runs_alone(baseline):
    assert confirmed(Sweep(noisy, GRID, baseline=baseline, confirm=2)) == [(0, s) for s in NEW]


def test_only_the_baseline_runs_ahead_of_the_ranking():
    options = {"baseline": {"x": 9}, "confirm": 2, "slots": 3}
    sweep = Sweep(noisy, GRID, ticks=lambda a: 20 * (a.params["x"] == 0), **options)
    starts = {(a.params["x"], a.seed): a.start for a in sweep.runner.attempts}
    assert starts[9, NEW[1]] < 20 < starts[0, NEW[0]]


@pytest.mark.parametrize("stop_after", [2, 4, 6])
def test_an_interrupted_sweep_confirms_the_same(stop_after):
    options = {"baseline": {"x": 9}, "confirm": 2}
    Sweep(noisy, GRID, stop_after=stop_after, **options)
    sweep = Sweep(noisy, GRID, resume=True, **options)
    assert confirmed(sweep) == [(x, s) for x in (0, 9) for s in NEW]
    assert {trial.status for trial in sweep.results.confirmation} == {"completed"}


def test_a_new_winner_is_confirmed_too():
    sweep = Sweep(failing_once(0, 0), GRID, confirm=2, requests={4: "retry x=0"})
    assert (4, NEW[0]) in sweep.ran
    assert sweep.ran[-2:] == [(0, s) for s in NEW]


def test_nothing_is_confirmed_if_nothing_completed():
    assert len(Sweep(lambda x, seed: None, GRID, baseline={"x": 9}, confirm=2).ran) == 3


def test_a_seed_either_ranks_or_confirms():
    sweep = Sweep(noisy, GRID, seeds=NEW[:1], confirm=1)
    assert confirmed(sweep) == [(0, NEW[1])]
    with pytest.raises(FolderError, match="seed 1000001 has confirmed a winner"):
        Sweep(noisy, GRID, seeds=NEW, resume=True)


def test_under_over_every_fold_is_confirmed():
    grid = GRID | {"fold": [0, 1]}
    sweep = Sweep(lambda x, fold, seed: x, grid, over="fold", baseline={"x": 5}, confirm=1)
    assert confirmed(sweep) == [(0, NEW[0])] * 2 + [(5, NEW[0])] * 2


def test_a_baseline_that_was_not_confirmed_is_warned_of():
    assert not Sweep(noisy, GRID, baseline={"x": 9}, confirm=2).results.warnings
    (warning,) = Sweep(noisy, GRID, baseline={"x": 4}, resume=True).results.warnings
    assert "baseline did not run on the new seeds" in warning
