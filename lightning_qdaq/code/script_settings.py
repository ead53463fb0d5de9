"""Find what the calling script sets in modules, as in ``config.EPOCHS = args.epochs``.

Trials inherit such a value, and neither the module's text nor the trials' function shows it.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Collection, Iterator
from types import ModuleType

from lightning_qdaq.code import modules

# The methods of dicts, and of the usual config classes, that take in settings.
_SETTERS = ("update", "setdefault", "merge_from_file", "merge_from_list", "merge_with")


def set_by_script(statements: list[ast.stmt], in_trials: Collection[str]) -> dict[str, object]:
    """Return the values of those variables of modules, by the script's name for each.

    Args:
        in_trials: The script's functions and classes that trials run, and so the script does not.
    """
    own = [s for s in statements if getattr(s, "name", None) not in in_trials]
    chains = [chain for statement in own for chain in _changed_by(statement)]
    if not chains:
        return {}
    project = [sys.modules[name] for name in modules.loaded()]
    held = {id(value) for module in project for value in vars(module).values()}
    found = {}
    for chain in chains:
        owner: object = sys.modules["__main__"]
        for depth, name in enumerate(chain, start=1):
            value = vars(owner).get(name)
            if not isinstance(value, ModuleType):
                if owner in project or (depth == 1 and value is not None and id(value) in held):
                    found[".".join(chain[:depth])] = value
                break
            owner = value
    return found


def _changed_by(statement: ast.stmt) -> Iterator[list[str]]:
    """Yield the dotted names that are assigned to or into, such as ``["config", "CFG"]``."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield _dotted(node)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _SETTERS:
            yield _dotted(node.func)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "setattr":
            yield from map(_dotted, node.args[:1])


def _dotted(node: ast.expr) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    if isinstance(node, ast.Subscript):
        return _dotted(node.value)
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "vars" and node.args:
        return _dotted(node.args[0])
    return ["?"]
