import itertools

import numpy as np
import pytest
import torch
from hypothesis import example, given, strategies as st
from torchvision.transforms import functional

from lightning_qdaq.datamodules import Recipe
from lightning_qdaq.datamodules.augmentation.augment import ShiftFlipCut
from lightning_qdaq.datamodules.catalog import CIFAR10
from lightning_qdaq.datamodules.randomness import stream

PIXELS = np.random.default_rng(0).integers(1, 256, size=(3, 3, 32, 32), dtype=np.uint8)


def pipeline(recipe):
    return ShiftFlipCut(recipe, CIFAR10, torch.device("cpu"))


def by_torchvision(image, recipe, crop, flip, square):
    mode = "constant" if recipe.padding == "zeros" else "reflect"
    padded = functional.pad(torch.from_numpy(image), [recipe.translate], padding_mode=mode)
    image = functional.crop(padded, *divmod(crop, 2 * recipe.translate + 1), 32, 32)
    image = functional.hflip(image) if flip else image
    image = functional.normalize(image / 255, CIFAR10.mean, CIFAR10.std)
    corner = divmod(square, 33 - recipe.cutout)
    return functional.erase(image, *corner, recipe.cutout, recipe.cutout, 0)


def assert_both_routes_match_torchvision(recipe, pixels, rows, parameters):
    expected = [
        by_torchvision(pixels[row], recipe, *drawn[1:])
        for row, drawn in zip(rows, parameters.tolist(), strict=True)
    ]
    make = pipeline(recipe).on_host(pixels, rows, parameters)
    on_host = torch.cat([make(slice(start, start + 50)) for start in range(0, len(rows), 50)])
    torch.testing.assert_close(on_host, torch.stack(expected))
    on_device = pipeline(recipe)(torch.from_numpy(pixels[rows]), torch.from_numpy(parameters))
    assert torch.equal(on_device, on_host)


def test_all_162_crops_and_flips_are_equally_likely():
    _, counts = np.unique(pipeline(Recipe()).draw(stream(0), 162_000), axis=0, return_counts=True)
    assert len(counts) == 162
    assert 850 < counts.min() <= counts.max() < 1150


def test_every_square_within_the_image_is_equally_likely():
    squares = pipeline(Recipe(cutout=30)).draw(stream(0), 9000)[:, 3]
    assert np.bincount(squares).tolist() == pytest.approx([1000] * 9, abs=120)


@pytest.mark.parametrize(("row", "padding"), [*itertools.product(range(3), ["zeros", "reflect"])])
def test_every_crop_and_flip_is_torchvisions_by_both_routes(row, padding):
    recipe = Recipe(padding=padding)
    parameters = np.unique(pipeline(recipe).draw(stream(0), 5000), axis=0)
    assert_both_routes_match_torchvision(recipe, PIXELS, np.full(162, row), parameters)


@given(
    st.builds(
        Recipe,
        st.integers(0, 31),
        st.sampled_from(["zeros", "reflect"]),
        st.sampled_from(["random", "none"]),
        st.integers(0, 32),
    )
)
@example(Recipe(15, "reflect", cutout=32))
@example(Recipe(16, "reflect", cutout=1))
def test_any_recipe_is_torchvisions_by_both_routes(recipe):
    parameters = pipeline(recipe).draw(stream(0), 24)
    assert parameters[:, 2].any() == (recipe.flip == "random")
    assert_both_routes_match_torchvision(recipe, PIXELS, np.arange(24) % 3, parameters)


@pytest.mark.parametrize("flip", [0, 1])
def test_a_batch_of_one_works_and_leaves_the_data_alone(flip):
    pixels, parameters = PIXELS[:1].copy(), np.array([[-4 * 32 - 4, 0, flip, 0]])
    assert_both_routes_match_torchvision(Recipe(), pixels, np.array([0]), parameters)
    assert np.array_equal(pixels, PIXELS[:1])
