import importlib
import random
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    LambdaCallback,
    OnExceptionCheckpoint,
)
from lightning.pytorch.tuner import Tuner
from torch.optim import lr_scheduler
from torch.utils.data import IterableDataset, WeightedRandomSampler

from lightning_qdaq.callbacks.resuming.callback import ExactResume
from lightning_qdaq.errors import QdaqError
from tests.callbacks.noisy import loader, noise, noisy_model, quiet_trainer, weights
from tests.processes import in_process, on_ranks

KEY = "lightning_qdaq.random_state"
SECOND_EPOCH = "first/epoch=1.ckpt"


def fit(
    folder="first",
    ckpt_path=None,
    *,
    seed=3,
    package="lightning.pytorch",
    train=loader,
    validate=True,
    scheduler=None,
    callbacks=lambda: [ExactResume()],
    saving=None,
    **options,
):
    lightning.seed_everything(seed, workers=True, verbose=False)
    model = noisy_model(package, scheduler)
    checkpoint = importlib.import_module(package).callbacks.ModelCheckpoint(
        folder, "{epoch}", save_top_k=-1, **(saving or {})
    )
    options = {"max_epochs": 4, **options}
    trainer = quiet_trainer(package, callbacks=[*callbacks(), checkpoint], **options)
    trainer.fit(model, train(), loader(shuffle=False) if validate else None, ckpt_path=ckpt_path)
    return weights(model), trainer.global_step, trainer.current_epoch, noise()


def plateau(monitor, **config):
    return lambda optimizer: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0),
        "monitor": monitor,
        **config,
    }


def one_cycle(optimizer):
    return {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, 16), "interval": "step"}


def weighted():
    generator = torch.Generator().manual_seed(1)
    return loader(shuffle=False, sampler=WeightedRandomSampler([1] * 16, 16, generator=generator))


def drawing_callbacks():
    def draws():
        return LambdaCallback(
            on_train_start=lambda *_: noise(),
            on_train_epoch_start=lambda *_: noise(),
            on_train_epoch_end=lambda *_: noise(),
        )

    return [draws(), ExactResume(), draws()]


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.rand(4) for _ in range(16))


RUNS = {
    "validation and sanity check": {},
    "no sanity check": {"num_sanity_val_steps": 0},
    "no validation": {"validate": False},
    "workers": {"train": lambda: loader(num_workers=2)},
    "a loader's generator": {"train": lambda: loader(generator=torch.Generator().manual_seed(1))},
    "a sampler's generator": {"train": weighted},
    "a stream": {"train": lambda: torch.utils.data.DataLoader(Stream(), batch_size=4)},
    "reloaded loaders": {"reload_dataloaders_every_n_epochs": 1},
    "loaders reloaded every third epoch": {"reload_dataloaders_every_n_epochs": 3},
    "limited batches": {"limit_train_batches": 3, "accumulate_grad_batches": 2},
    "max_steps": {"max_epochs": None, "max_steps": 15},
    "max_steps and no validation": {"max_epochs": None, "max_steps": 15, "validate": False},
    "validation every second epoch": {"check_val_every_n_epoch": 2},
    "validation twice an epoch": {
        "val_check_interval": 0.5,
        "saving": {"save_on_train_epoch_end": True},
    },
    "saved after validation": {"saving": {"save_on_train_epoch_end": False}},
    "a scheduler per epoch": {"scheduler": lambda optimizer: lr_scheduler.StepLR(optimizer, 1)},
    "a scheduler per step": {"scheduler": one_cycle},
    "a plateau in validation": {"scheduler": plateau("val_rising")},
    "a plateau in training": {"scheduler": plateau("train_rising"), "validate": False},
    "a plateau every third epoch": {"scheduler": plateau("val_rising", frequency=3)},
    "a plateau, saved after validation": {
        "scheduler": plateau("val_rising"),
        "saving": {"save_on_train_epoch_end": False},
    },
    "callbacks that draw": {"callbacks": drawing_callbacks},
    "two of them": {
        "callbacks": lambda: [ExactResume(), ExactResume()],
        "scheduler": plateau("val_rising"),
    },
    "pytorch_lightning": {"package": "pytorch_lightning"},
}


@pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
def test_a_resumed_fit_ends_as_the_unbroken_one(options):
    unbroken = fit(**options)
    assert fit("second", SECOND_EPOCH, **options) == unbroken


def test_without_it_a_resumed_fit_drifts():
    assert fit(callbacks=list) != fit("second", SECOND_EPOCH, callbacks=list)


@pytest.mark.parametrize("options", [{}, RUNS["max_steps"]], ids=["max_epochs", "max_steps"])
def test_a_fit_resumes_exactly_in_a_new_process_and_again(options):
    unbroken = fit(**options)
    assert in_process(fit, "second", "first/epoch=0.ckpt", **options) == unbroken
    assert fit("third", "second/epoch=2.ckpt", **options) == unbroken


def test_it_does_not_change_an_unbroken_run():
    assert fit() == fit("second", callbacks=list)


def test_it_does_not_change_a_run_that_follows_the_tuner():
    def tuned(callbacks):
        lightning.seed_everything(0)
        model = noisy_model()
        trainer = quiet_trainer(max_epochs=1, callbacks=callbacks, enable_checkpointing=False)
        Tuner(trainer).lr_find(model, loader(), num_training=3, update_attr=False)
        trainer.fit(model, loader())
        return weights(model)

    assert tuned([ExactResume()]) == tuned([])


def test_resuming_a_finished_fit_leaves_the_generators_as_it_did():
    assert fit()[-1] == fit("second", "first/epoch=3.ckpt")[-1]


def test_a_checkpoint_saved_after_fit_resumes_exactly():
    scheduler = plateau("val_rising")
    lightning.seed_everything(3, workers=True)
    model = noisy_model(scheduler=scheduler)
    trainer = quiet_trainer(max_epochs=2, callbacks=[ExactResume()])
    trainer.fit(model, loader(), loader(shuffle=False))
    trainer.save_checkpoint("half.ckpt")
    assert fit("second", "half.ckpt", scheduler=scheduler) == fit(scheduler=scheduler)


def test_persistent_workers_keep_their_order_and_warn_about_their_own_draws():
    options = {"train": lambda: loader(amplitude=0, num_workers=1, persistent_workers=True)}
    unbroken = fit(**options)
    with pytest.warns(UserWarning, match="persistent_workers=False"):
        assert fit("second", SECOND_EPOCH, **options) == unbroken


def test_each_rank_resumes_its_own_stream_and_the_samplers_epoch(tmp_path):
    def run(rank):
        def own_stream():
            return [LambdaCallback(on_fit_start=lambda *_: torch.manual_seed(rank)), ExactResume()]

        options = {"devices": 2, "strategy": "ddp", "callbacks": own_stream, "max_epochs": 3}
        options["train"] = lambda: loader(num_workers=1)
        return fit(**options), fit("second", SECOND_EPOCH, seed=4, **options)

    (unbroken_0, resumed_0), (unbroken_1, resumed_1) = on_ranks(2, run, tmp_path / "store")
    assert (resumed_0, resumed_1) == (unbroken_0, unbroken_1)
    assert unbroken_0[-1] != unbroken_1[-1]
    assert set(torch.load(SECOND_EPOCH, weights_only=True)[KEY]["ranks"]) == {0, 1}
    with pytest.warns(UserWarning, match=r"2 rank\(s\) and the Trainer has 1"):
        fit("third", SECOND_EPOCH)


def test_a_rank_that_fails_alone_still_writes_its_checkpoint(tmp_path):
    def run(rank):
        callbacks = [LambdaCallback(on_train_batch_end=lambda *_: 1 / 0), ExactResume()]
        callbacks.append(OnExceptionCheckpoint(".") if rank == 0 else Checkpoint())
        trainer = quiet_trainer(devices=2, strategy="ddp", callbacks=callbacks)
        with pytest.raises((ZeroDivisionError, RuntimeError)):
            trainer.fit(noisy_model(), loader())
        torch.distributed.destroy_process_group()

    on_ranks(2, run, tmp_path / "store")
    assert set(torch.load("on_exception.ckpt", weights_only=True)[KEY]["ranks"]) == {0}


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_does_not_touch_the_generators(stage):
    fit(max_epochs=2)

    def evaluate_then_fit(callbacks):
        lightning.seed_everything(9)
        model = noisy_model()
        model.test_step = model.predict_step = lambda *_: None
        trainer = quiet_trainer(max_epochs=1, callbacks=callbacks, enable_checkpointing=False)
        getattr(trainer, stage)(model, loader(shuffle=False), ckpt_path=SECOND_EPOCH)
        trainer.fit(model, loader())
        return weights(model)

    assert evaluate_then_fit([ExactResume()]) == evaluate_then_fit([])


def test_trials_that_branch_from_one_checkpoint_keep_their_own_seeds(enter_trial):
    unbroken = fit()
    enter_trial(seed=3)
    same, other, third = (fit(f"seed{seed}", SECOND_EPOCH, seed=seed) for seed in (3, 4, 5))
    assert same == unbroken
    assert unbroken[0] != other[0] != third[0]


def test_a_run_that_had_stopped_early_trains_on_only_without_early_stopping():
    def stopping():
        return [EarlyStopping("val_rising", patience=1), ExactResume()]

    unbroken = fit(callbacks=stopping)
    with pytest.warns(UserWarning, match="trains no further"):
        assert fit("second", Path(SECOND_EPOCH), callbacks=stopping)[:2] == unbroken[:2]
    assert fit("third", SECOND_EPOCH)[1] > unbroken[1] == 8


def test_a_resume_that_fails_early_leaves_nothing_for_the_next_fit():
    expected = fit()
    callback = ExactResume()
    failing = LambdaCallback(on_train_start=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit("second", SECOND_EPOCH, callbacks=lambda: [callback, failing])
    assert fit("third", callbacks=lambda: [callback]) == expected


def test_a_checkpoint_without_random_state_resumes_with_a_warning():
    fit(callbacks=list, max_epochs=2)
    with pytest.warns(UserWarning, match="holds no random state"):
        assert fit("second", SECOND_EPOCH)[1] == 16


def test_a_state_of_the_first_format_resumes():
    fit(max_epochs=2)
    checkpoint = torch.load(SECOND_EPOCH, weights_only=True)
    numpy_state = {"key": np.random.RandomState(5).get_state()[1].tolist(), "pos": 624}
    generators = {
        "python": random.Random(5).getstate(),
        "numpy": {"bit_generator": "MT19937", "state": numpy_state, "has_gauss": 0, "gauss": 0.0},
        "torch": torch.Generator().manual_seed(5).get_state(),
        "loaders": {},
    }
    checkpoint[KEY] = {
        "format": 1,
        "seed": "3",
        "between_epochs": True,
        "last_reload": 0,
        "stopped_early": False,
        "plateau_steps": {},
        "ranks": {0: generators},
    }
    torch.save(checkpoint, "old.ckpt")
    seen = []
    first = LambdaCallback(on_train_epoch_start=lambda *_: seen.append(noise()))
    fit("second", "old.ckpt", callbacks=lambda: [first, ExactResume()])
    lightning.seed_everything(5)
    assert seen[0] == noise()


def test_a_newer_format_is_refused_by_version():
    fit(max_epochs=2)
    checkpoint = torch.load(SECOND_EPOCH, weights_only=True)
    checkpoint[KEY]["format"] = 3
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(QdaqError, match=r"format 3.*Upgrade"):
        fit("second", "newer.ckpt")


@pytest.mark.gpu
def test_dropout_on_a_gpu_resumes_exactly():
    options = {"accelerator": "cuda", "devices": 1}
    assert in_process(fit, **options) == in_process(fit, "second", SECOND_EPOCH, **options)
