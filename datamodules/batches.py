"""Makes a pass's batches: whole through a recipe, or image by image through a transform."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from lightning_qdaq.datamodules.dataset import CPU, ImageDataset
from lightning_qdaq.datamodules.images import Integers
from lightning_qdaq.datamodules.randomness import Purpose, seeded_globals, stream
from lightning_qdaq.errors import ArgumentError

Batch = list[Tensor]  # Images and labels, in a list that a hook may change, as a DataLoader's.


@dataclass(frozen=True, eq=False)
class PassPlan:
    """All that a pass's batches follow from.

    Attributes:
        key: The start of its random streams' keys, itself starting with the seed.
        order: The images of all ranks.
        spans: The stretches of ``order`` that are still to come on this rank.
        turn: Grows by one with each pass.
    """

    key: tuple[int, ...]
    order: Integers
    spans: list[slice]
    turn: int

    def parameters(self, dataset: ImageDataset, device: torch.device) -> NDArray[Any]:
        pipeline = dataset.pipeline(device)
        parameters = pipeline.draw(stream(*self.key, Purpose.RECIPE), len(self.order))
        unchanging = stream(self.key[0], 0, Purpose.ALTERNATION)
        pipeline.alternate(parameters, self.order, unchanging, self.turn)
        return parameters


def on_host(dataset: ImageDataset, plan: PassPlan) -> Iterator[Batch]:
    make = dataset.on_host(plan.order, plan.parameters(dataset, CPU))
    labels = dataset.labels(plan.order)
    for span in plan.spans:
        yield [make(span), torch.from_numpy(labels[span].copy())]


def on_device(
    dataset: ImageDataset, plan: PassPlan, device: torch.device, pixels: Tensor
) -> Iterator[Batch]:
    """``pixels`` holds all of the dataset's images on ``device``."""
    pipeline = dataset.pipeline(device)
    order, parameters, labels = (
        upload(array, device)
        for array in (plan.order, plan.parameters(dataset, device), dataset.labels(plan.order))
    )
    for span in plan.spans:
        images = pipeline(pixels.index_select(0, order[span]), parameters[span])
        yield [dataset.image_format(images), labels[span].clone()]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    # A blocking copy to a GPU would wait for all the work that is queued there.
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def image_by_image(
    loader: DataLoader[Any], dataset: ImageDataset, plan: PassPlan, device: torch.device
) -> Iterator[Any]:
    """Serve a transform or a ``collate_fn``, which need samples, with the loader's settings."""
    workers = loader.num_workers
    batches = DataLoader(
        _CollatedBatches(dataset, plan, loader.collate_fn),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=loader.pin_memory or device.type == "cuda",
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor if workers else None,
        generator=torch.Generator(),  # Or it would draw from the global one.
    )
    for batch in batches:
        if device.type == "cuda":
            yield apply_to_collection(batch, Tensor, Tensor.to, device, non_blocking=True)
        else:
            yield batch


def _unchanged(batch: object) -> object:
    return batch


class _CollatedBatches(Dataset[Any]):
    """One pass's batches, each seeded by its place, so that any worker makes the same one."""

    def __init__(self, dataset: ImageDataset, plan: PassPlan, collate: Any) -> None:
        self._dataset, self._plan, self._collate = dataset, plan, collate
        self._parameters = plan.parameters(dataset, CPU) if dataset.transform is None else None

    def __len__(self) -> int:
        return len(self._plan.spans)

    def __getitem__(self, index: int) -> Any:
        span = self._plan.spans[index]
        indices = self._plan.order[span]
        parameters = None if self._parameters is None else self._parameters[span]
        with seeded_globals(*self._plan.key, Purpose.TRANSFORM, span.start):
            samples = self._dataset.samples(indices, parameters)
            batch = self._collated(samples)
        if type(batch) in (list, tuple) and batch:
            images = apply_to_collection(batch[0], Tensor, self._dataset.image_format)
            return type(batch)([images, *batch[1:]])
        return batch

    def _collated(self, samples: list[tuple[Any, int]]) -> Any:
        try:
            return self._collate(samples)
        except TypeError as error:
            if self._collate is not default_collate:
                raise
            raise ArgumentError(
                f"The transform returns {type(samples[0][0]).__name__} objects, which cannot be "
                "batched. Make it return a tensor: end it with ToTensor()."
            ) from error
