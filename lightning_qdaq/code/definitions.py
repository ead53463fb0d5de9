"""Walk from the trials' function through all that it uses, and digest what is the script's own.

A module of the project counts as a whole, so the walk only notes its name. The calling script
does not, since its grid may grow. Of that, each function and class that the walk reaches is a
unit, and so is each variable that one of them reads. The walk pickles nothing, and calls no
property or ``__getitem__`` of the user's objects.
"""

from __future__ import annotations

import argparse
import ast
import dataclasses
import enum
import gc
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from lightning_qdaq.code import digests, functions, modules, units, variables
from lightning_qdaq.code.digests import digest
from lightning_qdaq.code.functions import Uses
from lightning_qdaq.code.overlay import file_name, is_in
from lightning_qdaq.code.units import Fingerprint, Unit
from lightning_qdaq.redaction import is_secret

_MAX_DEPTH = 12
_MAX_SEARCHED = 20_000  # Objects inside one of a library's, among which the user's code may lie.
# Their objects lead to everything in the process, and hold none of a trial's code.
_NOT_SEARCHED = ("logging", "threading", "asyncio", "IPython", "ipykernel", "_pytest", "weakref")
_OPAQUE = "<object>"
_NO_FILE = "the notebook or prompt"


class Walk:
    """Collects the code that objects lead to.

    Attributes:
        modules: The names of the modules that were reached, the project's and others.
        definitions: The functions and classes that no import gives, by the keys of their units.
        names: Every name that those mention.
        environment: The environment variables that those read.
    """

    def __init__(self, root: str, out: str | None) -> None:
        self.modules: set[str] = set()
        self.definitions: dict[str, list[Any]] = defaultdict(list)
        self.names: set[str] = set()
        self.environment: set[str] = set()
        self._root, self._out = root, out
        self._labels: dict[str, str] = {}
        # Several closures or lambdas may have one name, and so one unit.
        self._digests: dict[str, set[str]] = defaultdict(set)
        self._paths: dict[str, set[str]] = defaultdict(set)
        self._pending: list[FunctionType | type] = []
        self._met: dict[int, object] = {}
        self._open: set[int] = set()  # The containers that are being described.
        self._found_paths: list[PurePath] = []

    def add_function(self, function: object) -> None:
        """Take in the trials' function, which may be any callable."""
        if isinstance(function, FunctionType | type | partial | MethodType):
            content: object = function
        else:
            content = [type(function), _attributes(function)]
        self._add_value(units.FUNCTION, self._label(function, "the function"), content)

    def add_setting(self, name: str, script: str, value: object) -> None:
        """Take in a variable of one of the project's modules that the ``script`` sets."""
        self._add_value(f"{units.VALUE}__main__:{name}", file_name(script, self._root), value)

    def add_parameters(self, values: Iterable[object]) -> None:
        """Take in the functions and classes among the parameters. Their data is the trial's id."""
        for value in values:
            self._describe(value, _MAX_DEPTH)

    def finish(self) -> None:
        """Follow the definitions that have been met, and those that they lead to."""
        while self._pending:
            definition = self._pending.pop()
            key = f"{definition.__module__}:{definition.__qualname__}"
            self.definitions[key].append(definition)
            if isinstance(definition, type):
                self._add_class(key, definition)
            else:
                self._add_function(key, definition)

    def units(self) -> Fingerprint:
        """Return the units of the function, and of all definitions and variables."""
        self.finish()
        code = {
            key: Unit(self._labels[key], digest(sorted(alike)))
            for key, alike in self._digests.items()
        }
        for key, paths in self._paths.items():
            code[f"{units.VALUE}{key.removeprefix(units.VALUE)}/"] = self._path_unit(key, paths)
        return code

    def _add_class(self, key: str, cls: type) -> None:
        if issubclass(cls, enum.Enum):  # Its tables differ between versions of Python.
            own = {name: member.value for name, member in cls.__members__.items()}
            self._search(list(vars(cls).values()))
        else:
            own = {name: value for name, value in vars(cls).items() if not _is_dunder(name)}
            own.pop("_abc_impl", None)
            # From Python 3.14 on, a class has a function that makes its annotations.
            special = [n for n in vars(cls) if _is_dunder(n) and not n.startswith("__annotate")]
            methods = [vars(cls)[name] for name in special]
            written = [m for m in methods if isinstance(m, FunctionType) and _is_written(m)]
            own |= {method.__name__: method for method in written}
            self._search(methods)
        self._add_value(key, self._label(cls), [list(cls.__bases__), dict(sorted(own.items()))])

    def _add_function(self, key: str, function: FunctionType) -> None:
        code, label = function.__code__, self._label(function)
        defaults = [function.__defaults__, function.__kwdefaults__]
        if functions.is_generated(function):
            self._add_value(key, label, [code.co_varnames[: code.co_argcount], defaults])
            return
        if modules.is_standard_library(code.co_filename):
            self._search(functions.variables(function, ()))
            return
        if not functions.has_users_body(function):  # A library's wrapper has its settings in cells.
            self._add_value(key, label, [defaults, functions.variables(function, ())])
            return

        tree = functions.syntax(code)
        body = digests.of_tree(tree) if tree else digest(functions.bytecode(code))
        self._add_value(key, label, [body, defaults])
        names = {name for each in functions.nested(code) for name in each.co_names}
        self.names |= names
        self.modules.update(functions.imported_by(code))
        self.environment |= variables.named_in_source(_nodes_in(tree))
        uses = functions.uses_of_variables(code)
        for name, value in functions.variables(function, uses).items():
            if isinstance(value, ModuleType):
                self._add_submodules(value.__name__, names)
            if not _is_dunder(name):
                used = _used_part(value, uses.get(name, {None}))
                self._add_variable(f"{units.VALUE}{key}:{name}", label, name, used, code)

    def _add_variable(self, key: str, label: str, name: str, value: object, code: CodeType) -> None:
        description = self._add_value(key, label, {name: value})
        if _OPAQUE in description and code.co_filename.endswith(".py"):
            # A library's object does not show its settings, but the line that makes it does.
            self._digests[key].add(digests.of_tree(functions.assignments_beside(code, name)))

    def _add_submodules(self, package: str, names: set[str]) -> None:
        for name in names:
            if f"{package}.{name}" in sys.modules and not modules.is_foreign(package):
                self.modules.add(f"{package}.{name}")
                self._add_submodules(f"{package}.{name}", names - {name})

    def _add_value(self, key: str, label: str, value: object) -> str:
        self._found_paths = []
        description = repr(self._describe(value, _MAX_DEPTH))
        self._labels[key] = label
        self._digests[key].add(digest(description))
        for index, path in enumerate(self._found_paths):
            self._paths[key].add(f"{index} {os.path.realpath(os.path.expanduser(path))}")
        return description

    def _path_unit(self, key: str, numbered: set[str]) -> Unit:
        """Digest where paths lead. A project may move with the data around it, or without."""
        with_project, without = [], []
        for entry in sorted(numbered):
            path = entry.partition(" ")[2]
            if self._out and is_in(path, self._out) and not is_in(self._root, self._out):
                path = os.path.join(self._root, "<out>", os.path.relpath(path, self._out))
            with_project.append(os.path.relpath(path, self._root))
            without.append(variables.portable(path, self._root))
        return Unit(self._labels[key], digest(with_project), (digest(without),))

    def _describe(self, value: Any, depth: int) -> object:
        """Return plain data that changes when ``value`` does, and note the code within it."""
        kind = type(value)  # Not isinstance, which a lazy proxy may answer by loading its target.
        if value is None or kind in (bool, int, float, complex, range):
            return value
        if issubclass(kind, enum.Enum):
            return [self._reference(kind), value.name]
        if issubclass(kind, str):
            return variables.portable(str.__str__(value), self._root)
        if issubclass(kind, PurePath):
            self._found_paths.append(value)
            return "<path>"
        if issubclass(kind, FunctionType | type | ModuleType):
            return self._reference(value)
        plain = _plain_form(value)
        if plain is not None:
            return plain
        if not depth or id(value) in self._open:
            return "..."
        parts = _parts(value)
        if parts is None:
            self._search(value)
            return _OPAQUE
        if functions.is_users(kind):
            self._reference(kind)
        self._open.add(id(value))
        described = [self._describe_item(name, item, depth - 1) for name, item in parts]
        self._open.discard(id(value))
        is_ordered = issubclass(kind, list | tuple)
        return [kind.__name__, described if is_ordered else sorted(described, key=repr)]

    def _describe_item(self, name: object, value: object, depth: int) -> object:
        if name is None:
            return self._describe(value, depth)
        if type(name) is str and type(value) is str and is_secret(name, value):
            return name  # A new token changes no result.
        return self._describe(name, depth), self._describe(value, depth)

    def _reference(self, definition: Any) -> str:
        """Return the name of a module, function or class, and see to it that its code counts."""
        if issubclass(type(definition), ModuleType):
            name = str(object.__getattribute__(definition, "__dict__").get("__name__"))
            self.modules.add(name)
            return name
        self.names.add(definition.__qualname__.partition(".")[0])
        if id(definition) not in self._met:
            self._met[id(definition)] = definition
            if functions.is_importable(definition):
                self.modules.add(definition.__module__)
            elif functions.is_users(definition):
                self._pending.append(definition)
            elif isinstance(definition, FunctionType):  # A library's closure over the user's code.
                self._search(functions.variables(definition, ()))
        if functions.is_users(definition):
            return f"{definition.__module__}.{definition.__qualname__}"
        # A library moves its names between modules from one version to the next.
        return f"{str(definition.__module__).partition('.')[0]}.{definition.__name__}"

    def _search(self, value: object) -> None:
        """Note the code inside an object whose data does not count."""
        level, seen = [value], {id(value)}
        for _ in range(_MAX_DEPTH):
            inner = []
            for obj in level:
                kind = type(obj)
                if issubclass(kind, FunctionType | type | ModuleType):
                    self._reference(obj)
                elif kind is not FrameType and not _leads_everywhere(obj):
                    for each in gc.get_referents(obj)[: max(_MAX_SEARCHED - len(seen), 0)]:
                        if id(each) not in seen:
                            seen.add(id(each))
                            inner.append(each)
            level = inner

    def _label(self, definition: object, otherwise: str = _NO_FILE) -> str:
        if not functions.is_users(definition):
            return otherwise
        file = functions.file_of(definition)
        return file_name(file, self._root) if file else _NO_FILE


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_written(method: FunctionType) -> bool:
    is_standard = modules.is_standard_library(method.__code__.co_filename)
    return not is_standard and not functions.is_generated(method)


def _leads_everywhere(obj: object) -> bool:
    if type(obj) is dict:
        return "__builtins__" in obj  # A module's globals.
    return str(type(obj).__module__).partition(".")[0] in _NOT_SEARCHED


def _nodes_in(tree: list[object]) -> list[ast.AST]:
    items = (item for part in tree for item in (part if isinstance(part, list) else [part]))
    return [item for item in items if isinstance(item, ast.AST)]


def _used_part(value: object, uses: Uses) -> object:
    """Return only the settings that are read, since the others may be the grid's."""
    if _is_omegaconf(value):
        settings, kinds = _unresolved(value), ("key", "attribute")
        # A setting may refer to any other.
        parts = settings if isinstance(settings, dict) and "${" not in repr(settings) else {}
    elif type(value) is dict:
        parts, kinds = value, ("key", "key")
    else:
        parts, kinds = _attributes(value) if _is_settings(value) else {}, ("attribute", "attribute")
    names = [use.name for use in uses if use and use.kind in kinds and use.name in parts]
    return {name: parts[name] for name in names} if len(names) == len(uses) else value


def _plain_form(value: Any) -> object:
    """Return a small value of a library as plain data, or ``None`` for any other."""
    kind = type(value)
    if issubclass(kind, bytes):
        return digest(bytes(value))
    if kind is BuiltinFunctionType or kind.__name__ == "ufunc":
        return value.__name__
    if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return repr(value.item())
    if issubclass(kind, int | float):
        return float(value)
    if (kind.__module__, kind.__name__) in (("torch", "dtype"), ("datetime", "timedelta")):
        return str(value)
    return None


def _parts(value: Any) -> Iterable[tuple[object, object]] | None:
    """Return the items, by their names, of what holds settings, and ``None`` for anything else."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(dict.items(value))
    if issubclass(kind, list | tuple | set | frozenset):
        return [(None, item) for item in value]
    if kind is partial:
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if kind is MethodType:
        return [("function", value.__func__), ("self", _attributes(value.__self__))]
    if kind in (staticmethod, classmethod):
        return [("function", value.__func__)]
    if _is_omegaconf(value):
        return [("settings", _unresolved(value))]
    return _attributes(value).items() if _is_settings(value) else None


def _is_settings(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, argparse.Namespace | SimpleNamespace) or functions.is_users(kind):
        return True
    if kind.__module__.startswith("ml_collections"):
        return True
    is_mapping = issubclass(kind, Mapping) and kind.__module__ != "os"
    return is_mapping or dataclasses.is_dataclass(kind)


def _is_omegaconf(value: object) -> bool:
    return type(value).__module__.startswith("omegaconf.") and type(value).__name__.endswith(
        "Config"
    )


def _unresolved(config: object) -> Any:
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


def _attributes(value: object) -> dict[str, object]:
    found: dict[str, object] = {}
    slots = (getattr(cls, "__slots__", ()) for cls in type(value).__mro__)
    for name in ("__dict__", *(name for names in slots for name in names)):
        try:
            content = object.__getattribute__(value, name)
        except AttributeError:
            continue
        found |= content if name == "__dict__" else {name: content}
    return {name: item for name, item in found.items() if not _is_dunder(str(name))}
