"""Carries out recipes: from a batch of uint8 images to normalised floats, on any device.

A pipeline is a pure function of the pixels and of one row of parameters per image. The parameters
are drawn on the host, a whole epoch at a time, so a step neither draws nor copies anything, and a
GPU gets the same augmentations as a CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_qdaq.datamodules.augmentation import bytewise
from lightning_qdaq.datamodules.catalog import SHAPE, SIDE, Spec
from lightning_qdaq.datamodules.images import Integers, PixelStore
from lightning_qdaq.datamodules.recipe import Recipe

MakeImages = Callable[[slice], Tensor]


class Pipeline:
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

    def alternate(
        self, parameters: NDArray[Any], order: Integers, random: np.random.RandomState, turn: int
    ) -> None:
        """Overwrite the parameters that take turns from one pass over all images to the next.

        Args:
            order: The image that each row is for.
            random: Gives the same numbers in every pass.
            turn: Grows by one with each pass.
        """

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        """Return float32 images. Both arguments are on the pipeline's device."""
        return pixels.to(torch.float32).div_(self._white).sub_(self._mean).div_(self._std)

    def on_host(self, store: PixelStore, rows: Integers, parameters: NDArray[Any]) -> MakeImages:
        """Return what finishes a stretch of ``rows`` on the CPU.

        All that can be is worked out here, for the whole pass: a batch pushes everything else out
        of the processor's cache, so each small step between two batches is slow.
        """
        drawn = torch.from_numpy(parameters)
        return lambda span: self(torch.from_numpy(store[rows[span]]), drawn[span])

    def _constant(self, values: object, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)


class ShiftFlipCut(Pipeline):
    """A ``Recipe``: pads, crops at random, mirrors, normalises, and cuts out a square."""

    is_random = True

    def __init__(self, recipe: Recipe, spec: Spec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._recipe = recipe
        # At full size, because addcmul is not vectorised over an operand that it broadcasts.
        self._scale = (1 / (255 * self._std)).expand(SHAPE).contiguous()
        self._offset = (-self._mean / self._std).expand(SHAPE).contiguous()

        # Along either axis, and for each shift: where each pixel comes from.
        self._shifts = np.arange(-recipe.translate, recipe.translate + 1)
        origins = np.arange(SIDE) + self._shifts[:, None]
        reflected = SIDE - 1 - np.abs(SIDE - 1 - np.abs(origins))
        self._origins = self._constant(reflected, torch.int64)
        self._reflection = bytewise.Reflection(reflected - self._shifts[:, None])
        inside = np.where(origins == reflected, 255, 0).astype(np.uint8)
        masks = inside[:, None, :, None] & inside[None, :, None, :]
        self._host_masks = masks.reshape(-1, 1, SIDE, SIDE)
        self._masks = self._constant(self._host_masks, torch.uint8)

        self._corners = SIDE - recipe.cutout + 1
        from_corner = np.arange(SIDE) - np.arange(self._corners)[:, None]
        self._cut = self._constant((from_corner >= 0) & (from_corner < recipe.cutout), torch.bool)

    def draw(self, random: np.random.RandomState, count: int) -> NDArray[Any]:
        """Return each image's shift in bytes, its crop, whether it is mirrored, and its square.

        Crops and squares are numbered row by row. What is drawn, and in which order, is fixed:
        a seed gives the same batches in every release.
        """
        crops = len(self._shifts) ** 2
        flip, crop = np.divmod(np.arange(2 * crops, dtype=np.int64), crops)
        down, right = self._shifts[np.stack(np.divmod(crop, len(self._shifts)))]
        flip *= self._recipe.flip != "none"
        choices = np.stack([down * SIDE + right, crop, flip, np.zeros_like(crop)], axis=1)
        parameters = choices.take(random.randint(len(choices), size=count), axis=0)
        if self._recipe.cutout:
            parameters[:, 3] = random.randint(self._corners**2, size=count)
        return parameters

    def alternate(
        self, parameters: NDArray[Any], order: Integers, random: np.random.RandomState, turn: int
    ) -> None:
        if self._recipe.flip == "alternate":
            parameters[:, 2] = (random.randint(2, size=len(order))[order] + turn) & 1

    def __call__(self, pixels: Tensor, parameters: Tensor) -> Tensor:
        _, crop, flip, square = parameters.unbind(1)
        rows, columns = _per_axis(self._origins, crop)
        crops = pixels.gather(2, rows.expand_as(pixels)).gather(3, columns.expand_as(pixels))
        if self._recipe.padding == "zeros":
            crops &= self._masks.index_select(0, crop)
        images = self._normalise(torch.where(flip.view(-1, 1, 1, 1) > 0, crops.flip(3), crops))
        if self._recipe.cutout:
            images.masked_fill_(torch.logical_and(*_per_axis(self._cut, square)), 0)
        return images

    def on_host(self, store: PixelStore, rows: Integers, parameters: NDArray[Any]) -> MakeImages:
        """The same with whole images and lines as the units of copying, which is far faster."""
        reflects = self._recipe.padding == "reflect"
        if reflects and 2 * self._recipe.translate >= SIDE:  # The crop lacks what its rim shows.
            return super().on_host(store, rows, parameters)
        shift, crop, flip, square = np.ascontiguousarray(parameters.T)
        gather, side = bytewise.shifted(store, rows, shift), self._recipe.cutout

        def make(span: slice) -> Tensor:
            pixels = gather(span)
            if reflects:
                pixels = self._reflection.fill_rims(pixels, crop[span])
            crops = torch.from_numpy(pixels)
            if not reflects:
                crops.bitwise_and_(torch.from_numpy(self._host_masks.take(crop[span], axis=0)))
            bytewise.mirror(pixels, flip[span].nonzero()[0])
            images = self._normalise(crops)
            if side:
                bytewise.zero_squares(images.numpy(), side, square[span])
            return images

        return make

    def _normalise(self, crops: Tensor) -> Tensor:
        images = crops.to(torch.float32)
        return torch.addcmul(self._offset, images, self._scale, out=images)


def _per_axis(table: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Look up each number's row and column in ``table``, shaped to run along an image's axes."""
    rows = table.index_select(0, numbers // len(table))
    columns = table.index_select(0, numbers % len(table))
    return rows.view(-1, 1, SIDE, 1), columns.view(-1, 1, 1, SIDE)
