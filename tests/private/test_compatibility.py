"""A failure here names a private part of Lightning that has moved."""

import importlib

import pytest

from lightning_qdaq.private.compatibility import Feature, moved_parts


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("feature", Feature)
def test_the_installed_lightning_has_all_parts(package, feature):
    trainer = importlib.import_module(package).Trainer(accelerator="cpu", logger=False)
    assert moved_parts(trainer, feature) == []


def test_a_missing_part_is_named():
    trainer = importlib.import_module("lightning").Trainer(accelerator="cpu", logger=False)
    del trainer.fit_loop.epoch_loop.val_loop._has_run
    assert moved_parts(trainer, Feature.RESUMING) == ["fit_loop.epoch_loop.val_loop._has_run"]
