"""Yields finished batches: whole ones through a recipe, or image by image through a transform."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_qdaq.datamodules.dataset import CPU, ImageDataset
from lightning_qdaq.datamodules.images import Integers
from lightning_qdaq.datamodules.randomness import seeded_globals, stream
from lightning_qdaq.datamodules.sampling import EpochSampler
from lightning_qdaq.errors import ArgumentError

Batch = tuple[Tensor, Tensor]

# Last parts of the keys of random streams, which keep them apart from that of the shuffling.
_RECIPE, _TRANSFORM = 1, 2


class BatchLoader:
    """An iterable of ``(images, labels)`` with a length.

    It is no ``DataLoader``: that has a cost per image, and Lightning would give it a sampler that
    repeats images. Each batch follows from the seed, the epoch and its place alone.
    """

    batch_sampler = None  # Lightning reads it from whatever has a sampler.

    def __init__(
        self, dataset: ImageDataset, sampler: EpochSampler, *, batch_size: int, num_workers: int
    ) -> None:
        self.dataset = dataset
        self.sampler = sampler
        self.batch_size = batch_size
        self.num_workers = num_workers
        self._device = CPU
        self._resident: Tensor | None = None
        self._position = {"epoch": 0, "batches": 0}
        self._resumed: Mapping[str, int] | None = None

    def to(self, device: torch.device | str | int) -> BatchLoader:
        """Make the batches on ``device`` from now on, and return this loader."""
        self._device = torch.device(device)
        self._resident = None
        return self

    def __len__(self) -> int:
        return len(self.sampler.bounds) - 1

    def __iter__(self) -> Iterator[Batch]:
        # A generator reads the epoch at the first next(); Lightning may set it after iter().
        epoch = self.sampler.begin()
        resumed, self._resumed = self._resumed, None
        done = resumed["batches"] if resumed and resumed["epoch"] == epoch else 0
        position = self._position = {"epoch": epoch, "batches": done}
        spans = [slice(*span) for span in pairwise(self.sampler.bounds[done:])]
        make = self._through_recipe if self.dataset.transform is None else self._through_transform
        for batch in make(epoch, self.sampler.order(epoch), spans):
            position["batches"] += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        """Return how far the epoch has come, so that Lightning can resume in the middle of it."""
        return dict(self._resumed or self._position)

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self._resumed = state_dict

    def _through_recipe(self, epoch: int, order: Integers, spans: list[slice]) -> Iterator[Batch]:
        recipe = self.dataset.recipe(self._device)
        parameters = recipe.draw(stream(self.sampler.seed, epoch, _RECIPE), len(order))
        labels = self.dataset.labels(order)
        if self._device == CPU:
            for span in spans:
                images = self.dataset.augmented(order[span], parameters[span])
                yield images, torch.from_numpy(labels[span].copy())
            return

        if self._resident is None:
            self._resident = self._upload(self.dataset.pixels(np.arange(len(order))))
        pixels = self._resident
        indices, drawn, targets = map(self._upload, (order, parameters, labels))
        for span in spans:
            yield recipe(pixels.index_select(0, indices[span]), drawn[span]), targets[span].clone()

    def _through_transform(
        self, epoch: int, order: Integers, spans: list[slice]
    ) -> Iterator[Batch]:
        batches = DataLoader(
            _TransformedBatches(self.dataset, order, spans, (self.sampler.seed, epoch, _TRANSFORM)),
            batch_size=None,
            num_workers=self.num_workers,
            pin_memory=self._device.type == "cuda",
            generator=torch.Generator(),  # Or it would draw from the global one.
        )
        for images, labels in batches:
            if self._device.type == "cuda" and isinstance(images, Tensor):
                images = images.to(self._device, non_blocking=True)
                labels = labels.to(self._device, non_blocking=True)
            yield images, labels

    def _upload(self, array: np.ndarray[Any, Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device)


@dataclass(eq=False)
class _TransformedBatches(Dataset[Batch]):
    """One epoch's batches, each seeded by its place, so that any worker makes the same one."""

    dataset: ImageDataset
    order: Integers
    spans: list[slice]
    key: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Batch:
        span = self.spans[index]
        with seeded_globals(*self.key, span.start):
            samples = self.dataset.__getitems__(self.order[span].tolist())
        try:
            images, labels = default_collate(samples)
        except TypeError as error:
            raise ArgumentError(
                f"The transform returns {type(samples[0][0]).__name__} objects, which cannot be "
                "batched. Make it return a tensor: end it with ToTensor()."
            ) from error
        return images, labels
