"""Ten learnable classes of CIFAR's shape and size, computed on demand.

An image is a coloured shape on a cloudy, noisy background. Neighbouring classes overlap in colour,
so a network gets part of the way at once and needs the shapes for the rest. Each class looks the
same in a mirror, as the flips of the recipes require.

Only small banks of shapes, clouds and noise are drawn in advance, and an image is the sum of one
entry of each. So opening takes milliseconds, and the set takes almost no memory.
"""

from __future__ import annotations

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightning_qdaq.datamodules.catalog import IMAGE_BYTES, SHAPE, SIDE, SYNTHETIC
from lightning_qdaq.datamodules.images import Images, Integers, Pixels
from lightning_qdaq.datamodules.randomness import stream

_TRAIN, _TEST = 50_000, 10_000
_CLASSES = len(SYNTHETIC.classes)
_VARIANTS = 100  # Of each class, in size, hue and contrast.
_CLOUDS = 251
_HUE_SPREAD = 0.05  # Classes are 0.1 apart.
_REACH = 5  # How far a shape moves from the centre; the largest still fits.
# The brightest values of the three layers add up to 255, so their sum cannot wrap around.
_SHAPE_PEAK, _CLOUD_PEAK, _NOISE_PEAK = 115, 76, 64


@functools.cache
def synthetic_images() -> Images:
    random = stream(0)
    labels = np.concatenate([random.permutation(count) % _CLASSES for count in (_TRAIN, _TEST)])
    labels = labels.astype(np.int64)
    return Images(_Painter(labels, random), labels, _TRAIN, SYNTHETIC.classes)


class _Painter:
    def __init__(self, labels: Integers, random: np.random.RandomState) -> None:
        count = len(labels)
        # A window that starts a little early or late in the flat bank holds a shifted shape.
        margin = _REACH * (SIDE + 1)
        self._shapes = sliding_window_view(np.pad(_shapes(random).ravel(), margin), IMAGE_BYTES)
        down, right = random.randint(-_REACH, _REACH + 1, size=(2, count))
        variant = labels * _VARIANTS + random.randint(_VARIANTS, size=count)
        self._shape_of = margin + variant * IMAGE_BYTES + down * SIDE + right

        self._clouds = _clouds(random)
        self._cloud_of = random.randint(_CLOUDS, size=count)

        noise = random.randint(_NOISE_PEAK + 1, size=count + IMAGE_BYTES, dtype=np.uint8)
        self._noise = sliding_window_view(noise, IMAGE_BYTES)
        self._noise_of = random.permutation(count)

    def __getitem__(self, rows: Integers) -> Pixels:
        pixels: Pixels = self._shapes[self._shape_of[rows]]
        pixels += self._clouds[self._cloud_of[rows]]
        pixels += self._noise[self._noise_of[rows]]
        return pixels.reshape(-1, *SHAPE)


def _shapes(random: np.random.RandomState) -> Pixels:
    """Return [class, variant, channel, y, x]."""
    y, x = np.abs(np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2)
    radius = np.arange(6, 11)[:, None, None]
    distance = np.hypot(y, x)
    square = np.maximum(y, x) < radius
    outlines = np.stack(
        [
            distance < radius,
            square & ((y + 1) % 4 < 2),
            (distance < radius) & (distance > radius - 3),
            square & ((x + 1) % 4 < 2),
            square & (np.minimum(y, x) < 2),
        ]
    )
    label = np.arange(_CLASSES)[:, None]
    size = (_CLASSES, _VARIANTS)
    masks = outlines[label % len(outlines), random.randint(len(radius), size=size)]
    hue = label / _CLASSES + random.normal(0, _HUE_SPREAD, size)
    colour = (1 + np.cos(2 * np.pi * (hue[..., None] - np.arange(3) / 3))) / 2
    colour *= _SHAPE_PEAK * random.uniform(0.25, 1, (*size, 1))
    shapes: Pixels = masks[:, :, None] * colour.astype(np.uint8)[..., None, None]
    return shapes


def _clouds(random: np.random.RandomState) -> Pixels:
    """Return smooth backgrounds, one flat image a row."""
    phase, pace = random.uniform(0, 2 * np.pi, (2, 2, _CLOUDS, 3, 1))
    waves = (1 + np.sin(phase + pace * np.arange(SIDE) / SIDE)) * _CLOUD_PEAK / 4
    down, across = waves.astype(np.uint8)
    clouds: Pixels = down[..., :, None] + across[..., None, :]
    return clouds.reshape(_CLOUDS, IMAGE_BYTES)
