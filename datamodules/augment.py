"""The recipes: from a batch of uint8 images to normalised floats, on any device.

A recipe is a pure function of the pixels and of one row of parameters per image. The parameters
are drawn on the host, a whole epoch at a time, so a step neither draws nor copies anything, and a
GPU gets the same augmentations as a CPU.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_qdaq.datamodules.catalog import IMAGE_BYTES, SHAPE, SIDE, Spec
from lightning_qdaq.datamodules.images import Integers, Pixels, PixelStore

_PAD = 4
_SHIFTS = 2 * _PAD + 1


class Recipe:
    """Only normalises, in the steps of ``ToTensor`` and ``Normalize``, and so equal to the bit."""

    is_random = False

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self._device = device
        self._mean = self._constant(spec.mean).view(3, 1, 1)
        self._std = self._constant(spec.std).view(3, 1, 1)
        self._white = self._constant([255])  # CUDA would multiply by a plain number's reciprocal.

    def draw(self, random: np.random.RandomState, count: int) -> NDArray[Any]:
        """Return the parameters of ``count`` images."""
        return np.empty((count, 0), np.float32)

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        """Return float32 images. Both arguments are on the recipe's device."""
        return pixels.to(torch.float32).div_(self._white).sub_(self._mean).div_(self._std)

    def on_host(self, store: PixelStore, rows: Integers, parameters: NDArray[Any]) -> Tensor:
        """Gather ``rows`` and call the recipe, which is on the CPU."""
        return self(torch.from_numpy(store[rows]), torch.from_numpy(parameters))

    def _constant(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)


class CropAndFlip(Recipe):
    """Pads by 4 with black, crops at random, flips half of the images, and normalises.

    No padded copy is made. Among images stored end to end, the 3,072 bytes that start a little
    before or after one are that image shifted, with a rim of other pixels, which a mask blackens.
    """

    is_random = True

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        # At full size, because addcmul is not vectorised over an operand that it broadcasts.
        self._scale = (1 / (255 * self._std)).expand(SHAPE).contiguous()
        self._offset = (-self._mean / self._std).expand(SHAPE).contiguous()

        origin = np.arange(SIDE) + np.arange(-_PAD, _PAD + 1)[:, None]
        inside = np.where((origin >= 0) & (origin < SIDE), 255, 0).astype(np.uint8)
        masks = inside[:, None, :, None] & inside[None, :, None, :]
        self._masks = torch.from_numpy(masks.reshape(-1, 1, SIDE, SIDE)).to(device)

    def draw(self, random: np.random.RandomState, count: int) -> NDArray[Any]:
        """Return each image's shift in bytes, the number of its mask, and whether it is flipped."""
        flip, mask = np.divmod(np.arange(2 * _SHIFTS**2, dtype=np.int64), _SHIFTS**2)
        down, right = np.divmod(mask, _SHIFTS)
        choices = np.stack([(down - _PAD) * SIDE + right - _PAD, mask, flip], axis=1)
        return choices.take(random.randint(len(choices), size=count), axis=0)

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        shift, mask, flip = parameters.unbind(1)
        origin = (torch.arange(IMAGE_BYTES, device=self._device) + shift[:, None]) % IMAGE_BYTES
        crops = pixels.flatten(1).gather(1, origin).view_as(pixels)
        crops &= self._masks.index_select(0, mask)
        return self._normalise(torch.where(flip.view(-1, 1, 1, 1) > 0, crops.flip(3), crops))

    def on_host(self, store: PixelStore, rows: Integers, parameters: NDArray[Any]) -> Tensor:
        """The same with whole images as the unit of copying, which a CPU does far faster."""
        shift, mask, flip = parameters.T
        if not isinstance(store, np.ndarray):
            store, rows = store[rows], np.arange(len(rows))
        crops = _gather_shifted(store, rows, shift)
        crops &= self._masks.numpy().take(mask, axis=0)
        _mirror(crops, flip.nonzero()[0])
        return self._normalise(torch.from_numpy(crops))

    def _normalise(self, crops: Tensor) -> Tensor:
        images = crops.to(torch.float32)
        return torch.addcmul(self._offset, images, self._scale, out=images)


def _gather_shifted(pixels: Pixels, rows: Integers, shifts: Integers) -> Pixels:
    last = pixels.size - IMAGE_BYTES
    windows: Pixels = np.ndarray((last + 1, IMAGE_BYTES), np.uint8, pixels.data, strides=(1, 1))
    starts = rows * IMAGE_BYTES + shifts
    inside = np.minimum(np.maximum(starts, 0), last)
    crops: Pixels = windows[inside]
    for index in (inside != starts).nonzero()[0]:  # The first and last image lack a neighbour.
        crops[index] = np.roll(crops[index], -shifts[index])
    return crops.reshape(-1, *SHAPE)


def _mirror(pixels: Pixels, chosen: Integers) -> None:
    """Flip the chosen images from left to right, in place.

    Reversing single bytes is slow. So this reverses each whole image, in words of 8 bytes whose
    byte order it swaps, and then puts the lines of 32 bytes back in their order.
    """
    lines = pixels.reshape(-1, IMAGE_BYTES).view(f"V{SIDE}")
    backwards = lines[chosen].view(">u8")[:, ::-1].astype("<u8")
    lines[chosen] = backwards.view(lines.dtype)[:, ::-1]
