import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.transforms import functional

from lightning_qdaq import load_dataset
from lightning_qdaq.datamodules.augmentation.resnet import BlurJitterCrop
from lightning_qdaq.datamodules.catalog import CIFAR10, SYNTHETIC
from lightning_qdaq.datamodules.randomness import stream


@pytest.fixture
def recipe():
    return BlurJitterCrop(CIFAR10, torch.device("cpu"))


def by_torchvision(pixels, sigma, before, after, hue, rows, columns):
    image = functional.gaussian_blur(pixels / 255, [5, 5], [sigma, sigma])
    image = functional.adjust_hue(functional.adjust_brightness(image, before), hue)
    image = functional.adjust_brightness(image, after)
    (vertical, top), (horizontal, left) = divmod(int(rows), 33), divmod(int(columns), 33)
    image = functional.vflip(image) if vertical else image
    image = functional.hflip(image) if horizontal else image
    image = functional.crop(functional.resize(image, [256]), top, left, 224, 224)
    return functional.normalize(image, CIFAR10.mean, CIFAR10.std)


def test_each_image_is_what_torchvision_makes_of_its_own_parameters(recipe, sample):
    pixels = torch.from_numpy(sample.train[0][:24])
    pixels[0], pixels[1], pixels[2] = 0, 255, pixels[2, 0].clone()  # Greys have no hue.
    parameters = torch.from_numpy(recipe.draw(stream(0), 24))
    for image, source, own in zip(recipe(pixels, parameters), pixels, parameters, strict=True):
        torch.testing.assert_close(image, by_torchvision(source, *own.tolist()), atol=1e-4, rtol=0)


def test_the_parameters_span_the_recipes_ranges(recipe):
    sigma, before, after, hue, rows, columns = recipe.draw(stream(0), 5000).T
    for values, span in [(sigma, (0.1, 2)), (before * after, (0.5, 1.5)), (hue, (-0.3, 0.3))]:
        assert (values.min(), values.max()) == pytest.approx(span, abs=0.01)
    assert np.mean(before == 1) == pytest.approx(0.5, abs=0.03)
    assert set(rows) == set(columns) == set(range(66))


def test_evaluation_is_torchvisions_resize_and_centre_crop():
    steps = [transforms.ToTensor(), transforms.Resize(256), transforms.CenterCrop(224)]
    theirs = transforms.Compose([*steps, transforms.Normalize(SYNTHETIC.mean, SYNTHETIC.std)])
    expected = load_dataset("synthetic", train=False, transform=theirs)[5]
    torch.testing.assert_close(load_dataset("synthetic", train=False)[5], expected)


def test_autocast_changes_nothing(recipe, sample):
    arguments = torch.from_numpy(sample.test[0][:2]), torch.from_numpy(recipe.draw(stream(0), 2))
    with torch.autocast("cpu", torch.bfloat16):
        inside = recipe(*arguments)
    assert torch.equal(inside, recipe(*arguments))
