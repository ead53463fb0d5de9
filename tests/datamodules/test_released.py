"""Numbers and checkpoints that release 0.1.0 made. They must never be made anew."""

import pickle
from pathlib import Path

import pytest
from lightning.pytorch import seed_everything

from tests.datamodules.files import checksum, noisy, synthetic
from tests.datamodules.models import Recorder, fitted, trainer


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [-269.89, 231.35, -65.6]),
        ({"recipe": "none"}, [-151.23, -198.93, -65.6]),
        ({"recipe": "resnet50", "train_size": 4, "val_size": 2}, [0.44, -7.72, -1.55]),
        ({"train_transform": noisy}, [-7.69, -25.04, -65.6]),
        ({"drop_last": True, "split_seed": 1}, [91.67, 58.18, -78.6]),
    ],
)
def test_a_seed_gives_the_same_two_epochs_and_validation_batches(options, expected):
    data = synthetic(seed=5, **options)
    loaders = [data.train_dataloader(), data.train_dataloader(), data.val_dataloader()]
    assert [checksum(loader) for loader in loaders] == pytest.approx(expected, abs=0.02)


def test_overfit_batches_gets_the_same_batch():
    assert checksum(fitted(synthetic(seed=5), overfit_batches=1)) == pytest.approx(370.27, abs=0.02)


@pytest.mark.parametrize(("name", "expected"), [("between-epochs", 445.4), ("mid-epoch", 692.52)])
def test_a_checkpoint_resumes_to_the_batches_and_weights_of_the_unbroken_fit(name, expected):
    seed_everything(1)  # The checkpoints have another.
    model, path = Recorder(), Path(__file__).parent / "released" / f"{name}.ckpt"
    trainer(max_epochs=3).fit(model, synthetic(), ckpt_path=path)
    assert checksum(model.seen["train"]) == pytest.approx(expected, abs=0.02)
    assert model.head.bias[:3].tolist() == pytest.approx([0.140634, -0.178815, 0.293012], abs=1e-5)


def test_a_pickled_module_goes_on_with_its_second_epoch():
    data = pickle.loads((Path(__file__).parent / "released" / "module.pickle").read_bytes())
    assert checksum(data.train_dataloader()) == pytest.approx(231.35, abs=0.02)
