"""Decide for each of a loop's loaders whether its batches can be dealt to the ranks."""

from __future__ import annotations

from collections.abc import Callable, Sized
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_qdaq.callbacks.base import is_named, is_overridden
from lightning_qdaq.callbacks.evaluation import shares
from lightning_qdaq.callbacks.evaluation.collectives import OWN_GATHER, collectives_in
from lightning_qdaq.callbacks.evaluation.gathering import from_working_ranks
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.private import evaluation_loop, loaders


class Division(Enum):
    """How a loader's samples reach the ranks."""

    DEALT = auto()  # Each rank gets some of a single process's batches.
    EXACT = auto()  # Lightning or the loader gives each sample to one rank as it is.
    UNKNOWN = auto()  # It is left alone, and ranks may have samples in common.


class Inexact(ArgumentError):
    """No division of a loader is known to give the result of one process."""


class Dealer:
    """Puts a ``Share`` in the place of each loader of one loop.

    Args:
        prefix: ``"validation"``, ``"test"`` or ``"predict"``, as in the names of the hooks.
        is_asked_for: If not, a loader that cannot be made exact is left alone and not refused.

    Attributes:
        divisions: Those of the loop's loaders.
    """

    def __init__(self, trainer: Trainer, loop: Any, prefix: str, *, is_asked_for: bool) -> None:
        self.divisions: list[Division] = []
        self._trainer = trainer
        self._loop = loop
        self._is_asked_for = is_asked_for
        self._step_hooks = [f"{prefix}_step", f"on_{prefix}_batch_start", f"on_{prefix}_batch_end"]
        self._end_hooks = [f"on_{prefix}_epoch_end", f"on_{prefix}_end"]
        self._prepared: list[tuple[Division, Callable[[], Any]]] = []

    def around_loader(self, prepare: Callable[[Any, bool], Any], loader: Any) -> Any:
        earlier = shares.share_of(loader)  # A user's CombinedLoader keeps the last run's.
        if earlier is not None:
            loader = earlier.whole
        try:
            division = self._division(loader)
        except Inexact:
            if self._is_asked_for:
                raise
            division = Division.UNKNOWN
        self._prepared.append((division, lambda: prepare(loader, True)))
        if division is not Division.DEALT:
            return prepare(loader, True)
        whole = shares.without_divider(loader) if shares.has_plain_divider(loader) else loader
        return prepare(whole, False)

    def after_loaders(self) -> None:
        prepared, self._prepared = self._prepared, []
        if not prepared:  # The loop has kept its loaders.
            return
        self.divisions = [division for division, _ in prepared]
        found = evaluation_loop.loaders(self._loop)
        limits = evaluation_loop.batch_limits(self._loop)
        can_combine = self._can_combine(limits)
        for index, (division, as_lightning_would) in enumerate(prepared):
            if division is Division.DEALT and can_combine:
                rank, ranks = self._trainer.global_rank, self._trainer.world_size
                share = shares.Share(found[index], limits[index], rank, ranks)
                found[index] = loaders.with_index_sampler(found[index], share)
            elif division is Division.DEALT:
                found[index] = as_lightning_would()
                self.divisions[index] = Division.UNKNOWN
        evaluation_loop.set_loaders(self._loop, found)

    def before_batches(self) -> None:
        limits = evaluation_loop.batch_limits(self._loop)
        # Code that joins a list of its steps' outputs fails on an empty one.
        to_every_rank = self._has_end_hook() and evaluation_loop.mode(self._loop) == "sequential"
        for index, loader in enumerate(evaluation_loop.loaders(self._loop)):
            share = shares.share_of(loader)
            if share is not None and share.limit:
                evaluation_loop.set_epoch(self._trainer, share.whole)
                share.deal(to_every_rank=to_every_rank)
                limits[index] = max(len(share), 1)  # With 0, this rank would skip the hooks.

    def _division(self, loader: Any) -> Division:
        trainer, module = self._trainer, self._trainer.lightning_module
        if not is_plain_ddp(trainer):
            raise _inexact(f"under {type(trainer.strategy).__name__}", "Use the strategy 'ddp'.")
        if not isinstance(loader, DataLoader):
            raise _inexact(f"a {type(loader).__name__}", "Pass a DataLoader.")
        if isinstance(loader.dataset, IterableDataset):
            name = type(loader.dataset).__name__
            raise _inexact(f"the IterableDataset {name}", "Use a data set with __getitem__.")
        if type(loader).__module__.startswith("lightning_qdaq."):
            return Division.EXACT
        if not loaders.follows_its_sampler(loader):
            name = type(loader).__name__
            raise _inexact(f"a {name}, which has its own __iter__", "Pass a plain DataLoader.")
        if evaluation_loop.takes_iterator(getattr(module, self._step_hooks[0])):
            raise _inexact("with a step that takes dataloader_iter", "Let it take a batch.")

        sampler = loaders.users_sampler(loader)
        if not shares.has_plain_divider(loader):
            if isinstance(sampler, DistributedSampler):
                return _own_division(sampler)
            if not evaluation_loop.divides_loaders(trainer):
                is_whole = self._is_asked_for and _is_same_on_all_ranks(loader)
                return Division.DEALT if is_whole else Division.UNKNOWN
        return self._division_for_module(loader)

    def _division_for_module(self, loader: DataLoader[Any]) -> Division:
        """Code that talks to the other ranks may count on their having equal shares."""
        module, ranks = self._trainer.lightning_module, self._trainer.world_size
        in_steps = collectives_in(module, *self._step_hooks, "forward")
        at_the_end = collectives_in(module, *self._end_hooks)
        if (in_steps or at_the_end) and shares.divides_evenly(loader, ranks):
            return Division.EXACT
        if self._is_asked_for:
            in_steps.discard(OWN_GATHER)
        if in_steps:
            raise _inexact(
                f"uneven shares while {self._step_hooks[0]} calls {min(in_steps)}",
                "Use self.all_gather, or move the call to the epoch's end.",
            )
        is_too_small = isinstance(loader.dataset, Sized) and len(loader.dataset) < ranks
        if is_too_small and self._has_end_hook() and not self._is_asked_for:
            return Division.UNKNOWN
        return Division.DEALT

    def _can_combine(self, limits: list[float]) -> bool:
        """Whether loaders that are read side by side pair the same batches as in one process."""
        mode = evaluation_loop.mode(self._loop)
        is_cycled = mode == "max_size_cycle" and len(set(limits)) > 1
        is_mixed = mode != "sequential" and set(self.divisions) != {Division.DEALT}
        if len(limits) == 1 or not (is_cycled or is_mixed):
            return True
        if self._is_asked_for:
            raise _inexact(f"a CombinedLoader in mode {mode!r}", "Use the mode 'sequential'.")
        return False

    def _has_end_hook(self) -> bool:
        module = self._trainer.lightning_module
        return any(is_overridden(module, hook) for hook in self._end_hooks)


def is_plain_ddp(trainer: Trainer) -> bool:
    """Whether each rank has the whole model, and so can take a step by itself."""
    strategy = trainer.strategy
    return is_named(strategy, "DDPStrategy") and not is_named(strategy, "DeepSpeedStrategy")


def _own_division(sampler: DistributedSampler[Any]) -> Division:
    if sum(from_working_ranks(len(sampler))) == len(sampler.dataset):  # type: ignore[arg-type]
        return Division.EXACT
    name = type(sampler).__name__
    raise _inexact(f"a {name} that repeats or drops samples", "Leave the sampler out.")


def _is_same_on_all_ranks(loader: DataLoader[Any]) -> bool:
    """Tell a loader of all samples from one that the user has divided, by its first batch."""
    with isolate_rng(include_cuda=False):
        torch.default_generator.manual_seed(0)
        first: Any = next(iter(loaders.index_sampler(loader)), [])
        indices = [first] if loader.batch_sampler is None else first
        samples = [loader.dataset[index] for index in indices]
    contents = apply_to_collection(samples, (torch.Tensor, np.ndarray), lambda each: each.tolist())
    return len(set(from_working_ranks(repr(contents)))) == 1


def _inexact(what: str, way_out: str) -> Inexact:
    return Inexact(
        f"ExactEvaluation cannot evaluate {what} as one process would. {way_out} "
        "Or evaluate on one device."
    )
