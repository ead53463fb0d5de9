"""A retried trial equals an unbroken one, whatever its Trainer and wherever it breaks.

``QDAQ_TEST_SETUPS=100:400`` draws those seeds' set-ups in the place of the usual few.
"""

import os
import threading

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from tests.runtime import setups
from tests.sweeping import Net, points, sweep

SEEDS = range(*map(int, os.environ.get("QDAQ_TEST_SETUPS", "0:12").split(":")))
OPTIONS = {"monitor": "val_loss", "mode": "min", "on_failure": "continue", "devices": ["cpu"]}
OPTIONS |= {"score": "best"}  # Some set-ups have two fits.


def loss_of(result, setup):
    model = setups.model_class(setups.package_of(setup))(setup, None).eval()
    plain = setup["averaging"] != "swa"  # An older PyTorch's SWALR has a function in its state.
    model.load_state_dict(torch.load(result.checkpoint, weights_only=plain)["state_dict"])
    return model.loss(points().tensors).item()


def ticks_of(result):
    return int((result.dir / "ticks").read_text())


def check(drawn, **options):
    """Run each set-up unbroken and broken, and compare."""
    grid, options = {"case": list(drawn)}, OPTIONS | options

    def unbroken(trial):
        return setups.run(trial, drawn[trial.params["case"]])

    whole = dict(zip(drawn, sweep(unbroken, grid, out="whole", **options), strict=True))
    ticks = {case: ticks_of(r) for case, r in whole.items() if r.status == "completed"}

    def broken(trial):
        setup = drawn[case := trial.params["case"]]
        # Each attempt counts from its own start, so a second break takes what is left.
        shares = [b - a for a, b in zip([0, *setup["breaks"]], setup["breaks"], strict=False)]
        at = int(shares[trial.attempt - 1] * ticks[case]) if shares[trial.attempt - 1 :] else None
        return setups.run(trial, setup, at)

    faults = [(case, r.error[-400:]) for case, r in whole.items() if r.error]
    for retried in sweep(broken, {"case": list(ticks)}, retries=2, **options):
        case = retried.params["case"]
        try:
            assert retried.status == "completed", retried.error[-600:]
            assert retried.attempts > 1
            for got, wanted in zip(retried.history, whole[case].history, strict=True):
                assert repr(sorted(got.items())) == repr(sorted(wanted.items()))
            assert retried.warnings == whole[case].warnings
            for result in (retried, whole[case]):
                assert loss_of(result, drawn[case]) == pytest.approx(result.score, rel=1e-4)
        except (AssertionError, ValueError) as error:
            faults.append((case, str(error)[:900]))
    assert not faults, "\n\n".join(f"{case}: {drawn[case]}\n{text}" for case, text in faults)


@pytest.mark.parametrize("first", SEEDS[::25])
def test_a_retried_trial_equals_an_unbroken_one(first):
    check({seed: setups.draw(seed) for seed in range(first, min(first + 25, SEEDS.stop))})


def test_a_resumed_fit_repeats_no_save_and_adds_no_step_of_a_scheduler():
    plain = setups.draw(0) | {"finder": None, "averaging": None, "scheduler": None, "stages": 1}
    plain |= {"data": "shuffled", "length": "epochs", "validation": "epoch", "accumulate": 1}
    plain |= {"early stop": False, "async": False, "saver": "steps", "batch norm": True}
    # SWA's extra epoch takes no step. After a finder, the first epoch has no plateau step.
    extra_epoch = plain | {"averaging": "swa"}
    plateau = plain | {"finder": "lr", "length": "steps", "scheduler": "plateau"}
    check({0: extra_epoch | {"breaks": [0.85]}, 1: plateau | {"breaks": [0.7]}})


def test_a_checkpoint_that_is_written_late_holds_the_weights_of_its_own_step():
    def train(trial):
        model, has_ended, save = Net(), threading.Event(), torch.save
        torch.save = lambda *args: has_ended.wait() and save(*args)
        model.on_train_end = has_ended.set
        saver = ModelCheckpoint(trial.dir, "{epoch}", save_top_k=-1)
        trial.trainer(max_epochs=2, callbacks=saver, plugins=AsyncCheckpointIO()).fit(model)

    (result,) = sweep(train, {})
    first, second = (torch.load(result.dir / f"epoch={n}.ckpt", weights_only=True) for n in (0, 1))
    assert not any(map(torch.equal, first["state_dict"].values(), second["state_dict"].values()))


def test_two_ranks_resume_within_an_epoch():
    plain = {"averaging": "ema", "finder": None, "data": "shuffled", "stages": 1, "breaks": [0.4]}
    setup = setups.draw(0) | plain | {"saver": "steps", "batch norm": False, "early stop": False}
    check({0: setup | {"accumulate": 1, "validation": "epoch"}}, devices=[["cpu", "cpu"]])
