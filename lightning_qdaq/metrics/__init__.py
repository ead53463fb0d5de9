"""A weighted mean that is exact, nested, and right across uneven ranks."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from types import FrameType
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from lightning_qdaq import _means
from lightning_qdaq._means import Mean, Tree
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.metrics.identity import Identity, look_up_keys

Weight: TypeAlias = float | Tensor | Sequence[float] | np.ndarray[Any, Any]

_STATE_KEY = "means"


@dataclass(frozen=True)
class _Share:
    """What one rank sends to the others."""

    identity: Identity
    tree: Tree | None
    lacks_other_ranks: bool


@dataclass(frozen=True)
class _Saver:
    """The process that saved a mean. With a ``world_size`` of 1, the mean is whole."""

    rank: int = 0
    world_size: int = 1


class MeanAccumulator(Metric):
    """The weighted mean of numbers, tensors (element by element), and dicts and lists of them.

    It sums in float64, whatever the inputs and the model use. The result has the structure and
    the shapes of the input, and each key has its own total weight.

    Args:
        update_weight: How much the newest value counts. 1 gives the plain weighted mean, and more
            follows recent values more closely.
        sync_on_compute: Whether ``compute`` covers all ranks, or this one alone.
        name: Tells it from other accumulators when ranks exchange their means. It is needed only
            if the ranks create their accumulators in different ways.

    Example:
        >>> mean = MeanAccumulator()
        >>> mean.update({"loss": 1.0, "accuracy": 0.5}, weight=3)
        >>> mean.update({"loss": 5.0})
        >>> mean.value()
        {'loss': 2.0, 'accuracy': 0.5}
    """

    is_differentiable = False
    full_state_update = False

    def __init__(
        self, update_weight: float = 1, *, sync_on_compute: bool = True, name: str | None = None
    ) -> None:
        if not isinstance(update_weight, (float, Real)) or not 0 < update_weight < math.inf:
            raise ArgumentError(
                f"update_weight must be a finite number above 0, not {update_weight!r}."
            )
        super().__init__(sync_on_compute=sync_on_compute, compute_with_cache=False)
        self.update_weight = float(update_weight)
        # Not registered with add_state, which would cast them with the model and could not
        # merge ranks that hold different keys. Only `_own` ever travels to other ranks, so
        # nothing is counted twice.
        self._own: Tree | None = None
        self._reduced: Tree | None = None
        self._in_state_dict = False
        self._identity = Identity.new(name, _creator(self))
        self._saver: _Saver | None = None  # Of a loaded mean, until the ranks are known.
        self._lacks_other_ranks = False
        self._reduced_at = -1  # The count of updates at the last `reduce`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A checkpoint's hyperparameters can hold one that was pickled without the later fields.
        super().__setstate__(MeanAccumulator().__getstate__() | state)

    def __deepcopy__(self, memo: dict[int, object]) -> MeanAccumulator:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._identity = self._identity.of_copy()
        return twin

    def update(self, value: Any, weight: Weight = 1.0) -> None:
        """Move the mean towards ``value`` by ``u*w / (W + u*w)``, without waiting for a GPU.

        ``u`` is ``update_weight``, ``w`` is ``weight``, and ``W`` is the sum of the earlier
        weights. A value of weight 0 counts for nothing; any other NaN propagates.

        A 1-D ``weight`` gives one weight to each entry along the first dimension of the values,
        which is averaged away.
        """
        self._absorb(value, weight)

    def add(self, value: Any, weight: Weight = 1.0) -> None:
        """Another name for ``update``."""
        self.update(value, weight)

    @torch.jit.unused
    def forward(self, value: Any, weight: Weight = 1.0) -> Any:
        """Update, and return this one value as tensors: what ``self.log`` shows for the step."""
        self.update(value, weight)
        if _means.is_per_sample(weight):
            tree = _means.observe_samples(value, weight)
        else:
            tree = _means.observe(value, 1.0)
        self._forward_cache = _means.map_leaves(tree, self._as_tensor)
        return self._forward_cache

    def compute(self) -> Any:
        """Return the mean over all ranks as tensors, or NaN when empty.

        Every rank must call it. If the ranks are computing different accumulators, all raise.
        """
        tree = self._over_ranks() if self.sync_on_compute else self._own_tree()
        if tree is None:
            return self._as_tensor(Mean(0.0, 0.0, True))
        _means.check_weights(tree)
        return _means.map_leaves(tree, self._as_tensor)

    def value(self) -> Any:
        """Return this rank's mean, with floats for numbers, or ``None`` when empty.

        After ``reduce`` it includes what the other ranks held at that time.
        """
        tree = self._own_tree() if self._reduced is None else self._reduced
        if tree is None or not any(mean.weight for mean in _means.leaves(tree)):
            return None
        _means.check_weights(tree)
        return _means.map_leaves(
            tree, lambda mean: mean.result().item() if mean.of_numbers else self._as_tensor(mean)
        )

    def reduce(self) -> None:
        """Make ``value`` the mean over all ranks. Every rank must call it, as often as it likes."""
        self._reduced = self._over_ranks()
        self._reduced_at = self._update_count

    def reset(self) -> None:
        """Empty it."""
        super().reset()
        self._own = self._reduced = self._saver = None
        self._lacks_other_ranks = False

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Add, by weight, what another ``MeanAccumulator`` was given."""
        if not isinstance(incoming_state, MeanAccumulator):
            raise ArgumentError(
                f"Only a MeanAccumulator can be merged, not {type(incoming_state).__name__}."
            )
        incoming = incoming_state._own_tree()
        if incoming is not None:
            self._merge(incoming, 1.0)

    def persistent(self, mode: bool = False) -> None:
        """Choose whether ``state_dict``, and so a checkpoint, holds the mean.

        On several ranks, call ``reduce`` before saving: a checkpoint is written by one rank, and
        otherwise holds only its share. The other ranks refuse to go on from that.
        """
        self._in_state_dict = mode

    # A compiled training step would otherwise be compiled again for every new sum.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _absorb(self, value: Any, weight: Weight) -> None:
        if _means.is_per_sample(weight):
            new = _means.observe_samples(value, weight)
        else:
            new = _means.observe(value, _means.as_weight(weight))
        self._merge(new, self.update_weight)

    def _merge(self, new: Tree, emphasis: float) -> None:
        if self._saver is not None:
            self._settle_loaded_mean()
        own = _means.merge(self._own, new, emphasis)
        reduced = None if self._reduced is None else _means.merge(self._reduced, new, emphasis)
        # Assigning a Module's attributes the usual way costs more than the whole update.
        vars(self).update(_own=own, _reduced=reduced, _update_count=self._update_count + 1)

    def _this_process(self) -> _Saver:
        if self.sync_on_compute and self.distributed_available_fn():
            return _Saver(dist.get_rank(), dist.get_world_size())
        return _Saver()

    def _settle_loaded_mean(self) -> None:
        """Decide what a loaded mean is to this rank. It may be loaded before there are ranks."""
        saver, self._saver = self._saver, None
        here = self._this_process()
        if saver is None or saver == here:
            return
        if saver.world_size > 1:
            self._lacks_other_ranks = True
        elif here.rank > 0:  # Rank 0 carries the whole mean on, so that it counts once.
            self._reduced, self._own = self._own, None

    def _own_tree(self) -> Tree | None:
        self._settle_loaded_mean()
        if self._lacks_other_ranks:
            raise _incomplete_mean()
        return self._own

    def _over_ranks(self) -> Tree | None:
        if not self.distributed_available_fn() or dist.get_world_size() == 1:
            return self._own_tree()
        self._settle_loaded_mean()
        look_up_keys(self, _identity_of)
        own = self._own and _means.map_leaves(self._own, lambda mean: mean.to("cpu"))
        share = _Share(self._identity, own, self._lacks_other_ranks)
        shares = [share] * dist.get_world_size()
        # Gloo fills the buffers from its own thread, which may not touch inference tensors.
        with torch.inference_mode(False):
            dist.all_gather_object(shares, share)
        _check_shares(shares)
        filled = [share.tree for share in shares if share.tree is not None]
        return functools.reduce(_means.merge, filled) if filled else None

    def _as_tensor(self, mean: Mean) -> Tensor:
        result = mean.result().float() if self.device.type == "mps" else mean.result()
        if self.device.type == "cpu":
            return result
        # A blocking copy to a GPU would wait for all the work that is queued there.
        return result.to(self.device, non_blocking=self.device.type == "cuda")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not self._in_state_dict:
            return
        if self._saver is not None:  # It is as it was loaded.
            tree, saver = self._own, self._saver
        elif self._reduced is not None and self._reduced_at == self._update_count:
            tree, saver = self._reduced, _Saver()
        else:
            tree, saver = self._own_tree(), self._this_process()
        state = {} if tree is None else _means.dump(tree) | vars(saver)
        destination[prefix + _STATE_KEY] = state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state = state_dict.pop(prefix + _STATE_KEY, None)
        if state is not None:
            self.reset()
        if state:
            self._merge(_means.load(state), 1.0)
            self._saver = _Saver(state.get("rank", 0), state.get("world_size", 1))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        """Refuse a wrapper that puts a mean together from registered states: there are none."""
        raise ArgumentError(
            "MeanAccumulator cannot be wrapped in Running. For a mean that follows recent values, "
            "pass update_weight above 1; for a fixed window, use torchmetrics' RunningMean."
        )

    def _wrap_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        """Leave out Metric's wrapper, which costs more than the update itself."""
        return update

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """Leave out Metric's wrapper, which squeezes shapes and warns on a rank that is empty."""
        return compute


def _creator(accumulator: MeanAccumulator) -> FrameType:
    """Return the frame that is creating ``accumulator``, outside any subclass's ``__init__``."""
    frame = inspect.currentframe()
    assert frame is not None
    frame = frame.f_back or frame
    constructors = {
        getattr(vars(base).get("__init__"), "__code__", None) for base in type(accumulator).__mro__
    }
    while frame.f_code in constructors and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _identity_of(value: object) -> Identity | None:
    return value._identity if issubclass(type(value), MeanAccumulator) else None  # type: ignore[attr-defined]


def _check_shares(shares: list[_Share]) -> None:
    """Raise if the shares make no mean. Every rank has them all, so every rank raises."""
    first = shares[0].identity
    for rank, share in enumerate(shares):
        if not share.identity.matches(first):
            raise ArgumentError(
                f"Rank 0 is computing the MeanAccumulator {first}, but rank {rank} is computing "
                f"{share.identity}. Compute, or first log, them in the same order on every rank, "
                "or put the values into one accumulator as a dict, which is merged by key. If "
                "these two are meant to be one, create both with the same name=."
            )
    if any(share.lacks_other_ranks for share in shares):
        raise _incomplete_mean()


def _incomplete_mean() -> ArgumentError:
    return ArgumentError(
        "This MeanAccumulator was loaded from a checkpoint that holds only one rank's share of it. "
        "Call reset() to start it afresh. For a checkpoint with the whole mean, call reduce() on "
        "every rank before saving."
    )
