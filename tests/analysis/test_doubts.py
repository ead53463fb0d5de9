import math

import pytest

from lightning_qdaq.outcomes import DoubtKind
from tests.analysis.markup import Page
from tests.analysis.samples import epochs, results, scored, trial

CURVE = [0.31, 0.52, 0.64, 0.7, 0.73, 0.74]


def run(x, seed, curve=CURVE, **last):
    history = epochs("acc", curve)
    history[-1] |= last
    return trial({"x": x}, seed, max(curve), history=history)


def test_equal_doubts_are_told_once_wherever_the_results_are_shown():
    doubted = (trial({"x": x}, 0, x, warnings=("Use <stages>.",)) for x in range(5))
    sweep = results(*doubted, trial({"x": 9}, 0, 9))
    text = "5 trials (x=0 seed=0; x=1 seed=0; x=2 seed=0 and 2 more): Use <stages>."
    assert sweep.warnings == sweep.to_dict()["warnings"] == [text]
    assert str(sweep.summary()).endswith(f"\nWarning: {text}")
    assert f"Warning: {text}" in Page(sweep.summary()._repr_html_()).text
    assert text in Page(sweep.save_html("report.html").read_text(encoding="utf-8")).text


def test_identical_runs_are_found_among_sound_ones_though_their_timings_differ():
    sound = [run("sound", seed, [*CURVE, 0.8 + seed / 100]) for seed in range(3)]
    fixed = [run("fixed", seed, epoch_seconds=seed) for seed in range(2)]
    (warning,) = results(*sound, *fixed, mode="max").warnings
    assert "identical runs in 2 trials (x=fixed seed=0; x=fixed seed=1)" in warning
    assert "seed_everything" in warning


@pytest.mark.parametrize("scores", [{"a": [0.5] * 3}, {"a": [0.5] * 2, "b": [1.0] * 2}])
def test_a_function_that_ignores_its_seed_may_simply_be_deterministic(scores):
    (warning,) = scored(scores).warnings
    assert "identical results" in warning
    assert "If the function is deterministic, one seed is enough" in warning


@pytest.mark.parametrize(
    "sweep",
    [
        scored({"a": [0.8125, 0.8125]}),
        scored({"a": [0.81, 0.81, 0.81], "b": [0.7, 0.72, 0.7]}),
        results(run("a", 0, loss=0.41), run("a", 1, loss=0.42)),
        results(*(run("dead", s, [0.1] * 9) for s in (0, 1)), run("a", 0), run("a", 1, [0.6])),
        scored({"a": [1.0], "b": [1.0]}),
        scored({"a": [1.0, 2.0, 3.0], "b": [0.1, 0.2]}, dropped=["b"], mode="max"),
        scored({"a": [1.0, "running"], "b": [2.0, 3.0, "pending"]}),
        scored({"a": ["pending"]}),
    ],
    ids=["tie", "ties", "other loss", "dead", "one seed", "dropped", "under way", "pending"],
)
def test_chance_and_the_ordinary_course_of_a_sweep_cast_no_doubt(sweep):
    assert sweep.warnings == []


def test_a_trial_that_saw_its_seed_replaced_is_not_echoed():
    doubt = {"warnings": ("They are one run.",), "doubts": (DoubtKind.SAME_RANDOM_STATE,)}
    assert len(results(*(trial({}, s, 1.0, **doubt) for s in range(3))).warnings) == 1


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        (results(trial({"x": 1}, metrics={"epoch": 1, "acc": 1})), "a number. They reported: acc."),
        (scored({"a": [math.nan], "b": [math.inf]}), "No trial has a finite score"),
        (scored({"a": [1.0], "b": [None]}), "1 trial (x=b seed=0) completed without a score"),
        (scored({"a": [1.0], "b": [2.0, 3.0], "c": [4.0]}), "luck: x=a, with 1 against 2. Run"),
        (scored({"a": [2.0, 3.0], "b": [1.0]}, ["b"]), "better mean than the first row: x=b."),
        (results(trial({"x": 1}, 0, 1.0, stale=True)), "(x=1 seed=0) ran with other code"),
    ],
)
def test_what_only_the_whole_shows(sweep, words):
    (warning,) = sweep.warnings
    assert words in warning
