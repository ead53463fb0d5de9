"""Under DDP: each rank has its own noise, and all have the same order of samples."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import DataLoader

from lightning_qdaq.callbacks.resuming import generators


def branch_generators(seed: int, rank: int, step: int) -> None:
    """Give this rank a stream of its own. Rank 0 keeps the one that a single process has."""
    if rank > 0:
        torch.manual_seed(_seed_host([seed, rank, step]))  # Devices too.


def join_generators(trainer: Trainer) -> dict[str, Any]:
    """Put every rank on rank 0's stream again, and return the state of the one that it leaves."""
    device = trainer.strategy.root_device
    own = generators.capture(device, [])
    generators.restore(trainer.strategy.broadcast(own), device, [])
    return own


@contextmanager
def back_on(own: dict[str, Any], device: torch.device) -> Iterator[None]:
    """For one block, return to the stream that ``join_generators`` left."""
    joined = generators.capture(device, [])
    generators.restore(own, device, [])
    try:
        yield
    finally:
        generators.restore(joined, device, [])


def branch_workers(loader: object, rank: int) -> None:
    """Do the same for workers that Lightning leaves alone.

    Lightning mixes the rank into a worker's seed only if the loader has no ``worker_init_fn``.
    """
    if not (isinstance(loader, DataLoader) and loader.num_workers and loader.worker_init_fn):
        return
    function = getattr(loader.worker_init_fn, "func", None)
    if getattr(function, "__name__", None) not in _RANK_AWARE:
        loader.worker_init_fn = partial(_start_worker, rank, loader.worker_init_fn)


def share_sampling(loaders: Iterable[object], seed: int, epoch: int) -> None:
    """Make samplers that Lightning has wrapped draw the same list on every rank.

    Each rank lists the whole of, say, a ``SubsetRandomSampler`` and takes a slice. From streams
    that differ, the slices would overlap and leave samples out.
    """
    for index, loader in enumerate(loaders):
        batch_sampler = getattr(loader, "batch_sampler", None)
        for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
            listing = getattr(sampler, "dataset", None)
            # By name, since each of Lightning's import names has its own class.
            if type(listing).__name__ == "_DatasetSamplerWrapper":
                reset = partial(vars(type(listing))["reset"], listing)
                vars(listing)["reset"] = partial(_with_seed, [seed, 0, epoch, index], reset)


def _start_worker(rank: int, users_function: Callable[[int], None], worker_id: int) -> None:
    pl_worker_init_function(worker_id, rank)
    users_function(worker_id)


_RANK_AWARE = (pl_worker_init_function.__name__, _start_worker.__name__)


def _with_seed(entropy: list[int], action: Callable[[], None]) -> None:
    with isolate_rng(include_cuda=False):
        _seed_host(entropy)
        action()


def _seed_host(entropy: list[int]) -> int:
    """Seed the CPU's generators, each differently, and return torch's seed."""
    for_python, for_numpy, for_torch = np.random.SeedSequence(entropy).generate_state(3).tolist()
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)
    return int(for_torch)
