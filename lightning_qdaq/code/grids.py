"""Tell the statements that trials run from those that only set up the sweep.

A module counts as a whole, but a grid that grows in it changes no result. So a statement is left
out if it assigns values of this call's grid, or defines a function that calls ``run_sweep``, and
none of the code that remains mentions its name.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

_CONTAINERS = (list, tuple, set, frozenset, range, dict)


def without_sweep_setup(
    modules: Mapping[str, list[ast.stmt]],
    grid_values: Iterable[object],
    mentioned: Collection[str],
    sweeping: Collection[str],
) -> dict[str, list[ast.stmt]]:
    """Return each module's statements, without those that only set up the sweep.

    Args:
        grid_values: The values of this call's parameters, and its seeds.
        mentioned: The names that the trials' code uses outside these modules.
        sweeping: The modules whose text has ``run_sweep`` in it.
    """
    in_grid = {repr(leaf) for value in grid_values for leaf in _leaves(value)}
    left_out: dict[ast.stmt, str] = {}
    for module, statements in modules.items():
        for statement in statements:
            name = _name_if_setup(statement, module, in_grid, module in sweeping)
            if name is not None:
                left_out[statement] = name

    names = set(mentioned)
    unread = [s for statements in modules.values() for s in statements if s not in left_out]
    while left_out:
        names.update(name for statement in unread for name in mentions(statement))
        unread = [statement for statement, name in left_out.items() if name in names]
        if not unread:
            break
        for statement in unread:
            del left_out[statement]
    return {name: [s for s in body if s not in left_out] for name, body in modules.items()}


def _name_if_setup(
    statement: ast.stmt, module: str, in_grid: set[str], can_sweep: bool
) -> str | None:
    if isinstance(statement, ast.FunctionDef):
        calls_it = can_sweep and "run_sweep" in mentions(statement)
        return statement.name if calls_it else None
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        target, expression = statement.targets[0], statement.value
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        target, expression = statement.target, statement.value
    else:
        return None
    if not isinstance(target, ast.Name):
        return None
    try:
        value = ast.literal_eval(expression)
    except (ValueError, TypeError, RecursionError):
        value = getattr(sys.modules.get(module), "__dict__", {}).get(target.id)
    if not _is_container(value):
        return None
    is_in_grid = (repr(leaf) in in_grid for leaf in _leaves(value))
    return target.id if next(is_in_grid, False) and all(is_in_grid) else None


def _is_container(value: object) -> bool:
    return type(value) in _CONTAINERS or _is_numpy(value, dimensions=1)


def _is_numpy(value: object, dimensions: int) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == dimensions


def _leaves(value: Any, depth: int = 8) -> Iterator[object]:
    if depth and _is_container(value):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _leaves(item, depth - 1)
    else:
        yield value.item() if _is_numpy(value, dimensions=0) else value


def mentions(statement: ast.stmt) -> Iterator[str]:
    """Yield the names, attributes and texts in a statement."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.alias) and node.asname:
            yield node.name
