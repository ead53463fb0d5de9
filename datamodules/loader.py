"""A ``DataLoader`` that makes whole batches, and knows where it stands."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_qdaq.datamodules import batches
from lightning_qdaq.datamodules.dataset import CPU, ImageDataset
from lightning_qdaq.datamodules.passes import Pass
from lightning_qdaq.datamodules.sampling import EpochSampler, RankBatches
from lightning_qdaq.private import loaders as lightning_loaders
from lightning_qdaq.trial import current_trial

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class BatchLoader(DataLoader[Any]):
    """Yields ``[images, labels]``. A batch follows from the seed, the pass and its place alone.

    Lightning and Fabric divide a loader among ranks, stop its shuffling or track its indices by
    building it again, from the attributes that are named like these arguments, with another
    sampler inside ``batch_sampler``.

    Args:
        own_sampler: The sampler from before such a change.
        device: Where the user wants the batches.
        default_device: Where they are made when neither the user nor a Trainer's loop says.
    """

    dataset: ImageDataset
    sampler: EpochSampler

    def __init__(
        self,
        dataset: ImageDataset,
        *,
        own_sampler: EpochSampler,
        batch_sampler: Any,
        device: torch.device | None = None,
        default_device: torch.device = CPU,
        **options: Any,
    ) -> None:
        sampler = own_sampler.following(batch_sampler.sampler)
        self._batches = RankBatches(sampler, batch_sampler.batch_size, batch_sampler.drop_last)
        options.update(
            sampler=sampler, batch_size=self._batches.batch_size, drop_last=self._batches.drop_last
        )
        if dataset.transform is None:
            options.update(num_workers=lightning_loaders.NO_WORKERS_NEEDED)
        super().__init__(dataset, **options)
        # DataLoader takes no batch sampler beside a batch size, and none after its construction.
        vars(self)["batch_sampler"] = lightning_loaders.tracked_like(batch_sampler, self._batches)
        self.own_sampler, self.device, self.default_device = sampler, device, default_device
        self._resident: dict[torch.device, Tensor] = {}
        self._feeds: weakref.ref[Trainer] | None = None
        self._position = {**asdict(Pass()), "batches": 0}
        self._resumed: Mapping[str, int] | None = None
        len(self)  # Sizes that leave a rank no batch are refused at once.

    def to(self, device: torch.device | str | int) -> BatchLoader:
        """Make the batches on ``device`` from now on, and return this loader."""
        self.device = torch.device(device)
        self._resident.clear()
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Generators read the epoch at the first next(); Lightning may set it after iter().
        trainer = lightning_loaders.running_trainer()
        if trainer is not None and lightning_loaders.called_by_loop():
            self._feeds = weakref.ref(trainer)
            return self._for_loop(self.device or gpu_of(trainer))
        device = self.device or self.default_device
        if trainer is not None and self._feeds is not None and self._feeds() is trainer:
            return self._beside_loop(device)
        return self._by_hand(device)

    def state_dict(self) -> dict[str, int]:
        """Return how far the epoch has come, so that Lightning can resume in the middle of it."""
        return {**(self._resumed or self._position), "seed": self.sampler.seed}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        # The first release stored neither the repeat nor the seed.
        self._resumed = {"repeat": 0, **state_dict}
        # Trials that branch from one shared checkpoint would otherwise all get the same batches.
        if "seed" in state_dict and not self.sampler.seeding.chosen and current_trial() is None:
            self.sampler.seed = state_dict["seed"]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_resident": {}, "_feeds": None}

    def _for_loop(self, device: torch.device) -> Iterator[Any]:
        done = self._resume()
        # The indices that Lightning hands to a prediction writer are those that it saw go by.
        tracked = None if self.batch_sampler is self._batches else iter(self.batch_sampler or ())
        for batch in self._counted(self.sampler.passes.begin(), done, device):
            if tracked is not None:
                next(tracked)
            yield batch

    def _beside_loop(self, device: torch.device) -> Iterator[Any]:
        """Serve a hook or a callback, and leave the Trainer's own pass and place alone."""
        yield from self._make(self.sampler.passes.first_of_epoch(), 0, device)

    def _by_hand(self, device: torch.device) -> Iterator[Any]:
        passes, before = self.sampler.passes, (self._position, self._resumed)
        done = self._resume()
        begun = passes.begin()
        counted = self._counted(begun, done, device)
        try:
            yield from islice(counted, 1)
        except GeneratorExit:
            if passes.take_back(begun):
                self._position, self._resumed = before
            raise
        passes.looks = 0
        yield from counted

    def _resume(self) -> int:
        """Go to a loaded state's pass, and return how many of its batches are done."""
        state, self._resumed = self._resumed, None
        if state is None:
            return 0
        saved, done = Pass(state["epoch"], state["repeat"]), state["batches"]
        return done if self.sampler.passes.go_to(saved, finished=done >= len(self)) else 0

    def _counted(self, begun: Pass, done: int, device: torch.device) -> Iterator[Any]:
        position = self._position = {**asdict(begun), "batches": done}
        for batch in self._make(begun, done, device):
            position["batches"] += 1
            yield batch

    def _make(self, of: Pass, done: int, device: torch.device) -> Iterator[Any]:
        sampler, dataset = self.sampler, self.dataset
        spans = [slice(*span) for span in pairwise(self._batches.bounds()[done:])]
        plan = batches.PassPlan(sampler.key(of), sampler.order(of), spans, sampler.turn(of))
        if dataset.transform is not None or self.collate_fn is not default_collate:
            return batches.image_by_image(self, dataset, plan, device)
        if device == CPU:
            return batches.on_host(dataset, plan)
        if device not in self._resident:
            self._resident[device] = batches.upload(dataset.pixels(np.arange(len(dataset))), device)
        return batches.on_device(dataset, plan, device, self._resident[device])


def gpu_of(trainer: Trainer | None) -> torch.device:
    """Return the Trainer's GPU, or else the CPU, which serves all other accelerators."""
    device = CPU if trainer is None else trainer.strategy.root_device
    return device if device.type == "cuda" else CPU
