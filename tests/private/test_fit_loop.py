"""A failure here means that Lightning has moved something that ``private/fit_loop.py`` uses."""

import lightning
import pytest
import torch

from lightning_qdaq.private import fit_loop
from tests.sweeping import Net

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "max_epochs": 2}


class Probe(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_epoch_start(self, trainer, module):
        self.seen.append("epoch")

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        assert not fit_loop.is_between_epochs(trainer)

    def on_train_epoch_end(self, trainer, module):
        self.seen.append(fit_loop.is_between_epochs(trainer))


def test_is_between_epochs():
    trainer = lightning.Trainer(callbacks=(probe := Probe()), **QUIET)
    assert not fit_loop.has_trained(trainer)
    trainer.fit(Net())
    assert probe.seen == ["epoch", True, "epoch", True]
    assert fit_loop.has_trained(trainer)


@pytest.mark.parametrize(
    ("find", "size"), [(fit_loop.train_loaders, 4), (fit_loop.validation_loaders, 8)]
)
def test_loaders(find, size):
    trainer = lightning.Trainer(**QUIET)
    trainer.fit(Net())
    assert [loader.batch_size for loader in find(trainer)] == [size]


def test_last_reload():
    trainer = lightning.Trainer(reload_dataloaders_every_n_epochs=1, **QUIET)
    trainer.fit(Net())
    assert fit_loop.last_reload(trainer) == 1
    assert trainer.fit_loop._should_reload_train_dl
    fit_loop.set_last_reload(trainer, 2)
    assert not trainer.fit_loop._should_reload_train_dl


def test_has_validated():
    trainer = lightning.Trainer(**QUIET)
    assert not fit_loop.has_validated(trainer)
    trainer.fit(Net())
    assert fit_loop.has_validated(trainer)
    trainer.fit_loop.epoch_loop.restarting = True
    fit_loop.set_has_validated(trainer, False)
    assert not trainer.fit_loop.epoch_loop._is_validation_done


def test_start_next_epoch_as_usual():
    trainer = lightning.Trainer(**QUIET)
    trainer.fit(Net())
    trainer.fit_loop.restarting = True
    trainer.fit_loop.epoch_progress.current.completed = 1
    fit_loop.start_next_epoch_as_usual(trainer)
    assert (trainer.fit_loop.restarting, trainer.fit_loop.epoch_progress.current.completed) == (
        False,
        2,
    )


@pytest.mark.parametrize("skips", [False, True])
def test_skips_plateau_step(skips):
    class Plateau(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}

        def on_train_epoch_end(self):
            assert not fit_loop.skips_plateau_step(self.trainer)
            fit_loop.set_skips_plateau_step(self.trainer, skips)
            assert bool(fit_loop.due_plateau_steps(self.trainer)) != skips

    trainer = lightning.Trainer(**QUIET)
    trainer.fit(Plateau())
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == (0 if skips else 2)
