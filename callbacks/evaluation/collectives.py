"""Find the calls in a module's hooks that wait for the other ranks, before one of them hangs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

from torch import nn

_COLLECTIVES = frozenset(
    {
        *("all_gather", "all_gather_into_tensor", "all_gather_object", "gather_object"),
        *("all_reduce", "reduce_scatter", "all_to_all", "barrier", "broadcast", "reduce"),
    }
)
_OWNERS = frozenset({"dist", "distributed", "strategy"})
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "torchmetrics", "lightning_qdaq")

OWN_GATHER = "self.all_gather"


def collectives_in(module: nn.Module, *hooks: str) -> set[str]:
    """Return the collective calls that the user's code names in ``hooks`` and what they call.

    It reads names in bytecode, and does not follow calls into installed packages.
    """
    found: set[str] = set()
    seen: set[FunctionType] = set()
    pending = [(module, getattr(type(module), hook, None)) for hook in hooks]
    while pending:
        owner, candidate = pending.pop()
        function = _users_function(candidate)
        if function is None or function in seen:
            continue
        seen.add(function)
        names = set(_names(function.__code__))
        found |= _collectives_among(names, function)
        pending += _callees(names, function, owner)
    return found


def _users_function(candidate: object) -> FunctionType | None:
    if not isinstance(candidate, FunctionType):
        return None
    function: FunctionType = inspect.unwrap(candidate)
    if not isinstance(function, FunctionType) or "site-packages" in function.__code__.co_filename:
        return None
    package = (function.__module__ or "").partition(".")[0]
    return None if package in _LIBRARIES else function


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _collectives_among(names: set[str], function: FunctionType) -> set[str]:
    found = set()
    for name in names & _COLLECTIVES:
        home = getattr(function.__globals__.get(name), "__module__", None) or ""
        if names & _OWNERS or home.startswith("torch.distributed"):
            found.add(name)
        elif name == "all_gather":
            found.add(OWN_GATHER)
    return found


def _callees(
    names: set[str], function: FunctionType, owner: nn.Module
) -> Iterator[tuple[nn.Module, object]]:
    children = dict(owner.named_children())
    for name in names:
        yield owner, getattr(type(owner), name, None)
        named = function.__globals__.get(name)
        yield owner, named
        if isinstance(named, ModuleType | type):  # As in `losses.gather(...)` or `Gather.apply`.
            for attribute in (*names, "forward"):
                member = inspect.getattr_static(named, attribute, None)
                yield owner, getattr(member, "__func__", member)
        if name in children:
            for layer in children[name].modules():
                yield layer, type(layer).forward
