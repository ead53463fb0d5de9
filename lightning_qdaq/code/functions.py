"""Read a live function: its syntax, and the variables and modules that it uses."""

from __future__ import annotations
import __future__

import ast
import dis
import linecache
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Literal

from lightning_qdaq.code import modules
from lightning_qdaq.private.cpython import is_being_imported

_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_LOADS_OF_VARIABLES = ("_GLOBAL", "_GLOBALS", "_NAME", "DEREF")


@dataclass(frozen=True)
class Part:
    """The attribute or the key that a function reads of a variable."""

    kind: Literal["attribute", "key"]
    name: str


Uses = set[Part | None]  # None stands for the whole variable.


def is_importable(definition: FunctionType | type) -> bool:
    """Return whether importing its module gives this very function or class."""
    module = sys.modules.get(definition.__module__)
    if module is None or definition.__module__ == "__main__" or is_being_imported(module):
        return False
    found: object = module
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is definition


def is_users(definition: object) -> bool:
    """Return whether a function or class is defined in the script or in the project."""
    name = str(getattr(definition, "__module__", ""))
    if name == "__main__":
        return True
    if name == "builtins" or modules.is_foreign(name):
        return False
    return modules.is_project_file(file_of(definition) or "")


def file_of(definition: object) -> str | None:
    module = sys.modules.get(str(getattr(definition, "__module__", "")))
    return getattr(module, "__file__", None)


def is_generated(function: FunctionType) -> bool:
    """Return whether it is a method such as a dataclass writes, which differs between Pythons."""
    return function.__code__.co_filename == "<string>" and function.__name__.startswith("__")


def has_users_body(function: FunctionType) -> bool:
    """Return whether it is more than a library's wrapper that has taken the user's name."""
    is_scripts = function.__globals__.get("__name__") == "__main__"
    return is_scripts or modules.is_project_file(function.__code__.co_filename)


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def uses_of_variables(function: CodeType) -> dict[str, Uses]:
    """Return which parts of each global or enclosing variable a function reads."""
    uses: dict[str, Uses] = {}
    for code in nested(function):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for step, second, third in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
            if step.opname.startswith("LOAD_") and step.opname.endswith(_LOADS_OF_VARIABLES):
                uses.setdefault(step.argval, set()).add(_part_read_by(second, third))
    return uses


def _part_read_by(second: dis.Instruction, third: dis.Instruction) -> Part | None:
    if second.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return Part("attribute", second.argval)
    is_indexed = third.opname == "BINARY_SUBSCR" or third.argrepr == "[]"
    if second.opname == "LOAD_CONST" and isinstance(second.argval, str) and is_indexed:
        return Part("key", second.argval)
    return None


def variables(function: FunctionType, names: Collection[str]) -> dict[str, object]:
    """Return the globals among ``names``, and the variables of the functions around it."""
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable that has no value yet.
            values[name] = cell.cell_contents
    return values


def imported_by(function: CodeType) -> Iterator[str]:
    """Yield the modules that import statements inside a function may mean."""
    for code in nested(function):
        base = ""
        for instruction in dis.get_instructions(code):
            if instruction.opname == "IMPORT_NAME":
                base = instruction.argval
                if base:
                    yield base
            elif instruction.opname == "IMPORT_FROM" and base:
                yield f"{base}.{instruction.argval}"


def syntax(code: CodeType) -> list[object]:
    """Return a function's arguments and body; nothing if its source is lost or has been edited."""
    tree, compiled = _compiled(_source_of(code), code.co_flags & _LAZY_ANNOTATIONS)
    if code not in compiled:
        return []
    found: list[object] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            if (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name):
                names = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
                found += [names, node.body]
    return found


def assignments_beside(code: CodeType, name: str) -> list[ast.expr]:
    """Return what the top level of a function's file assigns to the global ``name``."""
    tree, _ = _compiled(_source_of(code), code.co_flags & _LAZY_ANNOTATIONS)
    return [
        statement.value
        for statement in tree.body
        if isinstance(statement, ast.Assign)
        and any(isinstance(target, ast.Name) and target.id == name for target in statement.targets)
    ]


def bytecode(function: CodeType) -> list[object]:
    """Return what a function does, in a form that differs between versions of Python."""
    return [(c.co_code, c.co_names, list(map(_constant, c.co_consts))) for c in nested(function)]


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return value.co_name
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _source_of(code: CodeType) -> str:
    return "".join(linecache.getlines(code.co_filename))


@lru_cache(16)
def _compiled(text: str, flags: int) -> tuple[ast.Module, list[CodeType]]:
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
        # A notebook compiles each statement alone, which can give other bytecode.
        parts = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        compiled = (compile(part, "", "exec", flags, dont_inherit=True) for part in parts)
        return tree, [code for module in compiled for code in nested(module)]
    return ast.Module([], []), []
