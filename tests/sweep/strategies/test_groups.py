"""Sweeps with ``by``, through the scheduler and a real folder."""

import random
from collections import Counter

import pytest

from lightning_qdaq import ArgumentError, load_results
from lightning_qdaq.cli.main import main
from lightning_qdaq.options import Options
from lightning_qdaq.sweep.planning.plan import fair_shares, make_plan
from tests.sweep.strategies.tables import Sweep

GRID = {"method": ["sgd", "adam"], "data": ["easy", "hard"], "x": [0, 1, 2, 3]}
BY = ["method", "data"]
BEST = {("sgd", "easy"): 0, ("sgd", "hard"): 1, ("adam", "easy"): 2, ("adam", "hard"): 3}
CURVES = {"monitor": "loss", "mode": "min"}


def loss(method, data, x, seed):
    """Every row of the hard data is far behind every row of the easy."""
    noise = random.Random(f"{method} {data} {x} {seed}").gauss(0, 0.05)
    return 100 * (data == "hard") + abs(x - BEST[method, data]) + noise


def curve(method, data, x, seed):
    return [loss(method, data, x, seed) + 0.1 / (step + 1) for step in range(20)]


def group(params):
    return params["method"], params["data"]


def winners(results):
    return {group(row.params): row.params["x"] for row in results.winners}


def trials_per_group(sweep):
    return Counter(group(attempt.params) for attempt in sweep.runner.attempts)


def test_a_grid_keeps_its_order_while_its_groups_take_turns():
    sweep = Sweep(loss, GRID, by="data", seeds=[0, 1])
    assert [t.id for t in sweep.results] == [t.id for t in sweep.plan.trials]
    assert [a.params["data"] for a in sweep.runner.attempts[:4]] == ["easy", "hard"] * 2


@pytest.mark.parametrize("prune", [False, True])
def test_each_group_is_decided_as_a_sweep_of_its_own_would_be(prune):
    options = {"seeds": range(5), "race": True, "prune": prune, "confirm": 2, **CURVES}
    study = Sweep(curve, GRID, by=BY, **options).results
    assert winners(study) == BEST
    for method, data in BEST:
        alone = Sweep(curve, {**GRID, "method": method, "data": data}, **options).results
        part = study.where(method=method, data=data)
        assert {t.id: t.status for t in part} == {t.id: t.status for t in alone}
        assert [t.id for t in part.confirmation] == [t.id for t in alone.confirmation]
        assert str(part.verdict) == str(alone.verdict)


@pytest.mark.parametrize(("slots", "stop_after"), [(1, 7), (3, 21), (5, 30)])
def test_neither_slots_nor_an_interruption_change_a_study(slots, stop_after):
    options = {"by": BY, "seeds": range(5), "race": True, "confirm": 2, "slots": slots}
    Sweep(loss, GRID, stop_after=stop_after, **options)
    results = Sweep(loss, GRID, resume=True, **options).results
    assert winners(results) == BEST
    assert Counter(t.params["x"] for t in results.confirmation) == dict.fromkeys(range(4), 2)
    assert not Sweep(loss, GRID, resume=True, **options).runner.attempts


@pytest.mark.parametrize("race", [False, True])
def test_a_study_that_is_stopped_has_tuned_its_groups_alike(race):
    sweep = Sweep(loss, GRID, by=BY, seeds=range(5), race=race, stop_after=10)
    assert sorted(trials_per_group(sweep).values()) == [2, 2, 3, 3]


def test_the_groups_share_a_limit_equally_and_a_higher_one_goes_on():
    options = {"by": BY, "seeds": range(5)}
    sweep = Sweep(loss, GRID, max_trials=26, **options)
    assert trials_per_group(sweep) == dict.fromkeys(BEST, 6)
    assert "sgd, hard: x=1; 4 configurations tried in 6 trials" in str(sweep.results.table(*BY))
    again = Sweep(loss, GRID, max_trials=32, resume=True, **options)
    assert trials_per_group(again) == dict.fromkeys(BEST, 2)
    with pytest.raises(ArgumentError, match="less than one trial for each of the 4 groups"):
        Sweep(loss, GRID, max_trials=3, **options)


def test_a_small_group_leaves_its_share_to_the_others():
    assert fair_shares(20, [2, 50, 50]) == [2, 9, 9]
    assert fair_shares(20, [2, 3]) == [2, 3]
    assert len(set(fair_shares(10, [50] * 7))) == 1


def test_the_baseline_holds_in_each_group_that_it_fits():
    baseline = {"method": "sgd", "x": 9}
    results = Sweep(loss, GRID, by=BY, seeds=range(4), race=True, confirm=2, baseline=baseline)
    rows = [row for row in results.rows if row.baseline]
    assert [(group(row.params), row.n) for row in rows] == [(g, 4) for g in list(BEST)[:2]]
    assert len(results.results.confirmation) == 2 * (4 + 2)
    assert results.results.where(data="hard").baseline.params == baseline | {"data": "hard"}
    assert results.results.where(method="adam").baseline is None
    assert not results.results.warnings


@pytest.mark.parametrize("afterwards", [False, True])
def test_cleaning_spares_the_winner_of_each_group(afterwards):
    for trial in Sweep(loss, GRID, by=None if afterwards else BY).results:
        (trial.dir / "checkpoints").mkdir()
        (trial.dir / "checkpoints/best.ckpt").write_text("weights")
    options = ["--by", "method", "--by", "data"] if afterwards else []
    assert main(["clean", "out", "--keep", "1", *options]) == 0
    assert {group(t.params): t.params["x"] for t in load_results("out") if t.checkpoint} == BEST


def test_each_group_may_have_folds_of_its_own():
    grids = [{"data": "a", "fold": [0, 1]}, {"data": "b", "fold": [0, 1, 2]}]
    sweep = Sweep(
        lambda data, fold, x, seed: x + fold + seed / 100,
        grids,
        configs=[{"x": 0}, {"x": 5}],
        by="data",
        over="fold",
        seeds=range(3),
        race=True,
    )
    assert [row.mean for row in sweep.results.winners] == pytest.approx([0.51, 1.01])


def test_each_group_has_a_search_of_its_own_that_resumes():
    optuna = pytest.importorskip("optuna")
    from lightning_qdaq.integrations.optuna import OptunaSearch

    def space(trial):
        low = 10 if trial.user_attrs["method"] == "adam" else 0
        return {"x": trial.suggest_float("x", low, low + 5)}

    def run(count, **options):
        search = OptunaSearch(space, count, optuna.create_study())
        grid = {name: GRID[name] for name in BY}
        return search, Sweep(loss, grid, by=BY, search=search, **options)

    _, first = run(2)
    search, second = run(3, resume=True)
    assert trials_per_group(first) == dict.fromkeys(BEST, 2)
    assert trials_per_group(second) == dict.fromkeys(BEST, 1)
    assert all((t.params["x"] >= 10) == (t.params["method"] == "adam") for t in second.results)
    told = search.groups["method=sgd data=hard"].study.trials
    scores = [t.score for t in second.results.where(method="sgd", data="hard")]
    assert [trial.value for trial in told] == scores


@pytest.mark.parametrize("race", [False, True])
def test_a_folder_can_be_grouped_afterwards_with_a_warning_if_its_race_was_not(race):
    Sweep(loss, GRID, seeds=range(3), race=race)
    results = load_results("out", by=BY)
    assert any("was not grouped by method, data" in text for text in results.warnings) == race
    if race:
        results = Sweep(loss, GRID, seeds=range(3), race=True, by=BY, resume=True).results
    assert (winners(results), results.warnings) == (BEST, [])
    assert load_results("out", by=[]).best_params["data"] == "easy"
    with pytest.raises(ArgumentError, match="by names 'dta', which is no parameter"):
        load_results("out", by="dta")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "dta"}, "by names 'dta', which is no parameter. They are: method, data, x"),
        ({"by": 3}, "by must be a parameter's name"),
        ({"by": "data", "over": "data"}, "both by and over"),
        ({"by": BY, "baseline": {"method": "lion", "x": 0}}, "fits no group"),
        ({"by": "data", "baseline": {"x": 0}}, "In the group data=easy: .* by its method"),
    ],
)
def test_bad_groups_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        make_plan(Options(print, GRID, devices=["cpu"], mode="min", **options))
