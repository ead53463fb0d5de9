import numpy as np
import pytest
import torch
from matplotlib import pyplot

from lightning_qdaq import ArgumentError, plot_samples

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 6, 5, 3), dtype=np.uint8)
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255
MEAN, STD = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.1, 0.2, 0.3])
NORMALISED = (IMAGES - MEAN[:, None, None]) / STD[:, None, None]


def shown(figure):
    return np.stack([axes.images[0].get_array() for axes in figure.axes])


def titles(figure):
    return [axes.get_title() for axes in figure.axes]


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (PIXELS, {}),
        (list(IMAGES), {}),
        (IMAGES.bfloat16().requires_grad_(), {}),
        (NORMALISED, {"mean": MEAN.tolist(), "std": STD}),
    ],
    ids=["bytes", "a list", "bfloat16 with a graph", "normalised"],
)
def test_every_form_shows_the_same_pixels(x, options):
    figure = plot_samples(x, torch.tensor([2, 0, 1]), **options)
    np.testing.assert_allclose(shown(figure), PIXELS / 255, atol=0.005)
    assert titles(figure) == ["2", "0", "1"]


def test_grey_images_work_and_values_out_of_range_are_scaled_to_fit():
    for x in (NORMALISED[:, 0], NORMALISED[:, :1]):
        images = shown(plot_samples(x, range(3)))
        assert (images.shape, images.min(), images.max()) == ((3, 6, 5), 0, 1)


def test_labels_are_named_and_stay_text(tmp_path):
    classes = ["cat", r"$\oops$", "dog"]
    assert titles(plot_samples(IMAGES, classes)) == classes
    figure = plot_samples(IMAGES, torch.eye(3), classes=classes)
    assert titles(figure) == classes
    figure.savefig(tmp_path / "grid.png")
    assert not pyplot.fignum_exists(figure.number)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (IMAGES, [0], {}, "3 images, but 1 labels"),
        (IMAGES[:0], [], {}, "1 to 1024"),
        (torch.ones(3, 4), [0, 1, 2], {}, "must be a batch"),
        (torch.tensor(1), [0], {}, "must be a batch"),
        ([IMAGES[0], IMAGES[0, :, :2]], [0, 1], {}, "one shape"),
        (IMAGES, [0, 1, -1], {"classes": "ab"}, "Label -1"),
        (IMAGES, [0, 1, 2], {"mean": [0, 0]}, "mean has 2"),
    ],
)
def test_a_bad_batch_is_explained(x, y, options, message):
    with pytest.raises(ArgumentError, match=message):
        plot_samples(x, y, **options)
