"""Weighted means of nested values, as trees with a running ``Mean`` at each leaf.

Nothing here changes a tree or a tensor in place. So a refused update leaves no trace, and state
that was made under inference mode can be carried on outside it.

A checkpoint can hold a pickled ``Mean``, so this module must keep its name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightning_qdaq.errors import ArgumentError

# Scalars on the CPU are Python floats, which are float64 and far cheaper than tensors.
Amount: TypeAlias = float | Tensor
Tree: TypeAlias = "Mean | dict[Any, Tree] | list[Tree] | tuple[Tree, ...]"
Path: TypeAlias = tuple[object, ...]


@dataclass(frozen=True)
class Mean:
    """A mean as ``total / weight``. ``of_numbers`` holds while no tensor has gone into it."""

    total: Amount
    weight: Amount
    of_numbers: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return () if isinstance(self.total, float) else tuple(self.total.shape)

    def to(self, device: torch.device | str) -> Mean:
        # A blocking copy to a GPU would wait for all the work that is queued there.
        is_cuda = torch.device(device).type == "cuda"
        total, weight = (
            amount.to(device, non_blocking=is_cuda) if isinstance(amount, Tensor) else amount
            for amount in (self.total, self.weight)
        )
        return Mean(total, weight, self.of_numbers)

    def result(self) -> Tensor:
        """Return the mean as a new float64 tensor, which is NaN if nothing had any weight."""
        return torch.as_tensor(self.total, dtype=torch.float64) / self.weight


def as_weight(weight: object) -> Amount:
    """Check a weight. A bad one on a GPU becomes NaN, for ``check_weights`` to find later."""
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_complex():
        if _stays_on_device(weight):
            kept = weight.detach().reshape(()).double()
            return kept.where(kept >= 0, math.nan)
        weight = weight.item()
    if not isinstance(weight, (float, int, Real)) or not 0 <= float(weight) < math.inf:
        raise ArgumentError(f"weight must be one finite number, 0 or more, not {weight!r}.")
    return float(weight)


def is_per_sample(weight: object) -> bool:
    """Return whether ``weight`` has an entry for each sample."""
    if isinstance(weight, (float, int)):
        return False
    return isinstance(weight, (list, tuple)) or getattr(weight, "ndim", 0) == 1


def observe_samples(value: object, weight: Any) -> Tree:
    """Return the tree of the weighted means along the first dimension of each leaf."""
    try:
        weights = (
            weight if isinstance(weight, Tensor) else torch.from_numpy(np.array(weight, float))
        )
    except (TypeError, ValueError):
        weights = None
    if weights is None or weights.ndim != 1 or weights.is_complex():
        raise ArgumentError(f"weight must be a number, or one number per sample, not {weight!r}.")
    weights = _as_doubles(weights)
    is_valid = (weights >= 0) & weights.isfinite()
    if not _stays_on_device(weights) and not is_valid.all():
        wrong = weights[~is_valid][0].item()
        raise ArgumentError(f"Each weight must be a finite number, 0 or more, not {wrong}.")
    return _observe_samples(value, weights.where(is_valid, math.nan), ())


def _observe_samples(value: object, weights: Tensor, path: Path) -> Tree:
    if isinstance(value, Mapping):
        return {key: _observe_samples(item, weights, (*path, key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        if not all(isinstance(item, Real) for item in value):
            items = [_observe_samples(item, weights, (*path, i)) for i, item in enumerate(value)]
            return _like(value, items)
        value = np.array(value, float)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.astype(np.float64))

    if not isinstance(value, Tensor) or value.is_complex() or value.shape[:1] != weights.shape:
        if len(weights) == 1:  # It is the weight of the whole value.
            return observe(value, as_weight(weights[0]), path)
        raise ArgumentError(
            f"weight must be one number, or one for each entry along the first dimension of "
            f"{_name(path)}. It has {len(weights)}, and the value is "
            f"{_describe(observe(value, 1.0, path))}."
        )
    samples = _as_doubles(value)
    if weights.is_cpu:
        weight = _as_amount(weights.sum())
        weights = weights.to(samples.device, non_blocking=samples.is_cuda)
    else:
        weight = weights.sum()
    weighted = _weigh(samples, weights.reshape(-1, *[1] * (samples.ndim - 1)))
    assert isinstance(weighted, Tensor)
    return Mean(_as_amount(weighted.sum(0)), weight, False)


def check_weights(tree: Tree) -> None:
    if not all(math.isfinite(mean.weight) for mean in leaves(tree)):
        raise ArgumentError(
            "A weight that was passed as a GPU tensor was negative or not finite. Weights must be "
            "0 or more: correct it and call reset()."
        )


def observe(value: object, weight: Amount, path: Path = ()) -> Tree:
    """Return the tree of one value, which shares no memory and no graph with it."""
    if isinstance(value, Tensor) and not value.is_complex():
        return Mean(_weigh(_as_amount(value), weight), weight, False)
    if isinstance(value, (float, int, Real, np.bool_)):
        return Mean(_weigh(float(value), weight), weight, True)
    if isinstance(value, Mapping):
        return {key: observe(item, weight, (*path, key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return _like(value, [observe(item, weight, (*path, i)) for i, item in enumerate(value)])
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return observe(torch.from_numpy(value.astype(np.float64)), weight, path)
    kind = getattr(value, "dtype", type(value).__name__)
    raise ArgumentError(
        f"Cannot average {_name(path)}, which is of type {kind}. Pass real numbers, tensors, or "
        "dicts and lists of them."
    )


def merge(old: Tree | None, new: Tree, emphasis: float = 1.0, path: Path = ()) -> Tree:
    """Move each mean of ``old`` towards that of ``new``, which counts ``emphasis`` times."""
    if old is None:
        return new
    if isinstance(old, Mean) and isinstance(new, Mean) and old.shape == new.shape:
        return _combine(old, new, emphasis)
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merge(old.get(key), new[key], emphasis, (*path, key)) for key in new}
    if isinstance(old, (list, tuple)) and isinstance(new, (list, tuple)) and len(old) == len(new):
        return _like(old, [merge(old[i], new[i], emphasis, (*path, i)) for i in range(len(old))])
    raise ArgumentError(
        f"Cannot average {_name(path)}: it was {_describe(old)} and is now {_describe(new)}. Keep "
        "its shape the same in every update and on every rank, or call reset() in between."
    )


def map_leaves(tree: Tree, convert: Callable[[Mean], object]) -> Any:
    if isinstance(tree, Mean):
        return convert(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(item, convert) for key, item in tree.items()}
    return _like(tree, [map_leaves(item, convert) for item in tree])


def leaves(tree: Tree) -> Iterator[Mean]:
    if isinstance(tree, Mean):
        yield tree
    else:
        branches = tree.values() if isinstance(tree, dict) else tree
        for branch in branches:
            yield from leaves(branch)


def dump(tree: Tree) -> dict[str, Any]:
    """Return the tree as plain containers and tensors, for a checkpoint."""

    def total(mean: Mean) -> Amount:
        if mean.of_numbers:
            return float(mean.total)
        return torch.as_tensor(mean.total, dtype=torch.float64).clone()

    return {
        "totals": map_leaves(tree, total),
        "weights": [float(mean.weight) for mean in leaves(tree)],
    }


def load(state: Mapping[str, Any]) -> Tree:
    weights = iter(state["weights"])
    totals = observe(state["totals"], 1.0)
    tree: Tree = map_leaves(totals, lambda mean: Mean(mean.total, next(weights), mean.of_numbers))
    return tree


def _stays_on_device(tensor: Tensor) -> bool:
    """Reading a GPU's tensor would wait for the GPU. Apple's has no float64, so there we must."""
    return not (tensor.is_cpu or tensor.is_mps)


def _as_doubles(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.double() if _stays_on_device(tensor) else tensor.cpu().double()


def _as_amount(tensor: Tensor) -> Amount:
    if _stays_on_device(tensor):
        return tensor.detach().to(torch.float64, copy=True)
    if tensor.ndim == 0:
        return float(tensor.item())
    return tensor.detach().cpu().to(torch.float64, copy=True)


def _weigh(amount: Amount, weight: Amount) -> Amount:
    """Multiply, but let a weight of 0 silence NaN too: the loss of an empty batch is NaN."""
    if isinstance(weight, Tensor):
        if isinstance(amount, Tensor):
            amount = amount.to(weight.device, non_blocking=weight.is_cuda)
        return (amount * weight).where(weight != 0, 0.0)
    if weight == 0:
        return torch.zeros_like(amount) if isinstance(amount, Tensor) else 0.0
    return amount if weight == 1 else amount * weight


def _combine(old: Mean, new: Mean, emphasis: float) -> Mean:
    if isinstance(old.total, Tensor) and isinstance(new.total, Tensor):
        before, now = old.total.device, new.total.device
        if before != now:  # Never back to the CPU, which would wait for the GPU.
            old, new = (old, new.to(before)) if now.type == "cpu" else (old.to(now), new)
    weight = old.weight + new.weight
    if emphasis == 1:
        total = old.total + new.total
    else:
        # Sums, not differences from the mean: those would turn an infinite mean into NaN.
        emphasised = old.weight + emphasis * new.weight
        scale = weight / (emphasised + (emphasised == 0))
        total = (old.total + emphasis * new.total) * scale
    return Mean(total, weight, old.of_numbers and new.of_numbers)


def _like(model: list[Any] | tuple[Any, ...], items: list[Any]) -> list[Any] | tuple[Any, ...]:
    if isinstance(model, list):
        return items
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)


def _name(path: Path) -> str:
    return "value" + "".join(f"[{key!r}]" for key in path)


def _describe(tree: Tree) -> str:
    if isinstance(tree, Mean):
        return f"a tensor of shape {tree.shape}" if tree.shape else "a scalar"
    return "a dict" if isinstance(tree, dict) else f"a sequence of length {len(tree)}"
