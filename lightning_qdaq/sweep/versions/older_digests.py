"""Digest today's code as folders of formats 1 and 2 did, to tell whether it is still theirs.

Those folders hold these digests and no source, so nothing here may ever change. Once a digest has
been matched, the call records it as an alias, and it is not taken again.
"""

from __future__ import annotations

import argparse
import ast
import dis
import enum
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from lightning_qdaq.code import digests, functions, modules, units
from lightning_qdaq.code.commands import Program
from lightning_qdaq.code.digests import digest
from lightning_qdaq.code.fingerprint import Code
from lightning_qdaq.code.functions import Uses
from lightning_qdaq.store.identity import canonical, encode


def older_digests(key: str, function: object, code: Code, text: bytes | None) -> set[str]:
    """Return the digests that the unit ``key`` would have had. ``text`` is its file, if any."""
    if key == units.FUNCTION and isinstance(function, Program):
        return {digest([function.template, sorted(function.env.items())])}
    if key == "metrics_file:" and isinstance(function, Program):
        return {digest(function.metrics_file or "")}
    found = set()
    for by_bytecode in (True, False):
        with suppress(Exception):  # Describing evaluates settings, which may fail in any way.
            if key == units.FUNCTION:
                found.add(digest(_describe(function, by_bytecode)))
            elif key in code.definitions:
                alike = {_describe(each, by_bytecode) for each in code.definitions[key]}
                found.add(digest(sorted(alike)))
    return found if text is None else found | _of_file(text)


def _of_file(text: bytes) -> set[str]:
    """Settings are digested as they were, and so need nothing here."""
    found = {digest(text)}
    with suppress(SyntaxError, ValueError, RecursionError):
        tree = digests.parse(text)
        as_imported = [statement for statement in tree.body if not digests.is_main_guard(statement)]
        found.add(digest(ast.unparse(tree)))
        found.update(digests.of_tree(b, with_docstrings=True) for b in (tree.body, as_imported))
    return found


def _describe(obj: Any, by_bytecode: bool) -> str:
    """Format 1 described a function by its bytecode, and format 2 by its syntax too."""
    if isinstance(obj, partial):
        function = _describe(obj.func, by_bytecode)
        return repr([function, _data(dict(enumerate(obj.args))), _data(obj.keywords)])
    if isinstance(obj, MethodType):
        function = _describe(obj.__func__, by_bytecode)
        return repr([function, _data(getattr(obj.__self__, "__dict__", {}))])
    if isinstance(obj, FunctionType | type) and functions.is_importable(obj):
        return f"{obj.__module__}.{obj.__qualname__}"
    if isinstance(obj, type):
        own = dict(vars(obj))
        if issubclass(obj, enum.Enum) and not by_bytecode:
            own = {name: member.value for name, member in obj.__members__.items()}
        return repr([[base.__name__ for base in obj.__bases__], _data(own)])
    if not isinstance(obj, FunctionType):
        return repr([type(obj).__qualname__, _data(getattr(obj, "__dict__", {}))])
    code, values = _by_bytecode(obj) if by_bytecode else _by_syntax(obj)
    defaults: list[Any] = [dict(enumerate(obj.__defaults__ or ())), obj.__kwdefaults__ or {}]
    return repr([code, *map(_data, (values, *defaults))])


def _by_syntax(function: FunctionType) -> tuple[object, dict[str, object]]:
    code = function.__code__
    if functions.is_generated(function):
        return code.co_varnames[: code.co_argcount], {}
    if modules.is_standard_library(code.co_filename):
        return None, {}
    if not functions.has_users_body(function):
        return None, functions.variables(function, ())
    uses = functions.uses_of_variables(code)
    values = functions.variables(function, uses)
    used = {name: _used_part(value, uses.get(name, {None})) for name, value in values.items()}
    tree = functions.syntax(code)
    return digests.of_tree(tree, with_docstrings=True) if tree else functions.bytecode(code), used


def _used_part(value: object, uses: Uses) -> object:
    kind, parts = ("key", value) if type(value) is dict else ("attribute", _attributes(value))
    names = [use.name for use in uses if use and use.kind == kind and use.name in parts]
    return {name: parts[name] for name in names} if len(names) == len(uses) else value


def _by_bytecode(function: FunctionType) -> tuple[object, dict[str, object]]:
    codes = list(functions.nested(function.__code__))
    names = {name for code in codes for name in code.co_names}
    values = functions.variables(function, names)
    for name, value in values.items():
        if isinstance(value, argparse.Namespace) and not _is_used_whole(name, codes):
            values[name] = {key: item for key, item in vars(value).items() if key in names}
    return functions.bytecode(function.__code__), values


def _is_used_whole(name: str, codes: list[CodeType]) -> bool:
    return any(
        step.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        and step.argval == name
        and (after.opname not in ("LOAD_ATTR", "LOAD_METHOD") or after.argval == "__dict__")
        for code in codes
        for step, after in pairwise(dis.get_instructions(code))
    )


def _data(values: Mapping[Any, object], depth: int = 4) -> list[tuple[str, str]]:
    described = []
    for name, value in values.items():
        if str(name).startswith("__") or isinstance(value, PurePath):
            continue
        try:
            described.append((str(name), canonical(encode(value))))
        except (TypeError, RecursionError):
            parts = _parts(value) if depth else None
            if parts:
                described.append((str(name), repr(_data(parts, depth - 1))))
    return sorted(described)


def _parts(value: object) -> Mapping[Any, object]:
    if isinstance(value, Mapping):
        return {key: item for key, item in value.items() if isinstance(key, str | int)}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else _attributes(value)


def _attributes(value: object) -> Mapping[str, object]:
    is_namespace = isinstance(value, argparse.Namespace | SimpleNamespace)
    return getattr(value, "__dict__", {}) if is_namespace or functions.is_users(type(value)) else {}
