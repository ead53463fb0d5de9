"""Digests of files and syntax trees that depend on neither layout nor the version of Python."""

from __future__ import annotations

import ast
import hashlib
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache

from lightning_qdaq.code.overlay import raw_digest
from lightning_qdaq.code.units import Unit

_CACHED_TEXTS = 4096
_MAX_YAML_BYTES = 64_000  # The parser takes a second for that much.
_DIRECTIVE = re.compile(rb"^\s*#\s*(@package\s+\S+)", re.MULTILINE)  # A comment that Hydra obeys.


def digest(content: str | bytes | Iterable[object]) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]


def file_unit(name: str, text: bytes) -> Unit:
    """Return the unit of a file. A trial knows it by its raw digest, which is quicker to take."""
    return Unit(name, of_file(name, text), (raw_digest(text),))


@lru_cache(_CACHED_TEXTS)
def of_file(name: str, text: bytes) -> str:
    """Digest what a file means, if its kind is known and it can be parsed; otherwise its bytes."""
    with suppress(SyntaxError, ValueError, RecursionError):
        if name.endswith(".py"):
            return of_source(parse(text).body, text)
        if name.endswith(".json"):
            return digest(json.dumps(json.loads(text)))
        if name.endswith((".yaml", ".yml")) and len(text) <= _MAX_YAML_BYTES:
            return digest([_DIRECTIVE.findall(text), _yaml_events(text)])
    return digest(text)


def of_source(statements: list[ast.stmt], text: bytes) -> str:
    """Digest these statements of the module ``text``."""
    # docopt takes a program's defaults from its docstring.
    return of_tree(statements, with_docstrings=b"docopt" in text)


def of_tree(tree: object, *, with_docstrings: bool = False) -> str:
    return digest([_plain(tree, with_docstrings)])


@lru_cache(_CACHED_TEXTS)
def parse(text: bytes | str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The import has given them already.
        return ast.parse(text)


def is_main_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) == "__name__ == '__main__'"


def _plain(node: object, with_docstrings: bool) -> object:
    """Newer versions add fields that older syntax leaves empty, and empty parts to f-strings."""
    if isinstance(node, list):
        items = [item for item in node if with_docstrings or not _is_docstring(item)]
        return [_plain(item, with_docstrings) for item in items]
    if isinstance(node, ast.JoinedStr):
        parts = [part for part in node.values if getattr(part, "value", 1) != ""]
        return ["f", *(_plain(part, with_docstrings) for part in parts)]
    if not isinstance(node, ast.AST):
        return node
    fields = []
    for name in _in_order(node._fields):
        value = getattr(node, name, None)
        if value is not None and value != []:
            fields.append((name, _plain(value, with_docstrings)))
    return [type(node).__name__, fields]


@cache
def _in_order(fields: tuple[str, ...]) -> list[str]:
    return sorted(set(fields) - {"kind"})


def _is_docstring(node: object) -> bool:
    if not isinstance(node, ast.Expr) or not isinstance(node.value, ast.Constant):
        return False
    return isinstance(node.value.value, str)


def _yaml_events(text: bytes) -> list[object]:
    """Not the values: what ``1e-3`` or ``no`` means depends on the program's own parser."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        return [
            [type(event).__name__, getattr(event, "anchor", None)]
            + [getattr(event, name, None) for name in ("tag", "value")]
            + [bool(getattr(event, "style", None))]
            for event in YAML(typ="safe", pure=True).parse(text)
        ]
    except (YAMLError, AssertionError) as error:
        raise ValueError from error
