"""A data set's contents, whichever form they were read from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Integers = NDArray[np.int64]


class PixelStore(Protocol):
    """An array of shape [N, 3, 32, 32], or something that computes its rows on demand."""

    def __getitem__(self, rows: Integers, /) -> Pixels: ...


@dataclass(frozen=True, eq=False)
class Images:
    """The training images, followed by the test images."""

    pixels: PixelStore
    labels: Integers
    train_count: int
    classes: tuple[str, ...]

    def rows(self, *, train: bool) -> Integers:
        bounds = (0, self.train_count) if train else (self.train_count, len(self.labels))
        return np.arange(*bounds, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class StoredImages(Images):
    pixels: Pixels
