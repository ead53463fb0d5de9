"""The ``search`` of a sweep file."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.cli.document import LineError, Node

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

    from lightning_qdaq.integrations.optuna import OptunaSearch

_EXAMPLE = "search: {trials: 30, space: {lr: {log: [1e-4, 1e-1]}, opt: [sgd, adam]}}"
_RANGES = ("log", "uniform", "int")


def read_search(node: Node, check_choices: Callable[[Node], None]) -> OptunaSearch:
    """``check_choices`` refuses values that were meant as a list, but are not written as one."""
    entries: dict[object, Node] = node.value if isinstance(node.value, dict) else {}
    for key, entry in entries.items():
        if key not in ("trials", "space"):
            raise LineError(entry.line, f"`search` has the keys `trials` and `space`, not {key!r}.")
    if len(entries) < 2:
        raise LineError(node.line, f"`search` needs `trials` and `space`, as in `{_EXAMPLE}`.")
    trials, space = entries["trials"], entries["space"]
    if type(trials.value) is not int or trials.value < 1:
        problem = f"`trials` must be a whole number of at least 1, not {trials.plain()!r}."
        raise LineError(trials.line, problem)
    if not isinstance(space.value, dict) or not space.value:
        raise LineError(space.line, f"`space` maps names to what is drawn, as in `{_EXAMPLE}`.")
    try:
        from lightning_qdaq.integrations.optuna import OptunaSearch
    except ModuleNotFoundError as error:
        raise LineError(node.line, str(error)) from None
    for entry in space.value.values():
        check_choices(entry)
    distributions = {name: _distribution(name, entry) for name, entry in space.value.items()}
    return OptunaSearch(distributions, trials.value)


def describe(search: OptunaSearch) -> str:
    """A table of what a file's search draws, in which one sees how each value was read."""
    assert not callable(search.space)
    rows = [[name, _show(distribution)] for name, distribution in search.space.items()]
    return Table(["parameter", "drawn from"], rows).to_text()


def _distribution(name: object, node: Node) -> BaseDistribution:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if not isinstance(name, str) or not name:
        raise LineError(node.line, f"a parameter's name must be text, not {name!r}. Quote it.")
    if isinstance(node.value, list) and node.value:
        return CategoricalDistribution(node.plain())
    if not isinstance(node.value, dict) or len(node.value) != 1 or not {*node.value} < {*_RANGES}:
        raise LineError(
            node.line,
            f"{name} must be a list of choices, or one of {{log: [low, high]}}, "
            "{uniform: [low, high]} and {int: [low, high]}. A constant goes under `grid`.",
        )
    ((kind, bounds),) = node.value.items()
    low, high = _bounds(f"`{kind}` of {name}", bounds, whole=kind == "int")
    if kind == "log" and low <= 0:
        problem = f"`log` of {name} takes the values themselves, which must be above 0, "
        raise LineError(bounds.line, f"{problem}such as [1e-4, 1e-1]. It has {low!r}.")
    if kind == "int":
        return IntDistribution(low, high)
    return FloatDistribution(low, high, log=kind == "log")


def _bounds(what: str, node: Node, *, whole: bool) -> list[Any]:
    bounds, kinds = node.plain(), (int,) if whole else (int, float)
    is_pair = isinstance(bounds, list) and len(bounds) == 2
    if not is_pair or not all(type(x) in kinds and abs(x) < math.inf for x in bounds):
        numbers = "whole numbers" if whole else "numbers"
        raise LineError(node.line, f"{what} must be two {numbers}, [low, high], not {bounds!r}.")
    if bounds[0] > bounds[1]:
        raise LineError(node.line, f"{what} must have the lower number first: {bounds[::-1]!r}.")
    return list(bounds)


def _show(distribution: Any) -> str:
    if hasattr(distribution, "choices"):
        return ", ".join(map(repr, distribution.choices))
    is_whole = isinstance(distribution.low, int)
    kind = "whole numbers" if is_whole else "on a log scale" if distribution.log else "uniformly"
    return f"{distribution.low!r} to {distribution.high!r}, {kind}"
