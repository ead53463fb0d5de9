"""A picture of a batch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lightning_qdaq.errors import ArgumentError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_IMAGES = 1024
_CHANNELS = (1, 3, 4)


def plot_samples(
    x: Any,
    y: Any,
    *,
    classes: Sequence[str] | Mapping[int, str] | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
) -> Figure:
    """Return a Matplotlib figure with a grid of images, each under its label.

    It holds up to 1,024. Save it, or end a notebook's cell with it: ``pyplot.show()`` does not
    know of it.

    Args:
        x: Tensors or arrays as ``[N, C, H, W]``, ``[N, H, W, C]`` or ``[N, H, W]``. Values
            outside 0 to 1 (0 to 255 for ``uint8``) are scaled to fit.
        y: A label for each image: an index, a text, or a row of class scores.
        classes: The name of each index.
        mean: With ``std``, the normalisation to undo, per channel or for all.
        std: See ``mean``.

    Example:
        >>> figure = plot_samples(np.zeros((2, 3, 8, 8)), [1, 0], classes=["cat", "dog"])
        >>> [axes.get_title() for axes in figure.axes]
        ['dog', 'cat']
    """
    images, titles = _channels_last(_as_array(x)), _titles(_as_array(y), classes)
    if len(images) != len(titles):
        raise ArgumentError(f"There are {len(images)} images, but {len(titles)} labels.")
    if not 1 <= len(images) <= _MOST_IMAGES:
        raise ArgumentError(
            f"A figure holds 1 to {_MOST_IMAGES} images, not {len(images)}. Pass a slice of both."
        )
    images = _to_unit_range(images, mean, std)

    from matplotlib import pyplot

    columns = math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    # Going through pyplot lets a notebook show the figure; closing it there shows it only once.
    figure = pyplot.figure(figsize=(1.3 * columns, 1.5 * rows))
    pyplot.close(figure)
    figure.subplots_adjust(0.01, 0.01, 0.99, 1 - 0.2 / rows, wspace=0.1, hspace=0.25)
    for place, (image, title) in enumerate(zip(images, titles, strict=True), start=1):
        axes = figure.add_subplot(rows, columns, place)
        axes.imshow(image, cmap="gray", vmin=0, vmax=1)
        axes.set_title(title, fontsize=9, pad=3, parse_math=False)
        axes.set_axis_off()
    return figure


def _as_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        tensor = values.detach().cpu()
        return np.asarray(tensor.float() if tensor.is_floating_point() else tensor)
    if isinstance(values, list | tuple):
        items = [_as_array(item) for item in values]
        shapes = {item.shape for item in items}
        if len(shapes) > 1:
            raise ArgumentError(f"All items must have one shape, but there are {sorted(shapes)}.")
        return np.array(items)
    return np.asarray(values)


def _titles(labels: NDArray[Any], classes: Sequence[str] | Mapping[int, str] | None) -> list[str]:
    if labels.ndim == 2 and labels.shape[1] > 1:
        labels = labels.argmax(axis=1)
    values = labels.reshape(-1).tolist()
    if classes is None or labels.dtype.kind == "U":
        return [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
    names = classes if isinstance(classes, Mapping) else dict(enumerate(classes))
    for value in values:
        if value not in names:
            raise ArgumentError(f"Label {value} has no name among the {len(names)} classes.")
    return [str(names[value]) for value in values]


def _channels_last(images: NDArray[Any]) -> NDArray[Any]:
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[1] in _CHANNELS:
        return images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] in _CHANNELS:
        return images
    raise ArgumentError(
        f"x must be a batch [N, C, H, W] with 1, 3 or 4 channels, not of shape {images.shape}."
    )


def _to_unit_range(images: NDArray[Any], mean: Any, std: Any) -> NDArray[Any]:
    if images.dtype == np.uint8:  # Bytes are raw pixels, which no normalisation has touched.
        return np.asarray(images / 255)
    images = images.astype(np.float32)
    if mean is not None or std is not None:
        channels = images.shape[-1]
        images = images * _per_channel("std", std, 1, channels)
        images = images + _per_channel("mean", mean, 0, channels)
    finite = images[np.isfinite(images)]
    low, high = finite.min(initial=0), finite.max(initial=1)
    return np.asarray(np.clip((images - low) / (high - low), 0, 1))


def _per_channel(name: str, given: Any, default: float, channels: int) -> NDArray[Any]:
    values: NDArray[Any] = _as_array(default if given is None else given).reshape(-1)
    if len(values) not in (1, channels):
        raise ArgumentError(f"{name} has {len(values)} values, for {channels} channel(s).")
    return values
