"""Ranks and samplers that work with and without a process group."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import torch
import torch.distributed as dist
from torch.utils import data

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.trial import current_trial


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_world_size() -> int:
    """Return the number of ranks in the process group, or 1 without one.

    Example:
        >>> get_world_size()
        1
    """
    return dist.get_world_size() if has_group() else 1


def is_main_process() -> bool:
    """Return whether this is rank 0 of the process group, or there is none.

    Example:
        >>> is_main_process()
        True
    """
    return _get_rank() == 0


def get_sampler(dataset: Sized) -> data.Sampler[int]:
    """Return a sampler that shuffles anew on each pass, and in a process group splits by rank.

    Its seed there is the trial's, or 0 outside a sweep.

    Example:
        >>> sorted(get_sampler(range(3)))
        [0, 1, 2]
    """
    if get_world_size() == 1:
        return data.RandomSampler(dataset)
    # Not the global seed: scripts often add the rank to it, and the shares would overlap.
    trial = current_trial()
    return DistributedSampler(dataset, seed=0 if trial is None else trial.seed)


class DistributedSampler(data.DistributedSampler[int]):
    """This rank's share of a data set, in a new order on each pass.

    A finished pass advances the epoch, and ``set_epoch`` overrides that. Lightning keeps this
    sampler instead of putting in its own.

    Args:
        dataset: Anything with a length.
        add_extra_samples: Repeat a few samples so that all ranks get equally many. Without them
            each sample is seen exactly once, and shares differ in length by at most one.
        shuffle: Whether to shuffle before splitting.
        seed: With the epoch, it decides the order. It must be the same on all ranks.
        num_replicas: By default the process group's size at the time of use, or 1 without one.
        rank: By default this process's rank at the time of use, or 0.

    Example:
        >>> list(DistributedSampler(range(5), False, shuffle=False, num_replicas=2, rank=1))
        [1, 3]
    """

    def __init__(
        self,
        dataset: Sized,
        add_extra_samples: bool = True,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        # The base class would fix the rank now, but loaders are often built before `fit` has
        # opened the process group.
        if not isinstance(dataset, Sized):
            raise ArgumentError(
                f"A sampler needs a data set with a length, and {type(dataset).__name__} has none."
            )
        self.dataset: Sized = dataset  # type: ignore[assignment]
        self.add_extra_samples = add_extra_samples
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = False
        self.epoch = 0
        self._num_replicas = num_replicas
        self._rank = rank
        self._times_set = 0
        if num_replicas is not None:
            self._place()

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._place()[0]

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._place()[1]

    @property
    def total_size(self) -> int:  # type: ignore[override]
        size = len(self.dataset)
        return size + (-size % self.num_replicas if self.add_extra_samples else 0)

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(range(self.rank, self.total_size, self.num_replicas))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self.epoch = epoch
        self._times_set += 1

    def __iter__(self) -> Iterator[int]:
        # As a generator it reads the epoch at the first `next`, after Lightning's `set_epoch`.
        times_set, share = self._times_set, self._share()
        yield from share[:-1]
        # Before the last index, since a caller that knows the length never asks for one more.
        if self._times_set == times_set:
            self.epoch += 1
        yield from share[-1:]

    def _share(self) -> list[int]:
        size = len(self.dataset)
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            order = torch.randperm(size, generator=generator, device="cpu").tolist()
        else:
            order = list(range(size))
        return [order[i % size] for i in range(self.rank, self.total_size, self.num_replicas)]

    def _place(self) -> tuple[int, int]:
        replicas = get_world_size() if self._num_replicas is None else self._num_replicas
        default_rank = _get_rank() if replicas > 1 else 0
        rank = default_rank if self._rank is None else self._rank
        if not 0 <= rank < replicas:
            raise ArgumentError(
                f"rank {rank} does not exist among {replicas} replica(s). Pass num_replicas of at "
                "least 1 and a rank below it, or neither."
            )
        return replicas, rank


def _get_rank() -> int:
    return dist.get_rank() if has_group() else 0
