from pathlib import Path

import pytest
import torch

from lightning_qdaq import ArgumentError, CIFARDataModule, Recipe
from tests.datamodules.files import checksum, synthetic
from tests.datamodules.models import Recorder, trainer


def save(data):
    fitter = trainer(max_steps=1)
    fitter.fit(Recorder(), data)
    fitter.save_checkpoint("saved.ckpt")
    torch.load("saved.ckpt", weights_only=True)
    return "saved.ckpt"


def test_a_checkpoint_gives_its_data_set_split_and_batches():
    options = {"seed": 3, "split_seed": 5, "recipe": Recipe(cutout=4), "train_indices": range(900)}
    loaded = CIFARDataModule.load_from_checkpoint(save(synthetic(**options)))
    for loader in ("train_dataloader", "val_dataloader"):
        assert checksum(getattr(loaded, loader)()) == checksum(
            getattr(synthetic(**options), loader)()
        )
    changed = CIFARDataModule.load_from_checkpoint("saved.ckpt", batch_size=7)
    assert (changed.name, changed.split_seed, changed.batch_size) == ("synthetic", 5, 7)


def test_a_transform_must_be_given_again():
    path = save(synthetic(eval_transform=lambda image: torch.zeros(3, 32, 32)))
    with pytest.raises(ArgumentError, match="eval_transform"):
        CIFARDataModule.load_from_checkpoint(path)
    assert CIFARDataModule.load_from_checkpoint(path, eval_transform=None).name == "synthetic"


def test_a_subclass_with_another_split_than_the_checkpoints_is_refused():
    class Folds(CIFARDataModule):
        def __init__(self, fold=0):
            super().__init__(name="synthetic", val_size=10, train_size=20, split_seed=fold)

    path = save(Folds(2))
    with pytest.raises(ArgumentError, match="split_seed=2"):
        Folds.load_from_checkpoint(path)
    assert Folds.load_from_checkpoint(path, fold=2).split_seed == 2


def test_a_checkpoint_without_the_arguments_asks_for_them():
    path = Path(__file__).parent / "released" / "mid-epoch.ckpt"
    with pytest.raises(ArgumentError, match="Pass name, val_size and split_seed"):
        CIFARDataModule.load_from_checkpoint(path)
    given = {"name": "synthetic", "val_size": 10, "split_seed": 0}
    assert CIFARDataModule.load_from_checkpoint(path, **given).val_size == 10
