"""Which checkpoint and which doubts follow from a trial's events."""

import math

import pytest

from lightning_qdaq.objective import Objective
from lightning_qdaq.outcomes import DoubtKind
from lightning_qdaq.store.events import (
    Call,
    Definition,
    Outcome,
    Report,
    Resumed,
    Start,
    TrialEvent,
    Weights,
)
from lightning_qdaq.store.history import is_incidental, near_miss
from lightning_qdaq.store.state import SweepState

BEST, LAST = "t/checkpoints/best.ckpt", "t/checkpoints/last.ckpt"
START = Start(["cpu"], 0, True)


def report(index, loss, source="fit 1"):
    return Report(index, {"loss": loss}, source=source)


@pytest.fixture
def result(tmp_path):
    def result(*facts, returned=None, mode="min", score=None):
        for name in (BEST, LAST):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        state = SweepState(tmp_path)
        state.apply(Call("", 0, "loss", "min", 1, {}))
        state.apply(Definition("t", "c", "t", 0, {}, "t", None))
        for fact in (START, *facts, Outcome("completed", returned)):
            state.apply(TrialEvent("t", 0, fact))
        return state.result(state.records["t"], objective=Objective("loss", mode, score))

    return result


RUN = (report(0, 1), Weights(BEST, 0), report(1, 3), report(2, 2), Weights(LAST, 2))


def test_the_checkpoint_follows_the_score(result):
    assert (result(*RUN).checkpoint.name, result(*RUN).warnings) == ("best.ckpt", ())
    assert result(*RUN, returned=2).checkpoint.name == "last.ckpt"


def test_ranking_in_another_way_says_what_the_file_holds(result):
    other = result(*RUN, mode="max")
    assert other.score == 3
    assert "were not saved" in other.warnings[0]


def test_weights_of_an_entry_that_a_retry_has_replaced_do_not_count(result):
    facts = (report(0, 2), report(1, 1), Weights(BEST, 1), START, Resumed(1), report(1, 0))
    assert "were not saved" in result(*facts).warnings[0]


@pytest.mark.parametrize(
    ("other", "returned", "score", "doubt"),
    [
        (report(3, 5, "fit 2"), None, None, "Several fits"),
        (report(3, 5, "fit 2"), 3.0, 3, None),
        (report(3, 0.5, "validate"), None, 1, None),
        (report(3, 0.5, "test"), None, 1, None),
        (report(3, 0.5, None), None, 1, None),
        (report(3, 5, "validate"), None, 1, None),
    ],
)
def test_where_a_score_comes_from(result, other, returned, score, doubt):
    trial = result(*RUN, other, returned=returned)
    assert trial.score == score
    assert doubt in trial.warnings[0] if doubt else not trial.warnings


def reports(*entries, **fields):
    return [Report(index, entry, **fields) for index, entry in enumerate(entries)]


def epochs(*losses, first=0, start=0, **fields):
    return [
        Report(start + i, {"epoch": first + i, "loss": loss, "acc": 1 / loss}, **fields)
        for i, loss in enumerate(losses)
    ]


TWO_FITS = [*epochs(4, 2, source="fit 1"), *epochs(3, 5, start=2, source="fit 2")]
UNCLEAR = None


@pytest.mark.parametrize(
    ("score", "value", "scored"), [("best", 2, 2), ("last", 5, 5), (2, 4, 4), (9, 3.5, 3.5)]
)
def test_a_chosen_score_takes_fits_values_whatever_is_returned(result, score, value, scored):
    trial = result(*TWO_FITS, report(4, 0, "test"), returned=7.0, score=score)
    assert (trial.score, trial.best_metrics["loss"]) == (value, scored)
    assert result(*TWO_FITS, score="mean").score == 2.5


def test_the_last_score_has_the_last_weights(result):
    assert result(*RUN, score="last").checkpoint.name == "last.ckpt"


@pytest.mark.parametrize(
    ("facts", "returned", "score"),
    [
        pytest.param(epochs(4, 2, 3), 3.0, 3, id="a value of the monitor"),
        pytest.param(epochs(4, 2.12345), 2.12, 2.12, id="rounded"),
        pytest.param(epochs(4, 2), 0.5, UNCLEAR, id="another metric"),
        pytest.param(epochs(4, 2), math.inf, math.inf, id="diverged"),
        pytest.param([], 0.5, 0.5, id="the only number"),
        pytest.param(reports({"acc": 0.5}), 0.5, UNCLEAR, id="another metric, and no monitor"),
        pytest.param(reports({"val_loss": 0.5}), 0.5, 0.5, id="the monitor by another name"),
        pytest.param(TWO_FITS, 3.5, 3.5, id="the mean of folds"),
        pytest.param(TWO_FITS, (1 / 2 + 1 / 5) / 2, UNCLEAR, id="the folds' opposite metric"),
        pytest.param(TWO_FITS, None, UNCLEAR, id="folds"),
        pytest.param([*epochs(4, 2), *epochs(3, 5, start=2)], None, UNCLEAR, id="own loop"),
        pytest.param(reports(*({"fold": k, "loss": k} for k in (1, 2))), None, UNCLEAR, id="named"),
        pytest.param(
            [Report(k, {"loss": k}, source="validate", training=f"model {k}") for k in (0, 1)],
            None,
            UNCLEAR,
            id="each fold is validated",
        ),
        pytest.param(
            [*epochs(4, 2, source="fit 1"), *epochs(1, first=2, start=2, source="fit 2")],
            None,
            1,
            id="a fit that is given more epochs",
        ),
        pytest.param(
            [*epochs(2, 4), *epochs(2, start=2)], None, 2, id="the best epoch is repeated"
        ),
        pytest.param([report(0, 2, "validate"), report(1, 1, "test")], None, 2, id="no fit"),
        pytest.param(
            [report(0, 2, "validate"), report(1, 1, "test"), report(2, 1, "returned")],
            None,
            2,
            id="the test's dict is returned",
        ),
        pytest.param([report(0, 1, "test")], None, 1, id="only test has it"),
    ],
)
def test_by_default_only_a_clear_score_counts(result, facts, returned, score):
    trial = result(*facts, returned=returned)
    assert trial.score == score
    assert (DoubtKind.UNCLEAR_SCORE in trial.doubts) == (score is UNCLEAR)


def test_the_returned_score_may_be_in_a_dict_but_must_be_there(result):
    assert result(*TWO_FITS, report(4, 9, "returned"), score="returned").score == 9
    assert "returned none" in result(*TWO_FITS, score="returned").warnings[0]
    assert "none was reported" in result(returned=1.0, score="last").warnings[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, True) for name in ("epoch", "time/data", "epochTime", "runtime", "samples/s")),
        *((name, True) for name in ("elapsed_ms", "gpu_memory", "samples_per_second", "seed")),
        *((name, False) for name in ("sentiment_acc", "secondary_loss", "loss_epoch", "seeded")),
    ],
)
def test_timings_are_told_from_results_by_whole_words(name, expected):
    assert is_incidental(name) == expected


def test_an_integer_beyond_the_floats_is_infinite(result):
    assert result(report(0, -(10**400), None)).score == -math.inf


@pytest.mark.parametrize(
    ("monitor", "meant"),
    [
        ("val_acc", "val/acc"),
        ("Val/Acc", "val/acc"),
        ("val_loss", "val_loss/dataloader_idx_0"),
        ("val_los", "val_loss/dataloader_idx_0"),
        ("train_f", "train_f1_macro"),
        ("test_acc", None),
        ("loss", None),
    ],
)
def test_near_miss(monitor, meant):
    names = ["val/acc", "val_loss/dataloader_idx_0", "val_loss/dataloader_idx_1", "train_f1_macro"]
    assert near_miss(monitor, ["epoch", *names]) == meant
