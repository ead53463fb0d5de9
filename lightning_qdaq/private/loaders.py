"""How PyTorch builds its loaders, and how Lightning treats them."""

from __future__ import annotations

import copy
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from torch.utils.data import DataLoader


def running_trainer() -> Trainer | None:
    """Return the Trainer that has called us, however indirectly.

    Lightning tells a loader nothing about it, and a data module keeps the last one for ever.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _is_in(frame, ".trainer.trainer") and "self" in frame.f_locals:
            trainer: Trainer = frame.f_locals["self"]
            return trainer
        frame = frame.f_back
    return None


def called_by_loop() -> bool:
    """Whether the calling ``__iter__`` serves one of Lightning's loops, and not a user's hook."""
    return _is_in(sys._getframe(2), ".utilities.combined_loader")


def _is_in(frame: FrameType, module: str) -> bool:
    names = (f"lightning.pytorch{module}", f"pytorch_lightning{module}")
    return frame.f_globals.get("__name__") in names


def tracked_like(given: object, batch_sampler: Any) -> Any:
    """Wrap ``batch_sampler`` to record its indices, if Lightning has wrapped ``given`` so."""
    tracker: Any = type(given)
    # By name, since each of Lightning's import names has its own class.
    is_tracked = tracker.__name__ == "_IndexBatchSamplerWrapper"
    return tracker(batch_sampler) if is_tracked else batch_sampler


class _NoWorkersNeeded(int):
    """Lightning advises more workers to every loader whose ``num_workers < 2``."""

    def __lt__(self, other: int) -> bool:
        return False


NO_WORKERS_NEEDED = _NoWorkersNeeded(0)


def index_sampler(loader: Any) -> Any:
    """Return what gives the indices of each item that ``loader`` yields, without a tracker."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return getattr(sampler, "_batch_sampler", sampler)


def with_index_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    """Return a copy of a ``DataLoader`` of any class that takes its indices from ``sampler``."""
    twin = copy.copy(loader)
    twin._iterator = None  # Persistent workers stay with the original.
    # DataLoader takes no sampler after its construction.
    if loader.batch_sampler is None:
        vars(twin)["sampler"] = sampler
    else:
        vars(twin)["batch_sampler"] = tracked_like(loader.batch_sampler, sampler)
    return twin


def follows_its_sampler(loader: Any) -> bool:
    """Whether the loader's ``__iter__`` asks the sampler that the loader has at that time."""
    names = type(loader).__iter__.__code__.co_names
    return not {"_get_iterator", "__iter__", "batch_sampler"}.isdisjoint(names)


def users_sampler(loader: Any) -> Any:
    """Return the loader's sampler, or the one that Lightning has wrapped in its own."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
