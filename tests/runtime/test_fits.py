"""Several fits in one trial, checkpoints that cannot be used, and the doubts that follow."""

import errno
import os
import shutil
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader, Subset

from lightning_qdaq import FolderError, load_results
from tests.runtime.retrying import BOTH, QUIET, RANKED, assert_holds_its_score, dies_at, doubts
from tests.sweeping import TERMINAL, Net, die, points, sweep, train, weights


def fit_fold(trial, fold, checkpoint, data=None):
    lightning.seed_everything(fold)
    model = Net(on_epoch=dies_at(trial, 1, fold == 1))
    data = data or DataLoader(Subset(points(), range(fold, fold + 12)), 4)
    trial.trainer(max_epochs=2, **QUIET).fit(model, data, ckpt_path=checkpoint)
    return weights(model)


def test_a_checkpoint_that_reaches_the_wrong_fit_starts_the_trial_afresh_at_no_retry():
    def fn(trial):
        kind = trial.params["kind"]
        data = DataLoader(points(), 4) if kind == "alike" else None
        gets = {"first": [0], "second": [1]}.get(kind, [0, 1, 2])
        return {
            "weights": [
                fit_fold(trial, fold, trial.checkpoint if fold in gets else None, data)
                for fold in range(3)
            ]
        }

    results = sweep(fn, {"kind": ["each", "alike", "first", "second"]} | BOTH, retries=1)
    for unbroken, retried in zip(results[::2], results[1::2], strict=True):
        assert (retried.attempts, retried.history) == (3, unbroken.history)
        assert len(retried.warnings) == len(doubts(retried, "trial.stage")) == 1


def test_a_program_that_skips_its_finished_fits_goes_on():
    def fn(trial):
        checkpoint = trial.checkpoint
        for fold in range(3):
            if not (done := trial.dir / f"fold-{fold}").exists():
                done.write_text(fit_fold(trial, fold, checkpoint))
                checkpoint = None
        return {"weights": [(trial.dir / f"fold-{fold}").read_text() for fold in range(3)]}

    unbroken, retried = sweep(fn, BOTH, retries=1, score="best", **RANKED)
    assert (retried.attempts, retried.history) == (2, unbroken.history)
    assert retried.warnings == unbroken.warnings == ()
    assert_holds_its_score(retried)


def test_pretraining_is_not_repeated_and_fine_tuning_may_branch_from_its_best():
    def fn(trial):
        epochs, model, outside = [], Net(), trial.checkpoint
        with trial.stage("Pre/train"):
            model.on_epoch, first = epochs.append, trial.trainer(max_epochs=2, **QUIET)
            first.fit(model, ckpt_path=trial.checkpoint)
        with trial.stage("tune"):
            model.on_epoch = lambda now: epochs.append(now) or dies_at(trial, 3)(now)
            start = trial.checkpoint or first.checkpoint_callback.best_model_path
            trial.trainer(max_epochs=4, **QUIET).fit(model, ckpt_path=start)
        assert outside is trial.checkpoint is None
        (trial.dir / "epochs").write_text(str(epochs))
        return {"weights": weights(model)}

    unbroken, retried = sweep(fn, BOTH, retries=1, score="best", **RANKED)
    assert retried.history == unbroken.history
    assert (retried.dir / "epochs").read_text() == "[3]"
    assert_holds_its_score(retried)


def test_a_retry_loses_no_more_than_the_steps_since_the_last_step_checkpoint():
    class Killer(lightning.Callback):
        def on_validation_start(self, trainer, module):
            if trainer.global_step == self.step:
                die()

    def fn(trial):
        killer, model, steps = Killer(), Net(), []
        killer.step = trial.params["step"] if trial.attempt == 1 else None
        model.on_before_backward = lambda loss: steps.append(model.global_step)
        saver = ModelCheckpoint(trial.dir / "mine", every_n_train_steps=2, save_last=True)
        options = {"max_steps": 8, "val_check_interval": 2, "callbacks": [killer, saver]}
        start = "last" if trial.params["own"] else trial.checkpoint
        lightning.Trainer(**options, **QUIET).fit(model, ckpt_path=start)
        (trial.dir / "steps").write_text(str(steps))
        return {"weights": weights(model)}

    configs = [{"step": s, "own": own} for s, own in [(None, 0), (4, 0), (6, 1), (8, 0)]]
    unbroken, *retried = sweep(fn, configs=configs, retries=1, **RANKED)
    assert [r.history for r in retried] == [unbroken.history] * 3
    assert [(r.dir / "steps").read_text() for r in retried] == ["[4, 5, 6, 7]", "[6, 7]", "[]"]


def test_a_users_saver_remembers_its_best_after_the_folder_has_moved():
    def fn(trial):
        model, saver = Net(0.1, dies_at(trial, 2)), ModelCheckpoint(monitor="val_loss", mode="max")
        trainer = lightning.Trainer(max_epochs=4, callbacks=[saver], enable_progress_bar=False)
        trainer.fit(model, ckpt_path=trial.checkpoint)
        trainer.test(ckpt_path="best")
        return {"best": os.path.relpath(saver.best_model_path, trial.dir)}

    options = {"monitor": "val_loss", "mode": "max", "on_failure": "continue"}
    sweep(fn, BOTH, **options)
    shutil.move("out", "moved")
    unbroken, retried = sweep(fn, BOTH, out="moved", **options)
    assert retried.best_metrics["epoch"] < 2
    assert retried.history == unbroken.history
    assert retried.checkpoint == retried.dir / retried.metrics["best"]
    assert not Path("out").exists()


def test_the_scored_weights_outlast_hooks_that_change_them_and_a_retry_that_differs():
    class Wrecker(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.act(trainer, module)

    def fn(trial):
        def act(trainer, module):
            if trial.params["dies"] and (trainer.current_epoch, trial.attempt) == (1, 1):
                die()
            if not trial.params["dies"]:
                module.layers[1].bias.data += 0.1

        model, wrecker = Net(), Wrecker()
        wrecker.act = act
        if trial.attempt > 1:  # As on a GPU, which may not reach the same score twice.
            model.on_train_epoch_start = lambda: model.layers[1].bias.data.add_(9)
        callbacks = [wrecker, ModelCheckpoint(monitor="val_loss")]
        trial.trainer(max_epochs=2, callbacks=callbacks).fit(model, ckpt_path=trial.checkpoint)

    for result in sweep(fn, BOTH, retries=1, **RANKED):
        assert_holds_its_score(result)
        assert not result.warnings


def test_a_checkpoint_that_is_a_folder_is_resumed_by_two_ranks():
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("needs FSDP2")

    class Sharded(Net):
        def configure_model(self):
            fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def fn(trial):
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1)
        trainer = trial.trainer(max_epochs=2, strategy=strategy, val_check_interval=1, **QUIET)
        trainer.fit(Sharded(on_epoch=dies_at(trial, 1)), ckpt_path=trial.checkpoint)

    unbroken, retried = sweep(fn, BOTH, retries=1, devices=[["cpu", "cpu"]], **RANKED)
    assert (retried.history, retried.warnings) == (unbroken.history, ())
    assert "Restoring states" in retried.log.read_text()
    assert sorted(os.listdir(retried.checkpoint.parent)) == ["best.ckpt", "last.ckpt"]
    assert torch.load(retried.checkpoint / "meta.pt")["global_step"] == retried.best_metrics["step"]


def test_a_damaged_checkpoint_is_named_and_costs_no_retry():
    def fn(trial):
        return train(trial, dies_at(trial, 1), max_epochs=2, **QUIET)

    damages = {
        "cut": lambda data: data[: len(data) // 2],
        "empty": lambda data: b"",
        "garbage": lambda data: b"garbage" * 9,
        "flipped": lambda data: data[:2000] + bytes(b ^ 1 for b in data[2000:2200]) + data[2200:],
    }
    configs = [{"dies": False}, *({"dies": kind} for kind in damages)]
    for result in sweep(fn, configs=configs, on_failure="continue")[1:]:
        last = result.dir / "checkpoints/last.ckpt"
        last.write_bytes(damages[result.params["dies"]](last.read_bytes()))
    unbroken, *resumed = sweep(fn, configs=configs)
    for result in resumed:
        assert result.history == unbroken.history
        assert doubts(result, "checkpoints/last.ckpt was damaged")


def test_a_disk_that_fills_during_a_checkpoint_ends_the_sweep():
    class Full(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            try:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            finally:
                raise RuntimeError("unexpected pos 64 vs 0")  # As torch.save does.

    with pytest.raises(FolderError, match="No space"):
        sweep(lambda trial: train(trial, plugins=[Full()]), retries=2)
    assert [(r.status, r.attempts) for r in load_results("out")] == [("interrupted", 1)]


def test_a_mistyped_monitor_is_named_and_costs_no_training():
    def fn(trial):
        trainer = trial.trainer(max_epochs=3, **QUIET)
        trainer.fit(Net(1.0), ckpt_path=trial.checkpoint)
        trainer.test(ckpt_path="best")

    options = {"mode": "max", "retries": 2, "on_failure": "continue"}
    (result,) = sweep(fn, monitor="val/loss", **options)
    assert "but 'val_loss' is" in TERMINAL.read_text()
    assert "With monitor='val_loss'" in result.error
    (result,) = sweep(fn, monitor="val_loss", **options)
    assert (result.status, result.attempts, result.warnings) == ("completed", 1, ())
    assert result.metrics["test_loss"] == result.score != result.metrics["val_loss"]
    assert_holds_its_score(result)
    (result,) = sweep(fn, monitor="accuracy", out="far", **options)
    assert (result.attempts, "fit logged only: val_loss" in result.error) == (1, True)


def test_a_score_from_test_has_its_own_weights():
    def fn(trial):
        trainer, model = trial.trainer(max_epochs=1, **QUIET), Net()
        trainer.fit(model)
        model.layers[1].bias.data += 1
        trainer.test(model)

    (result,) = sweep(fn, monitor="test_loss", mode="min")
    assert_holds_its_score(result)
    assert not result.warnings


def test_a_trainer_that_fits_again_in_another_stage_has_a_best_of_its_own_there():
    def fn(trial):
        trainer, model, best = trial.trainer(max_epochs=1, **QUIET), Net(), []
        for stage in "ab":
            with trial.stage(stage):
                trainer.fit(model, ckpt_path=trial.checkpoint)
            best.append(trainer.checkpoint_callback.best_model_path)
            trainer.fit_loop.max_epochs += 1
        return {"epochs": [torch.load(path, weights_only=True)["epoch"] for path in best]}

    (result,) = sweep(fn, **RANKED)
    assert result.metrics["epochs"] == [0, 1]
    assert_holds_its_score(result)


def test_a_copy_of_a_fitted_model_and_its_trainer_is_no_part_of_the_trial():
    def fn(trial):
        model = Net()
        trial.trainer(max_epochs=1, **QUIET).fit(model)
        torch.save(model.trainer, trial.dir / "whole.pt")

    (result,) = sweep(fn, **RANKED)
    trainer = torch.load(result.dir / "whole.pt", weights_only=False)
    (metrics,) = trainer.validate(trainer.lightning_module, verbose=False)
    assert metrics["val_loss"] == result.score
    assert load_results("out")[0].history == result.history
