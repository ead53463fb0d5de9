"""Look-ups in a model's modules and parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import nn

_Layer = TypeVar("_Layer")


def count_params(model: nn.Module) -> int:
    """Return the number of learnable values. Frozen ones are left out; shared ones count once.

    Example:
        >>> from torch import nn
        >>> count_params(nn.Linear(3, 2))
        8
    """
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def find_layers(
    model: nn.Module, layer_class: type[_Layer] | tuple[type[_Layer], ...]
) -> Iterator[_Layer]:
    """Yield each module of that class once, children before parents, ``model`` included.

    Example:
        >>> from torch import nn
        >>> list(find_layers(nn.Sequential(nn.Linear(3, 2), nn.ReLU()), nn.ReLU))
        [ReLU()]
    """
    return (layer for _, layer in find_named_layers(model, layer_class))


def find_named_layers(
    model: nn.Module, layer_class: type[_Layer] | tuple[type[_Layer], ...], name_prefix: str = ""
) -> Iterator[tuple[str, _Layer]]:
    """Yield ``(dotted name, module)`` in the order of ``find_layers``.

    Example:
        >>> from torch import nn
        >>> list(find_named_layers(nn.Sequential(nn.Linear(3, 2), nn.ReLU()), nn.ReLU, "net"))
        [('net.1', ReLU())]
    """
    for name, module in _children_first(model, name_prefix.removesuffix("."), set()):
        if isinstance(module, layer_class):
            yield name, module


def find_param_by_name(module: nn.Module, name: str) -> nn.Parameter | None:
    """Return the parameter with that dotted name, or ``None``. A shared one has all its names.

    Example:
        >>> from torch import nn
        >>> find_param_by_name(nn.Sequential(nn.Linear(3, 2)), "0.bias").shape
        torch.Size([2])
    """
    return dict(module.named_parameters(remove_duplicate=False)).get(name)


def _children_first(
    module: nn.Module, name: str, seen: set[int]
) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    for child_name, child in module.named_children():
        if id(child) not in seen:
            yield from _children_first(child, f"{name}.{child_name}" if name else child_name, seen)
    yield name, module
