"""``prune``, through the scheduler and a real folder."""

import math

import pytest

from lightning_qdaq.objective import Objective
from lightning_qdaq.store.events import Definition, Report, Resumed, Start
from lightning_qdaq.store.record import Record
from lightning_qdaq.sweep.strategies.pruning import TrialCurve
from tests.sweep.strategies.tables import Sweep, falling

GRID = {"x": [39, 36, 33, 30, 27, 24, 21, 18, 15, 12, 9, 6, 3, 0]}
PRUNE = {"prune": True, "monitor": "loss", "mode": "min", "seeds": [5, 6, 7]}


def pruned(sweep):
    return {trial.params["x"] for trial in sweep.results if trial.status == "pruned"}


@pytest.mark.parametrize("more", [{}, {"race": True}, {"slots": 3}, {"race": True, "slots": 3}])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_poor_first_seed_ends_early_and_is_the_only_one(more, sign):
    options = PRUNE | more | {"mode": "min" if sign == 1 else "max"}
    sweep = Sweep(lambda x, seed: [sign * v for v in falling(x, seed)], GRID, **options)
    assert len(pruned(sweep)) >= 3
    for trial in sweep.results:
        if trial.status == "pruned":
            assert (trial.seed, sweep.seeds[trial.params["x"]]) == (5, 1)
            assert (
                f"far behind after {len(trial.history)} reports" in sweep.dropped[trial.params["x"]]
            )
    assert (sweep.results.best_params, sweep.seeds[0]) == ({"x": 0}, 3)
    if "race" not in more:
        assert {sweep.seeds[x] for x in GRID["x"] if x not in pruned(sweep)} == {3}
    assert sweep.agenda.savings().endswith(f"and ended {len(pruned(sweep))} trials early.")


def test_a_curve_of_nan_is_behind_all_others():
    def outcome(x, seed):
        return [math.nan] * 9 if x == 9 else falling(0, 0)

    assert pruned(Sweep(outcome, GRID, **PRUNE)) == {9}


@pytest.mark.parametrize("slots", [1, 3])
def test_a_paused_row_comes_back_when_the_finished_ones_show_that_early_places_mislead(slots):
    def outcome(x, seed):  # Higher rates trail until the schedule decays.
        return [-x + 4 * x * (1 + math.cos(math.pi * e / 20)) + seed / 100 for e in range(1, 21)]

    sweep = Sweep(outcome, {"x": range(12)}, slots=slots, **PRUNE)
    assert any(attempt.pruned for attempt in sweep.runner.attempts)
    assert (sweep.results.best_params, sweep.rows[0].n) == ({"x": 11}, 3)
    assert sweep.dropped.keys() == pruned(sweep)


def test_a_curve_that_still_gains_fast_goes_on_from_the_last_place():
    def outcome(x, seed):
        return (
            [90 - 40 * math.log(e + 1) for e in range(20)]
            if x == 30
            else falling(x, seed, length=20)
        )

    assert Sweep(outcome, GRID, **PRUNE).results.best_params == {"x": 30}


def test_the_verdict_names_the_pruned_rows_as_an_assumption():
    sweep = Sweep(falling, GRID, **PRUNE)
    assert f"no late bloomer among the {len(pruned(sweep))} that" in str(sweep.results.verdict)


def test_curves_that_end_in_failure_are_no_measure():
    sweep = Sweep(lambda x, seed: [-99] * 5 + [None] if x < 34 else falling(x, seed), GRID, **PRUNE)
    assert (pruned(sweep), sweep.seeds[36], sweep.seeds[39]) == (set(), 3, 3)


@pytest.mark.parametrize("stop_after", [1, 4, 7, 10])
def test_an_interruption_changes_no_verdict_on_one_slot(stop_after):
    whole = Sweep(falling, GRID, race=True, **PRUNE)
    Sweep(falling, GRID, race=True, stop_after=stop_after, **PRUNE)
    assert Sweep(falling, GRID, race=True, resume=True, **PRUNE).dropped == whole.dropped


def test_a_verdict_holds_until_the_row_is_the_baseline_or_a_call_does_not_prune():
    first = Sweep(falling, GRID, **PRUNE)
    assert Sweep(falling, GRID, resume=True, **PRUNE).ran == []
    x = max(pruned(first))
    compared = Sweep(falling, GRID, resume=True, baseline={"x": x}, **PRUNE)
    assert (compared.seeds, pruned(compared)) == ({x: 3}, pruned(first) - {x})
    rest = Sweep(falling, GRID, resume=True, **PRUNE | {"prune": False})
    assert [trial.status for trial in rest.results] == ["completed"] * 42


def test_under_over_the_first_fold_decides():
    grid = GRID | {"fold": [0, 1]}
    sweep = Sweep(lambda x, fold, seed: falling(x - 99 * fold, seed), grid, over="fold", **PRUNE)
    assert pruned(sweep) == pruned(Sweep(falling, GRID, **PRUNE))
    assert all(sweep.seeds[x] == (1 if x in pruned(sweep) else 6) for x in GRID["x"])


def test_with_more_slots_than_rows_the_other_seeds_do_not_wait():
    sweep = Sweep(falling, {"x": [0, 1]}, slots=6, **PRUNE)
    assert [attempt.start for attempt in sweep.runner.attempts] == [0] * 6


def test_a_row_that_is_cancelled_does_not_start():
    sweep = Sweep(falling, GRID, requests={1: "cancel x=0"}, **PRUNE)
    assert (sweep.seeds[0], sweep.results.best_params) == (0, {"x": 3})


class Counted(dict):
    reads = 0

    def get(self, key):
        Counted.reads += 1
        return super().get(key)


def test_a_curve_reads_only_what_is_new_and_follows_a_history_that_is_rewritten():
    record, curve = (
        Record(Definition("id", "c", "", 0, {}, "", None)),
        TrialCurve(Objective("loss", "min")),
    )

    def apply(*facts):
        for fact in facts:
            record.apply(fact, 0, 0)
        curve.update(record)
        return curve.best

    apply(Start(["cpu"], 0, False))
    for index in range(500):
        apply(Report(index, Counted(loss=1000 - index)))
    assert Counted.reads <= 2 * 500
    assert apply(Report(499, {"loss": 7}))[-2:] == [502, 7]
    again = Start(["cpu"], 0, True), Resumed(1), Report(1, {"other": 0}), Report(2, {"loss": 2000})
    assert (apply(*again), curve.values) == ([1000, 1000], [1000, 2000])
