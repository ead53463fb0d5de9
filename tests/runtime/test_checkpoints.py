"""A result's checkpoint holds the weights that its score belongs to."""

import importlib
import sys
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI

from tests.runtime.retrying import RANKED, assert_holds_its_score
from tests.sweeping import TERMINAL, Net, announce, announced, die, sweep, train


@pytest.mark.parametrize("slot", ["cpu", ["cpu", "cpu"]], ids=["single", "ddp"])
def test_trials_that_name_one_folder_do_not_overwrite_each_other(slot):
    def fn(trial):
        announce(trial.seed)
        announced(1 - trial.seed)
        saver = ModelCheckpoint("saved", "best", "val_loss", enable_version_counter=False)
        train(trial, callbacks=[saver])

    results = sweep(fn, seeds=[0, 1], devices=[slot, slot], **RANKED)
    for result in results:
        assert_holds_its_score(result)
    assert Path("saved/best.ckpt").resolve() in [result.checkpoint for result in results]
    assert TERMINAL.read_text().count("get a subfolder") == 1


def test_folders_that_the_script_keeps_apart_stay_as_they_are():
    def fn(trial):
        train(trial, callbacks=[ModelCheckpoint(f"saved-{trial.seed}", "best", "val_loss")])

    paths = [result.checkpoint for result in sweep(fn, seeds=[0, 1], **RANKED)]
    assert paths == [Path(f"saved-{seed}/best.ckpt").resolve() for seed in (0, 1)]
    assert "subfolder" not in TERMINAL.read_text()


def test_of_several_fits_the_best_one_gives_the_checkpoint():
    def fn(trial):
        for lr in trial.params["rates"]:
            trial.trainer(max_epochs=2).fit(Net(lr))

    for result in sweep(fn, {"rates": [[0.1, 50], [50, 0.1]]}, score="best", **RANKED):
        assert_holds_its_score(result)


def test_a_baseline_that_beats_the_fit_does_not_give_the_score():
    def fn(trial):
        model, trainer = Net(50), trial.trainer(max_epochs=2)
        trainer.validate(model)
        trainer.fit(model)
        trainer.validate(model, ckpt_path="best")

    results = sweep(fn, **RANKED)
    assert results[0].history[0]["val_loss"] < results[0].score
    assert not results.warnings
    assert_holds_its_score(results[0])


def test_a_users_last_checkpoint_in_mid_epoch_does_not_take_the_place_of_ours():
    def fn(trial):
        def on_epoch(epoch):
            if trial.params["dies"] and (epoch, trial.attempt) == (2, 1):
                die()

        saver = ModelCheckpoint(every_n_train_steps=3, save_last=True)
        return train(trial, on_epoch, callbacks=[saver])

    unbroken, resumed = sweep(fn, {"dies": [False, True]}, retries=1)
    assert (resumed.attempts, resumed.history) == (2, unbroken.history)


def test_lightning_cli_can_be_tried_again_in_the_same_folder():
    def fn(trial):
        del sys.argv[1:]
        LightningCLI(Net, args=["fit", "--trainer.logger=false", "--trainer.max_epochs=1"])
        assert (trial.dir / "config.yaml").exists()
        return 1 / (trial.attempt - 1)

    assert sweep(fn, retries=1)[0].attempts == 2


def test_a_model_of_the_other_import_name_is_told_which_trainer_to_use():
    def fn(trial):
        trial.trainer().fit(importlib.import_module("pytorch_lightning").LightningModule())

    assert "that package's Trainer" in sweep(fn, on_failure="continue")[0].error
