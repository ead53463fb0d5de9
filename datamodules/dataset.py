"""Part of a data set with its recipe or transform, as a map-style dataset."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lightning_qdaq.datamodules import arguments
from lightning_qdaq.datamodules.augment import CropAndFlip, Recipe
from lightning_qdaq.datamodules.images import Integers, Pixels
from lightning_qdaq.datamodules.randomness import stream
from lightning_qdaq.datamodules.resnet import BlurJitterCrop, CentreCrop
from lightning_qdaq.datamodules.source import Source
from lightning_qdaq.errors import ArgumentError

Transform = Callable[[Any], Any]

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Recipes:
    train: type[Recipe]
    evaluate: type[Recipe]


_RECIPES = {
    "standard": Recipes(CropAndFlip, Recipe),
    "none": Recipes(Recipe, Recipe),
    "resnet50": Recipes(BlurJitterCrop, CentreCrop),
}


def recipes(name: object) -> Recipes:
    if isinstance(name, str) and name in _RECIPES:
        return _RECIPES[name]
    known = ", ".join(f'"{known}"' for known in _RECIPES)
    raise ArgumentError(f"There is no recipe {name!r}: pass one of {known}.")


class ImageDataset(Dataset[tuple[Any, int]]):
    """Some rows of a data set, as ``(image, label)``.

    Attributes:
        classes: The class names, by label.
        targets: Each image's label.
        transform: What turns a PIL image into a sample, or ``None`` for the recipe.
    """

    def __init__(
        self, source: Source, rows: Integers, recipe: type[Recipe], transform: Transform | None
    ) -> None:
        self._source = source
        self._rows = rows
        self._make_recipe = recipe
        self._recipes: dict[torch.device, Recipe] = {}
        self.transform = transform

    @property
    def classes(self) -> list[str]:
        return list(self._source.images().classes)

    @property
    def targets(self) -> list[int]:
        targets: list[int] = self.labels(np.arange(len(self))).tolist()
        return targets

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self._samples(np.array([operator.index(index)]))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        """Serve a ``DataLoader`` a whole batch at a time."""
        return self._samples(np.asarray(indices))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recipes": {}}

    def pixels(self, indices: Integers) -> Pixels:
        return self._source.images().pixels[self._rows[indices]]

    def labels(self, indices: Integers) -> Integers:
        return self._source.images().labels[self._rows[indices]]

    def recipe(self, device: torch.device) -> Recipe:
        if device not in self._recipes:
            self._recipes[device] = self._make_recipe(self._source.spec, device)
        return self._recipes[device]

    def augmented(self, indices: Integers, parameters: NDArray[Any]) -> Tensor:
        store = self._source.images().pixels
        return self.recipe(CPU).on_host(store, self._rows[indices], parameters)

    def _samples(self, indices: Integers) -> list[tuple[Any, int]]:
        images: Sequence[Any]
        if self.transform is None:
            images = self.augmented(indices, self._draw(len(indices))).unbind()
        else:
            pixels = self.pixels(indices).transpose(0, 2, 3, 1)
            images = [self.transform(Image.fromarray(image)) for image in pixels]
        return list(zip(images, self.labels(indices).tolist(), strict=True))

    def _draw(self, count: int) -> NDArray[Any]:
        recipe = self.recipe(CPU)
        # Like torchvision's transforms it follows PyTorch's generator, which workers seed apart.
        seed = int(torch.randint(2**62, (), device=CPU)) if recipe.is_random else 0
        return recipe.draw(stream(seed), count)


def load_dataset(
    name: str,
    train: bool = True,
    path_to_store: str | os.PathLike[str] = "./data/",
    transform: Transform | None = None,
    *,
    download: bool = True,
    mirrors: Sequence[str] | str | None = None,
    verify: bool = True,
) -> ImageDataset:
    """Return the training or test set as a map-style dataset of ``(image, label)``.

    Images go through ``transform``, which takes a PIL image, or else the ``"resnet50"`` recipe.
    ``path_to_store`` is the ``root`` of ``CIFARDataModule``, which explains the other arguments.

    >>> image, label = load_dataset("synthetic", train=False)[0]
    >>> image.shape
    torch.Size([3, 224, 224])
    """
    train = arguments.flag("train", train)
    transform = arguments.transform("transform", transform)
    source = Source.checked(name, path_to_store, download=download, mirrors=mirrors, verify=verify)
    both = recipes("resnet50")
    rows = source.images().rows(train=train)
    return ImageDataset(source, rows, both.train if train else both.evaluate, transform)
