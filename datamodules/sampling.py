"""Which images a rank sees in an epoch, and in which batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch.utils.data import Sampler, SequentialSampler

from lightning_qdaq.datamodules.images import Integers
from lightning_qdaq.datamodules.randomness import stream
from lightning_qdaq.errors import ArgumentError


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    world_size: int = 1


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
class Passes:
    """Counts passes over the data, and stands in for the epoch where nobody sets one."""

    started: int = 0


class EpochSampler(Sampler[int]):
    """A rank's share of a permutation that follows from the seed and the epoch alone."""

    def __init__(self, count: int, bounds: list[int], seed: int, passes: Passes) -> None:
        self.count, self.bounds, self.seed = count, bounds, seed
        self._passes = passes
        self._epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def begin(self) -> int:
        """Return the epoch of a pass that starts now."""
        if self._epoch is not None:
            return self._epoch
        self._passes.started += 1
        return self._passes.started - 1

    def order(self, epoch: int) -> Integers:
        """Return the order of all ranks' images."""
        return stream(self.seed, epoch).permutation(self.count).astype(np.int64)

    def __len__(self) -> int:
        return self.bounds[-1] - self.bounds[0]

    def __iter__(self) -> Iterator[int]:
        epoch = self._passes.started if self._epoch is None else self._epoch
        share: list[int] = self.order(epoch)[self.bounds[0] : self.bounds[-1]].tolist()
        return iter(share)


class InOrder(EpochSampler, SequentialSampler):
    """The same in every epoch. Lightning tells so by the second base class."""

    def begin(self) -> int:
        return 0

    def order(self, epoch: int) -> Integers:
        return np.arange(self.count, dtype=np.int64)
