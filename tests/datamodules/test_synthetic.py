import numpy as np
import pytest
import torch
from torch import nn

from lightning_qdaq import CIFARDataModule
from lightning_qdaq.datamodules.files.cache import cache_folder
from lightning_qdaq.datamodules.synthetic import synthetic_images
from tests.datamodules.files import joined, synthetic


def test_it_has_cifars_size_and_needs_no_files(tmp_path):
    data = CIFARDataModule(name="synthetic", val_size=0)
    assert np.bincount(data.train_dataloader().dataset.targets).tolist() == [5000] * 10
    assert np.bincount(data.test_dataloader().dataset.targets).tolist() == [1000] * 10
    assert not list(tmp_path.iterdir())
    assert not cache_folder().exists()


def test_images_are_distinct_and_the_same_each_time():
    rows = np.arange(0, 60_000, 30)
    pixels = synthetic_images().pixels[rows]
    assert len({image.tobytes() for image in pixels}) == len(rows)
    assert np.array_equal(synthetic_images.__wrapped__().pixels[rows[::-1]], pixels[::-1])


def test_its_statistics_normalise_it():
    images, _ = joined(synthetic(val_size=2000).val_dataloader())
    assert images.mean((0, 2, 3)).tolist() == pytest.approx([0] * 3, abs=0.05)
    assert images.std((0, 2, 3)).tolist() == pytest.approx([1] * 3, abs=0.05)


def test_a_small_network_learns_it_quickly_but_not_at_once():
    torch.manual_seed(0)
    data = synthetic(train_size=3000, val_size=500, batch_size=32, seed=0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, stride=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for images, labels in data.train_dataloader():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    images, labels = joined(data.val_dataloader())
    assert 0.5 < (model(images).argmax(1) == labels).float().mean() < 0.95
