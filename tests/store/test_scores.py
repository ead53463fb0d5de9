"""Which checkpoint and which doubts follow from a trial's events."""

import math

import pytest

from lightning_qdaq.objective import Objective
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
from lightning_qdaq.store.history import near_miss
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
