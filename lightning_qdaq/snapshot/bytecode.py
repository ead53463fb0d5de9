"""Which names a piece of code uses and binds."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType

from lightning_qdaq.code.functions import nested
from lightning_qdaq.snapshot.addresses import layers
from lightning_qdaq.snapshot.project import is_users, is_users_namespace, namespace_of


@lru_cache(4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """Return the global variables that ``code`` reads."""
    names = [
        instruction.argval
        for part in nested(code)
        for instruction in dis.get_instructions(part)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    ]
    return tuple(dict.fromkeys(names))


def all_names(code: CodeType) -> set[str]:
    """Return the globals and attributes that ``code`` names."""
    return {name for part in nested(code) for name in part.co_names}


def submodules(package: str, names: set[str]) -> Iterator[str]:
    """Yield the imported modules below ``package`` that these attributes lead to."""
    for name in names:
        if f"{package}.{name}" in sys.modules:
            yield f"{package}.{name}"
            yield from submodules(f"{package}.{name}", names)


def may_compute(module: CodeType, name: str) -> bool:
    """Whether running a module may bind ``name`` to anything but a constant."""
    for part in nested(module):
        store = "STORE_NAME" if part is module else "STORE_GLOBAL"
        for before, instruction in pairwise(dis.get_instructions(part)):
            is_store = instruction.opname in (store, "STORE_GLOBAL") and instruction.argval == name
            if is_store and before.opname != "LOAD_CONST":
                return True
    return False


def names_reached(functions: Iterable[object]) -> set[str]:
    """Return the names in these functions, and in all of the user's code that they name."""
    names: set[str] = set()
    pending, seen = list(functions), set()
    while pending:
        value = layers(pending.pop())[-1]
        if id(value) in seen or not is_users(value):
            continue
        seen.add(id(value))
        if isinstance(value, type):
            pending += [*value.__bases__, *vars(value).values()]
        elif isinstance(value, FunctionType):
            own = all_names(value.__code__)
            names |= own
            for name in own & value.__globals__.keys():
                found = value.__globals__[name]
                pending.append(found)
                if type(found) is ModuleType and is_users_namespace(namespace_of(found)):
                    pending += [vars(found)[member] for member in own & vars(found).keys()]
    return names
