"""The ``"resnet50"`` recipe on whole batches, with random parameters per image.

Blurring, flipping, resizing and cropping are linear along each axis, so each image gets its own
small matrices. Everything else happens at 32×32, and only the last product is 224×224.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_qdaq.datamodules.augmentation.augment import Pipeline
from lightning_qdaq.datamodules.catalog import SIDE, Spec

_RESIZED, _CROPPED = 256, 224
_POSITIONS = _RESIZED - _CROPPED + 1
_TAPS = np.arange(-2, 3)
_SIGMA = (0.1, 2.0)  # The default of torchvision's GaussianBlur.
_BRIGHTNESS, _HUE = 0.5, 0.3


class CentreCrop(Pipeline):
    """Resizes to 256, crops the middle 224 and normalises."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._centre = self._constant(_crop_matrices()[_POSITIONS // 2])

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        return _along_axes(super().__call__(pixels, parameters), self._centre, self._centre)


class BlurJitterCrop(Pipeline):
    """Blurs, jitters brightness and hue, flips both ways, resizes, crops and normalises."""

    is_random = True

    def __init__(self, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        crops = _crop_matrices()
        self._crops = self._constant(np.concatenate([crops, crops[:, :, ::-1]]))
        last = SIDE - 1
        reflected = last - np.abs(last - np.abs(np.arange(SIDE) + _TAPS[:, None]))
        self._taps = self._constant(np.eye(SIDE)[reflected])
        self._squares = self._constant(_TAPS**2)
        self._sectors = self._constant([5, 3, 1]).view(3, 1, 1)

    def draw(self, random: np.random.RandomState, count: int) -> NDArray[Any]:
        """Return the blur's sigma, brightness before and after the hue, the hue, and two crops.

        A crop is its offset, plus the number of offsets if that axis is flipped.
        """
        sigma = random.uniform(*_SIGMA, count)
        brightness = random.uniform(1 - _BRIGHTNESS, 1 + _BRIGHTNESS, count)
        first = random.rand(count) < 0.5  # ColorJitter applies its steps in random order.
        before, after = np.where(first, brightness, 1), np.where(first, 1, brightness)
        hue = random.uniform(-_HUE, _HUE, count)
        rows, columns = random.randint(2 * _POSITIONS, size=(2, count))
        return np.stack([sigma, before, after, hue, rows, columns], axis=1).astype(np.float32)

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        sigma, before, after, hue = parameters[:, :4, None, None, None].unbind(1)
        weights = torch.softmax(self._squares / (-2 * sigma.view(-1, 1) ** 2), dim=1)
        weights = weights.masked_fill_(weights < 1e-9, 0)  # Products would be denormal, and slow.
        blur = (weights[:, :, None, None] * self._taps).sum(1, keepdim=True)
        images = _along_axes(pixels.to(torch.float32).div_(self._white), blur, blur)
        images = self._turn_hue(images.mul_(before).clamp_(max=1), hue).mul_(after).clamp_(max=1)
        rows, columns = self._crops[parameters[:, 4:, None].long()].unbind(1)
        return _along_axes(images.sub_(self._mean).div_(self._std), rows, columns)

    def _turn_hue(self, images: Tensor, turns: Tensor) -> Tensor:
        """Go to HSV and back, with the hue in sixths of the circle."""
        red, green, blue = images.chunk(3, dim=1)
        value = images.amax(1, keepdim=True)
        chroma = value - images.amin(1, keepdim=True)
        hue = torch.where(
            value == red,
            green - blue,
            torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
        )
        hue = hue.div_(chroma.clamp(min=1e-12)).add_(turns, alpha=6)
        sector = hue + self._sectors
        sector -= 6 * (sector / 6).floor_()
        return value - chroma * torch.minimum(sector, 4 - sector).clamp_(0, 1)


def _crop_matrices() -> NDArray[Any]:
    """Return [offset, 224, 32]: bilinear resizing along one axis, then the crop at each offset."""
    centres = np.clip((np.arange(_RESIZED) + 0.5) * SIDE / _RESIZED - 0.5, 0, SIDE - 1)
    resize = np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(SIDE)))
    return np.stack([resize[offset : offset + _CROPPED] for offset in range(_POSITIONS)])


def _along_axes(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    shape = (len(images), 3, rows.shape[-2], columns.shape[-2])
    # NumPy asks for huge pages. With small ones, faulting in the result takes most of the time.
    out = (
        torch.from_numpy(np.empty(shape, np.float32)) if images.is_cpu else images.new_empty(shape)
    )
    with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
        return torch.matmul(rows, images @ columns.mT, out=out)
