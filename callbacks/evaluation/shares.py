"""Deal the batches of one process to the ranks, so that each sample is seen once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from lightning_qdaq.helpers.distributed import DistributedSampler
from lightning_qdaq.private import loaders

# Their data set and a batch size are all that it takes to do without them.
_PLAIN_DIVIDERS = (data.DistributedSampler, DistributedSampler)


class Share:
    """A sampler of one rank's batches, among those of a loader that serves a single process.

    Attributes:
        whole: That loader.
        limit: How many of its batches a single process would evaluate.
        batches: This rank's, once they are dealt.
    """

    sampler = None  # Lightning 2.5.0 expects one of every batch sampler.

    def __init__(self, whole: data.DataLoader[Any], limit: float, rank: int, ranks: int) -> None:
        self.whole = whole
        self.limit = limit
        self.batches: list[Any] | None = None
        self._rank = rank
        self._ranks = ranks

    def __iter__(self) -> Iterator[Any]:
        if self.batches is None:  # A hook looks at the loader before its first run.
            return islice(self._all_batches(), self._rank, None, self._ranks)
        return iter(self.batches)

    def __len__(self) -> int:
        if self.batches is None:
            return len(range(self._rank, len(self.whole), self._ranks))
        return len(self.batches)

    def deal(self, *, to_every_rank: bool) -> None:
        """Choose this rank's batches for the next run. Every rank calls this.

        Args:
            to_every_rank: Whether to split batches rather than leave a rank with none.
        """
        # All ranks draw an order, or their generators would part. Rank 0's counts.
        order = [list(self._all_batches())]
        if not _is_in_order(self.whole):
            with torch.inference_mode(False):
                torch.distributed.broadcast_object_list(order)
        batches = order[0]
        if to_every_rank and self.whole.batch_sampler is not None:
            batches = split_until(batches, self._ranks)
        self.batches = batches[self._rank :: self._ranks]

    def _all_batches(self) -> Iterator[Any]:
        count = None if math.isinf(self.limit) else int(self.limit)
        batches = islice(loaders.index_sampler(self.whole), count)
        if self.whole.batch_sampler is None:
            return batches
        return map(list, batches)  # A sampler may fill the same list again.


def split_until(batches: Sequence[list[Any]], count: int) -> list[list[Any]]:
    """Halve the largest batches until there are ``count``, or each holds one sample."""
    batches = list(batches)
    while 0 < len(batches) < count:
        largest = max(batches, key=len)
        if len(largest) == 1:
            break
        place, half = batches.index(largest), len(largest) // 2
        batches[place : place + 1] = [largest[:half], largest[half:]]
    return batches


def share_of(loader: object) -> Share | None:
    if not isinstance(loader, data.DataLoader):
        return None
    sampler = loaders.index_sampler(loader)
    return sampler if isinstance(sampler, Share) else None


def has_plain_divider(loader: data.DataLoader[Any]) -> bool:
    """Whether it has a ``DistributedSampler`` that ``without_divider`` can take out."""
    is_plain = type(loader.batch_sampler) in (data.BatchSampler, type(None))
    return is_plain and type(loaders.users_sampler(loader)) in _PLAIN_DIVIDERS


def without_divider(loader: data.DataLoader[Any]) -> data.DataLoader[Any]:
    """Return a copy that yields all samples in order."""
    sampler = data.SequentialSampler(loaders.users_sampler(loader).dataset)
    batching: Any = loader.batch_sampler
    if batching is None:
        return loaders.with_index_sampler(loader, sampler)
    batches = data.BatchSampler(sampler, batching.batch_size, batching.drop_last)
    whole = loaders.with_index_sampler(loader, batches)
    vars(whole)["sampler"] = sampler
    return whole


def divides_evenly(loader: data.DataLoader[Any], ranks: int) -> bool:
    """Whether Lightning's own sampler would see each sample once."""
    if loader.drop_last or not (_is_in_order(loader) or has_plain_divider(loader)):
        return False
    return len(loader.dataset) % ranks == 0  # type: ignore[arg-type]


def _is_in_order(loader: data.DataLoader[Any]) -> bool:
    is_plain = type(loader.batch_sampler) in (data.BatchSampler, type(None))
    return is_plain and type(loaders.users_sampler(loader)) is data.SequentialSampler
