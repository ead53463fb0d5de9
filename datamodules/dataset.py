"""Part of a data set with its recipe or transform, as a map-style dataset."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from lightning_qdaq.datamodules import arguments
from lightning_qdaq.datamodules.augmentation.augment import MakeImages, Pipeline, ShiftFlipCut
from lightning_qdaq.datamodules.augmentation.resnet import BlurJitterCrop, CentreCrop
from lightning_qdaq.datamodules.catalog import Spec
from lightning_qdaq.datamodules.images import Integers, Pixels
from lightning_qdaq.datamodules.randomness import stream
from lightning_qdaq.datamodules.recipe import NAMED, RESNET50, Recipe
from lightning_qdaq.datamodules.source import Source

Transform = Callable[[Any], Any]
MakePipeline = Callable[[Spec, torch.device], Pipeline]

CPU = torch.device("cpu")


def pipeline_for(recipe: str | Recipe, *, train: bool) -> MakePipeline:
    if recipe == RESNET50:
        return BlurJitterCrop if train else CentreCrop
    settings = NAMED[recipe] if isinstance(recipe, str) else recipe
    changes = settings.translate or settings.cutout or settings.flip != "none"
    return partial(ShiftFlipCut, settings) if train and changes else Pipeline


@dataclass(frozen=True)
class ImageFormat:
    """The type and the layout in memory of finished images."""

    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        # The default leaves a transform's own type alone. A CPU does two steps faster than one.
        if self.dtype != torch.float32 and images.is_floating_point():
            images = images.to(self.dtype)
        if self.channels_last and images.ndim == 4:
            images = images.contiguous(memory_format=torch.channels_last)
        return images


class ImageDataset(Dataset[tuple[Any, int]]):
    """Some rows of a data set, as ``(image, label)``.

    Attributes:
        classes: The class names, by label.
        targets: Each image's label.
        transform: What turns a PIL image into a sample, or ``None`` for the recipe.
    """

    def __init__(
        self,
        source: Source,
        rows: Integers,
        pipeline: MakePipeline,
        transform: Transform | None,
        *,
        image_format: ImageFormat | None = None,
        labels: Integers | None = None,
    ) -> None:
        self._source = source
        self._rows = rows
        self._make_pipeline = pipeline
        self._pipelines: dict[torch.device, Pipeline] = {}
        self._other_labels = labels
        self.transform = transform
        self.image_format = image_format or ImageFormat()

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
        return self.samples(np.array([operator.index(index)]))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        """Serve a ``DataLoader`` a whole batch at a time."""
        return self.samples(np.asarray(indices))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pipelines": {}}

    def pixels(self, indices: Integers) -> Pixels:
        return self._source.images().pixels[self._rows[indices]]

    def labels(self, indices: Integers) -> Integers:
        labels = self._source.images().labels if self._other_labels is None else self._other_labels
        return labels[self._rows[indices]]

    def pipeline(self, device: torch.device) -> Pipeline:
        if device not in self._pipelines:
            self._pipelines[device] = self._make_pipeline(self._source.spec, device)
        return self._pipelines[device]

    def on_host(self, indices: Integers, parameters: NDArray[Any]) -> MakeImages:
        """Return what makes the finished images of a stretch of ``indices``."""
        store = self._source.images().pixels
        make = self.pipeline(CPU).on_host(store, self._rows[indices], parameters)
        return make if self.image_format == ImageFormat() else lambda s: self.image_format(make(s))

    def samples(
        self, indices: Integers, parameters: NDArray[Any] | None = None
    ) -> list[tuple[Any, int]]:
        images: Sequence[Any]
        if self.transform is None:
            drawn = self._draw(len(indices)) if parameters is None else parameters
            images = self.on_host(indices, drawn)(slice(0, len(indices))).unbind()
        else:
            pixels = self.pixels(indices).transpose(0, 2, 3, 1)
            images = [self.transform(Image.fromarray(image)) for image in pixels]
        return list(zip(images, self.labels(indices).tolist(), strict=True))

    def _draw(self, count: int) -> NDArray[Any]:
        pipeline = self.pipeline(CPU)
        # Like torchvision's transforms it follows PyTorch's generator, which workers seed apart.
        seed = int(torch.randint(2**62, (), device=CPU)) if pipeline.is_random else 0
        return pipeline.draw(stream(seed), count)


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
    rows = source.images().rows(train=train)
    return ImageDataset(source, rows, pipeline_for(RESNET50, train=train), transform)
