import numpy as np
import pytest
import torch
from torchvision.transforms import functional

from lightning_qdaq.datamodules.augment import CropAndFlip
from lightning_qdaq.datamodules.catalog import CIFAR10
from lightning_qdaq.datamodules.randomness import stream

PIXELS = np.random.default_rng(0).integers(1, 256, size=(3, 3, 32, 32), dtype=np.uint8)


@pytest.fixture
def recipe():
    return CropAndFlip(CIFAR10, torch.device("cpu"))


def by_torchvision(image, mask, flip):
    padded = functional.pad(torch.from_numpy(image), [4])
    crop = functional.crop(padded, *divmod(int(mask), 9), 32, 32)
    crop = functional.hflip(crop) if flip else crop
    return functional.normalize(crop / 255, CIFAR10.mean, CIFAR10.std)


def test_all_162_crops_and_flips_are_equally_likely(recipe):
    _, counts = np.unique(recipe.draw(stream(0), 162_000), axis=0, return_counts=True)
    assert len(counts) == 162
    assert 850 < counts.min() <= counts.max() < 1150


@pytest.mark.parametrize("row", range(3))
def test_every_crop_and_flip_is_torchvisions_by_both_routes(row, recipe):
    parameters = np.unique(recipe.draw(stream(0), 5000), axis=0)
    rows = np.full(162, row)
    expected = torch.stack([by_torchvision(PIXELS[row], *drawn[1:]) for drawn in parameters])
    on_host = recipe.on_host(PIXELS, rows, parameters)
    torch.testing.assert_close(on_host, expected)
    assert torch.equal(
        recipe(torch.from_numpy(PIXELS[rows]), torch.from_numpy(parameters)), on_host
    )


@pytest.mark.parametrize("flip", [0, 1])
def test_a_batch_of_one_works_and_leaves_the_data_alone(flip, recipe):
    pixels = PIXELS[:1].copy()
    parameters = np.array([[-4 * 32 - 4, 0, flip]])
    image = recipe.on_host(pixels, np.array([0]), parameters)[0]
    torch.testing.assert_close(image, by_torchvision(PIXELS[0], 0, flip))
    assert np.array_equal(pixels, PIXELS[:1])
