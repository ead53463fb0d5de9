"""Shifts, mirrors and cuts a batch on the CPU, by copying runs of bytes instead of pixels."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lightning_qdaq.datamodules.catalog import IMAGE_BYTES, SHAPE, SIDE
from lightning_qdaq.datamodules.images import Integers, Pixels, PixelStore

_LINE = np.dtype(f"V{SIDE}")
_LINES = IMAGE_BYTES // SIDE


def shifted(store: PixelStore, rows: Integers, shifts: Integers) -> Callable[[slice], Pixels]:
    """Return what gathers a stretch of ``rows``, shifted, with rims that do not belong there.

    No padded copy is needed: among images stored end to end, the 3,072 bytes that start a little
    before or after one are that image shifted.
    """
    if not isinstance(store, np.ndarray):

        def compute(span: slice) -> Pixels:
            count = len(rows[span])
            return shifted(store[rows[span]], np.arange(count), shifts[span])(slice(0, count))

        return compute

    last = store.size - IMAGE_BYTES
    windows: Pixels = np.ndarray((last + 1, IMAGE_BYTES), np.uint8, store.data, strides=(1, 1))
    wanted = rows * IMAGE_BYTES + shifts
    starts = wanted.clip(0, last)
    without_neighbour = np.flatnonzero(starts != wanted).tolist()  # The first and the last image.

    def gather(span: slice) -> Pixels:
        crops: Pixels = windows[starts[span]]
        for place in without_neighbour:
            if span.start <= place < span.stop:
                crops[place - span.start] = np.roll(crops[place - span.start], -shifts[place])
        return crops.reshape(-1, *SHAPE)

    return gather


class Reflection:
    """Fills the rims of shifted images with mirror images of what lies next to them.

    Args:
        origins: For each shift along an axis, the place in the shifted image that each place
            takes its pixel from.
    """

    def __init__(self, origins: Integers) -> None:
        self._origins = origins
        self._in_rim = origins != np.arange(SIDE)
        self._lines = np.concatenate([origins + start for start in range(0, _LINES, SIDE)], axis=1)

    def fill_rims(self, crops: Pixels, shifts: Integers) -> Pixels:
        """``shifts`` numbers the pairs of a vertical and a horizontal one, row by row."""
        down, right = np.divmod(shifts, len(self._origins))
        lines = self._lines.take(down, axis=0)
        lines += np.arange(0, lines.size, _LINES)[:, None]
        filled: Pixels = crops.reshape(-1, SIDE).take(lines, axis=0)
        image, column = np.divmod(np.flatnonzero(self._in_rim.take(right, axis=0)), SIDE)
        filled[image, :, column] = filled[image, :, self._origins[right[image], column]]
        return filled.reshape(-1, *SHAPE)


def mirror(pixels: Pixels, chosen: Integers) -> None:
    """Flip the chosen images from left to right, in place.

    Reversing single bytes is slow. So this reverses all of them at once, in words of 8 bytes whose
    byte order it swaps, and then puts the lines of 32 bytes back in their order.
    """
    images = pixels.reshape(-1, IMAGE_BYTES)
    backwards = images.take(chosen, axis=0).reshape(-1).view(">u8")[::-1].astype("<u8").view(_LINE)
    countdown = _countdown(len(images) * _LINES)
    lines = backwards.take(countdown[len(countdown) - len(backwards) :], mode="clip")
    images[chosen] = lines.view(np.uint8).reshape(-1, IMAGE_BYTES)


@functools.lru_cache(maxsize=8)
def _countdown(count: int) -> Integers:
    """``take`` with these is three times as fast as a copy of a reversed view."""
    return np.arange(count - 1, -1, -1)


def zero_squares(images: NDArray[np.float32], side: int, places: Integers) -> None:
    """``places`` numbers the squares that lie within an image, row by row."""
    corners = SIDE - side + 1
    top, left = np.divmod(places, corners)
    image, channel, row, column = images.strides
    # A line of a square is one item, so NumPy writes it in one go.
    squares: NDArray[np.void] = np.ndarray(
        (len(images), corners, corners, 3, side),
        f"V{side * images.itemsize}",
        images.data,
        strides=(image, row, column, channel, row),
    )
    squares[np.arange(len(images)), top, left] = np.zeros((), squares.dtype)
