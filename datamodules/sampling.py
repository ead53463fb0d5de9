"""Which images a rank sees in a pass over the data, and in which batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, Sampler, SequentialSampler

from lightning_qdaq.datamodules.images import Integers
from lightning_qdaq.datamodules.passes import Pass, Passes
from lightning_qdaq.datamodules.randomness import global_seed, seeding_trial, stream
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.private.loaders import running_trainer

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    world_size: int = 1

    @classmethod
    def of_trainer(cls, trainer: Trainer) -> Shard:
        # Not its global rank: the ranks that hold parts of one model need the same batches.
        ranks = trainer.distributed_sampler_kwargs
        return cls(ranks["rank"], ranks["num_replicas"]) if ranks else cls()

    @classmethod
    def of_process_group(cls) -> Shard:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return cls(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return cls()


def batch_bounds(count: int, batch_size: int, shard: Shard, *, drop_last: bool) -> list[int]:
    """Return where the rank's batches start among ``count`` positions, and where the last ends.

    Ranks take consecutive stretches with no padding, so that no image counts twice. All have the
    same number of batches, none empty, since a collective in each step would otherwise hang.
    """
    fewest, longer = divmod(count, shard.world_size)
    start = shard.rank * fewest + min(shard.rank, longer)
    end = start + fewest + (shard.rank < longer)
    if fewest == 0:
        raise ArgumentError(
            f"{count} images cannot be divided among {shard.world_size} ranks. "
            "Pass a larger val_size or train_size, or use fewer devices."
        )
    if drop_last:
        if fewest < batch_size:
            raise ArgumentError(
                f"drop_last=True leaves no batch: batch_size is {batch_size}, and a rank has "
                f"{fewest} images. Pass a smaller batch_size."
            )
        return list(range(start, start + fewest + 1, batch_size))
    # With batches of one image there are not enough to go round, and a last batch takes two.
    batches = min(-(-(fewest + bool(longer)) // batch_size), fewest)
    return [min(start + number * batch_size, end - 1) for number in range(batches)] + [end]


@dataclass
class Seed:
    """A loader's seed, which the copies that Lightning makes of the loader share.

    One that the user has not ``chosen`` gives way to rank 0's and to a checkpoint's. It also gives
    way to that of a later ``trial``, or a sweep's seeds would share a loader's batches.
    """

    value: int
    chosen: bool
    trial: str | None = field(default_factory=seeding_trial)


class EpochSampler(Sampler[int]):
    """A rank's share of a permutation that follows from the seed and the pass alone."""

    def __init__(self, count: int, seeding: Seed, passes: Passes, shard: Shard) -> None:
        self.count, self.seeding, self.passes = count, seeding, passes
        self.rank, self.num_replicas = shard.rank, shard.world_size

    @property
    def seed(self) -> int:
        if not self.seeding.chosen and seeding_trial() not in (None, self.seeding.trial):
            self.seed = global_seed()
        return self.seeding.value

    @seed.setter
    def seed(self, value: int) -> None:
        self.seeding.value, self.seeding.trial = value, seeding_trial()

    def set_epoch(self, epoch: int) -> None:
        self.passes = Passes(epoch)

    def key(self, of: Pass) -> tuple[int, ...]:
        """Return what the pass's random streams start from."""
        return of.key(self.seed)

    def order(self, of: Pass) -> Integers:
        """Return the order of all ranks' images."""
        return stream(*self.key(of)).permutation(self.count).astype(np.int64)

    def turn(self, of: Pass) -> int:
        return of.epoch + of.repeat

    def shard(self) -> Shard:
        """Return the share under the Trainer that is running now, or else the one it was given.

        A Trainer of several ranks announces itself with a sampler of its own, unless it was told
        not to divide loaders. One of a single rank says nothing, and always gets all images.
        """
        trainer = running_trainer()
        if trainer is not None:
            shard = Shard.of_trainer(trainer)
            if shard.world_size == 1 or isinstance(self, DistributedSampler):
                return shard
        return Shard(self.rank, self.num_replicas)

    def following(self, offered: object) -> EpochSampler:
        """Return a sampler that does what Lightning or Fabric meant by putting ``offered`` here.

        Theirs would repeat images to even out the ranks, and would not know the seed.
        """
        if isinstance(offered, EpochSampler):
            return offered
        shuffled = not isinstance(self, InOrder)
        if isinstance(offered, DistributedSampler):
            shard, divided = Shard(offered.rank, offered.num_replicas), offered.num_replicas > 1
            if divided and shuffled and not self.seeding.chosen:
                self._agree_on_seed()
        elif isinstance(offered, SequentialSampler):
            shard, divided = Shard(self.rank, self.num_replicas), isinstance(self, _Divided)
            shuffled = False
        else:
            raise ArgumentError(
                f"A CIFAR loader cannot take a {type(offered).__name__}. Build a loader of your "
                "own: DataLoader(loader.dataset, sampler=...)."
            )
        kind = sampler_class(shuffled=shuffled, divided=divided)
        return kind(self.count, self.seeding, self.passes, shard)

    def _agree_on_seed(self) -> None:
        trainer = running_trainer()
        if trainer is not None:
            self.seed = trainer.strategy.broadcast(self.seed)
        else:
            self.seed = global_seed(shared=True)

    def _span(self) -> slice:
        start, end = batch_bounds(self.count, self.count, self.shard(), drop_last=False)
        return slice(start, end)

    def __len__(self) -> int:
        return len(range(self.count)[self._span()])

    def __iter__(self) -> Iterator[int]:
        share: list[int] = self.order(self.passes.upcoming())[self._span()].tolist()
        return iter(share)


class InOrder(EpochSampler, SequentialSampler):
    """The same in every pass. Lightning tells so by the second base class."""

    def key(self, of: Pass) -> tuple[int, ...]:
        return super().key(Pass())

    def order(self, of: Pass) -> Integers:
        return np.arange(self.count, dtype=np.int64)

    def turn(self, of: Pass) -> int:
        return 0


class _Divided(EpochSampler, DistributedSampler[int]):
    """Lightning leaves it in place, and does not warn that it repeats images."""


class _DividedInOrder(InOrder, _Divided):
    pass


def sampler_class(*, shuffled: bool, divided: bool) -> type[EpochSampler]:
    """``divided`` says that the share is a Trainer's or Fabric's, who need not divide it again."""
    if divided:
        return _Divided if shuffled else _DividedInOrder
    return EpochSampler if shuffled else InOrder


class RankBatches(BatchSampler):
    """The indices in each of a rank's batches."""

    sampler: EpochSampler

    def bounds(self) -> list[int]:
        count, shard = self.sampler.count, self.sampler.shard()
        return batch_bounds(count, self.batch_size, shard, drop_last=self.drop_last)

    def __len__(self) -> int:
        return len(self.bounds()) - 1

    def __iter__(self) -> Iterator[list[int]]:
        order = self.sampler.order(self.sampler.passes.upcoming())
        return (order[start:end].tolist() for start, end in pairwise(self.bounds()))
