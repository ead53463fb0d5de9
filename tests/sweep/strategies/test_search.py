"""Searches with ``race``, ``prune`` and the rest, through the scheduler and a real folder."""

import pytest

from lightning_qdaq import ArgumentError, FolderError
from tests.sweep.strategies.tables import Sweep, falling, noisy

optuna = pytest.importorskip("optuna")

from optuna.distributions import IntDistribution  # noqa: E402

from lightning_qdaq.integrations.optuna import OptunaSearch  # noqa: E402

XS = [3, 0, 6, 9, 12, 0, 15]
CURVES = {"monitor": "loss", "mode": "min"}


def search(xs=XS, pruner=None):
    study = optuna.create_study(pruner=pruner or optuna.pruners.NopPruner())
    for x in xs:
        study.enqueue_trial({"x": x})
    return OptunaSearch({"x": IntDistribution(0, 20)}, len(xs), study)


def told(sweep):
    return [(t.state.name, t.value) for t in sweep.plan.options.search.study.trials]


@pytest.mark.parametrize("slots", [1, 4])
def test_a_race_tells_the_study_the_first_seed_and_then_spends_the_rest(slots):
    options = {"seeds": range(5), "race": True, "baseline": {"x": 30}, "confirm": 1}
    sweep = Sweep(noisy, search=search(), slots=slots, **options)
    assert told(sweep) == [("COMPLETE", noisy(x, 0)) for x in XS]
    assert sweep.dropped.keys() == {3, 6, 9, 12, 15}
    assert (sweep.seeds[0], sweep.seeds[30], sweep.seeds[15]) == (6, 6, 1)
    again = Sweep(noisy, search=search(), resume=True, **options)
    assert (again.ran, again.dropped) == ([], sweep.dropped)


@pytest.mark.parametrize("race", [False, True])
def test_prune_works_with_several_seeds(race):
    given = search([3, 0, 2, 1, 6, 9, 12, 0, 15])
    sweep = Sweep(falling, search=given, seeds=range(3), prune=True, race=race, **CURVES)
    assert [state for state, _ in told(sweep)].count("PRUNED") >= 4
    assert [sweep.seeds[x] for x in (0, 6, 9, 12, 15)] == [3, 1, 1, 1, 1]


def test_the_studys_own_pruner_sees_the_first_seed_under_prune_and_spares_the_baseline():
    given = search([0, 9, 12], optuna.pruners.ThresholdPruner(upper=5))
    sweep = Sweep(falling, search=given, seeds=[0, 1], prune=True, baseline={"x": 12}, **CURVES)
    assert sweep.seeds == {0: 2, 9: 1, 12: 2}
    assert [len(t.history) for t in sweep.results if t.status == "pruned"] == [1]


def test_the_study_is_told_the_mean_over_folds():
    def outcome(x, fold, shift, seed):
        return x + fold + shift

    sweep = Sweep(outcome, {"fold": [0, 2], "shift": 10}, search=search([3, 0]), over="fold")
    assert told(sweep) == [("COMPLETE", 14), ("COMPLETE", 11)]
    assert sweep.rows[0].params == {"x": 0, "shift": 10}


def test_a_search_outlasts_a_cancelled_trial_and_one_that_runs_again():
    requests = {1: "cancel seed=1", 4: "retry x=3"}
    sweep = Sweep(noisy, search=search([3, 0]), seeds=[0, 1], requests=requests, ticks=lambda a: 2)
    assert [state for state, _ in told(sweep)] == ["FAIL", "COMPLETE"]
    assert sorted(sweep.ran) == [(0, 0), (0, 1), (3, 0), (3, 1)]


def test_a_long_history_is_shown_to_the_study_ever_more_thinly():
    sweep = Sweep(lambda x, seed: [1.0] * 4096, search=search([0]), **CURVES)
    (trial,) = sweep.plan.options.search.study.trials
    assert list(trial.intermediate_values) == [
        *range(1024),
        *range(1024, 2048, 2),
        *range(2048, 4096, 4),
    ]


def conditional(trial):
    kind = trial.suggest_categorical("kind", ["sgd", "adam"])
    params = {"kind": {"sgd": int, "adam": float}[kind], "x": 2 ** trial.suggest_int("n", 0, 30)}
    return params | ({"momentum": trial.suggest_float("m", 0, 1)} if kind == "sgd" else {})


def by_x(x, seed, **others):
    return float(x)


def test_a_function_as_the_space_gives_conditional_parameters_and_resumes():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    first = Sweep(by_x, search=OptunaSearch(conditional, 6, study))
    shapes = {(a.params["kind"], "momentum" in a.params) for a in first.runner.attempts}
    assert shapes == {(int, True), (float, False)}

    resumed = Sweep(by_x, search=OptunaSearch(conditional, 6), resume=True)
    restored = resumed.plan.options.search.study.trials
    assert resumed.ran == []
    assert [(t.params, t.distributions, t.value) for t in restored] == [
        (t.params, t.distributions, t.value) for t in study.trials
    ]
    for other in (
        lambda t: {"x": t.suggest_int("n", 0, 30)},
        lambda t: {"x": t.suggest_int("k", 0, 1)},
    ):
        with pytest.raises(FolderError, match="not in this search's space"):
            Sweep(by_x, search=OptunaSearch(other, 6), resume=True)


@pytest.mark.parametrize(
    ("space", "grid", "message"),
    [
        (lambda trial: None, None, "must return the parameters"),
        (lambda trial: {"x": object()}, None, "no identity"),
        (lambda trial: {"x": 1}, {"x": 2}, "both grid and search"),
        (lambda: None, None, "must take one argument"),
    ],
)
def test_a_bad_function_is_refused_before_any_trial(space, grid, message):
    with pytest.raises(ArgumentError, match=message):
        Sweep(pytest.fail, grid, search=OptunaSearch(space, 2))


@pytest.mark.parametrize(("mistake", "error"), [(list, ArgumentError), ([].pop, IndexError)])
def test_the_trials_under_way_end_before_a_later_proposals_error_is_raised(mistake, error):
    def space(trial):
        return {"x": trial.suggest_float("x", 0, 1)}

    broken = OptunaSearch(lambda t: mistake() if t.number == 2 else space(t), 4)
    options = {"seeds": [0, 1], "slots": 5, "ticks": lambda attempt: 3}
    with pytest.raises(error):
        Sweep(by_x, search=broken, **options)
    assert [t.state.name for t in broken.study.trials] == ["COMPLETE", "COMPLETE", "FAIL"]
    mended = Sweep(by_x, search=OptunaSearch(space, 4), resume=True, **options)
    assert (mended.agenda.kept, len(mended.ran)) == (4, 4)
