"""The recipes: from a batch of uint8 images to normalised floats, on any device.

A recipe is a pure function of the pixels and of one row of parameters per image. The parameters
are drawn on the host, a whole epoch at a time, so a step neither draws nor copies anything, and a
GPU gets the same augmentations as a CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_qdaq.datamodules.catalog import IMAGE_BYTES, SHAPE, SIDE, Spec


class Recipe(Protocol):
    is_random: bool

    def draw(self, random: np.random.RandomState, count: int) -> NDArray[Any]:
        """Return the parameters of ``count`` images."""

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        """Return float32 images. ``pixels`` and ``parameters`` are on the recipe's device."""


RecipeFactory = Callable[[Spec, torch.device], Recipe]


def constant(values: object, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


class Normalise:
    """``ToTensor`` and ``Normalize``, step for step, so that the result is equal to the bit."""

    is_random = False

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self._mean = constant(spec.mean, device).view(3, 1, 1)
        self._std = constant(spec.std, device).view(3, 1, 1)
        self._white = constant([255], device)  # CUDA multiplies by a plain number's reciprocal.

    def draw(self, random: np.random.RandomState, count: int) -> NDArray[Any]:
        return np.empty((count, 0), np.float32)

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        return pixels.to(torch.float32).div_(self._white).sub_(self._mean).div_(self._std)


class CropAndFlip:
    """Pads by 4 with black, crops at random, flips half of the images, and normalises.

    No padded copy is made. In the flat batch, the 3,072 bytes that start a little before or after
    an image are that image shifted, with a rim of its neighbours' pixels, which a mask blackens.
    """

    is_random = True

    _PAD = 4
    _SHIFTS = 2 * _PAD + 1
    _MARGIN = _PAD * (SIDE + 1)

    def __init__(self, spec: Spec, device: torch.device) -> None:
        mean, std = np.array(spec.mean), np.array(spec.std)
        self._scale = constant(1 / (255 * std), device).view(3, 1, 1)
        self._offset = constant(-mean / std, device).view(3, 1, 1)

        source = np.arange(SIDE) + np.arange(-self._PAD, self._PAD + 1)[:, None]
        inside = ((source >= 0) & (source < SIDE)).astype(np.uint8) * 255
        masks = inside[:, None, :, None] & inside[None, :, None, :]
        self._masks = torch.from_numpy(masks.reshape(-1, 1, SIDE, SIDE)).to(device)

    def draw(self, random: np.random.RandomState, count: int) -> NDArray[Any]:
        choice = np.arange(2 * self._SHIFTS**2)
        flip, mask = np.divmod(choice, self._SHIFTS**2)
        down, right = np.divmod(mask, self._SHIFTS)
        table = np.stack([down * SIDE + right, mask, flip], axis=1).astype(np.int64)
        return table[random.randint(len(table), size=count)]

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        shift, mask, flip = parameters.unbind(1)
        size = pixels.numel()
        flat = pixels.new_empty(2 * size + 2 * self._MARGIN)
        both = flat[self._MARGIN : -self._MARGIN].view(2, -1, *SHAPE)
        both[0] = pixels
        both[1] = pixels.flip(3)
        starts = torch.arange(0, size, IMAGE_BYTES, device=pixels.device).add_(shift)
        crops = flat.unfold(0, IMAGE_BYTES, 1).index_select(0, starts.add_(flip, alpha=size))
        crops = crops.view(-1, *SHAPE).bitwise_and_(self._masks.index_select(0, mask))
        images = crops.to(torch.float32)
        return images.mul_(self._scale).add_(self._offset)
