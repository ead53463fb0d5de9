"""Name an object by the way to it from a module, so that another process finds its own."""

from __future__ import annotations

import dataclasses
import enum
import linecache
import os
import sys
from abc import ABCMeta
from argparse import Namespace as Arguments
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any, Literal

from lightning_qdaq.snapshot.project import (
    Project,
    is_users,
    is_users_namespace,
    loaded_modules,
    namespace_of,
)

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


@dataclass(frozen=True)
class Address:
    """A module, and the attributes and items that lead from it to an object."""

    module: str
    steps: tuple[tuple[Literal["attribute", "item"], Any], ...] = ()

    def attribute(self, name: str) -> Address:
        return Address(self.module, (*self.steps, ("attribute", name)))

    def item(self, key: object) -> Address:
        return Address(self.module, (*self.steps, ("item", key)))

    def get(self) -> Any:
        found: Any = import_module(self.module)
        for kind, key in self.steps:
            if kind == "item":
                found = found[key]
            elif isinstance(found, type):
                found = vars(found)[key]  # As it was defined, with no descriptor applied.
            else:
                found = getattr(found, key)
        return found

    def set(self, value: object) -> None:
        holder, (kind, key) = Address(self.module, self.steps[:-1]).get(), self.steps[-1]
        if kind == "item":
            holder[key] = value
        else:
            setattr(holder, key, value)

    def __str__(self) -> str:
        steps = [f"[{key!r}]" if kind == "item" else f".{key}" for kind, key in self.steps]
        return "".join([self.module, *steps]).removeprefix("__main__.")


@dataclass(frozen=True)
class Variable:
    """A place that holds a value: a global, a class attribute, a default or a closure's cell."""

    address: Address
    value: object


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def own_attributes(value: object) -> dict[str, Any]:
    """Return the attributes that ``value`` itself holds, without running any code of its class."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def layers(value: object) -> list[object]:
    """Return a decorated function's wrappers, from the outermost down to the function itself."""
    found = [value]
    while "__wrapped__" in own_attributes(found[-1]) and len(found) < 100:
        found.append(own_attributes(found[-1])["__wrapped__"])
    return found


def function_variables(function: FunctionType, address: Address) -> Iterator[Variable]:
    """Yield the defaults, closure and attributes of a function."""
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            yield Variable(address.attribute(name), getattr(function, name))
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            value = cell.cell_contents
        except ValueError:  # Not yet assigned.
            continue
        place = address.attribute("__closure__").item(index).attribute("cell_contents")
        yield Variable(place, value)
    for name, value in vars(function).items():
        if not is_dunder(name):
            yield Variable(address.attribute(name), value)


class ModuleSurvey:
    """Sorts what the project's modules hold into definitions and state.

    Attributes:
        definitions: By their ids, the functions and classes that importing the modules makes.
        variables: Everything else. The caller may have changed it since the import.
    """

    def __init__(self, project: Project) -> None:
        self.definitions: dict[int, Address] = {}
        self.variables: list[Variable] = []
        self._project = project
        for module_name, module in project.modules.items():
            for name, value in list(vars(module).items()):
                if name.isidentifier() and not is_dunder(name):
                    self._sort(value, Address(module_name).attribute(name), name)

    def _sort(self, value: object, address: Address, qualname: str) -> None:
        if not self._add_definition(value, address, qualname):
            self.variables.append(Variable(address, value))

    def _add_definition(self, value: Any, address: Address, qualname: str) -> bool:
        """Add ``value`` if a ``def`` or ``class`` statement at this very place has made it."""
        kind = type(value)
        if kind in (staticmethod, classmethod):
            return self._add_definition(value.__func__, address.attribute("__func__"), qualname)
        if kind is property:
            return self._add_definition(value.fget, address.attribute("fget"), qualname)
        if issubclass(kind, type):
            if (value.__module__, value.__qualname__) != (address.module, qualname):
                return False
            self.definitions[id(value)] = address
            self._add_members(value, address)
            return True
        if not self._is_function_defined_at(value, address.module, qualname):
            return False
        for layer in layers(value):
            self.definitions[id(layer)] = address
            if isinstance(layer, FunctionType) and is_users(layer):
                self.variables += function_variables(layer, address)
            address = address.attribute("__wrapped__")
        return True

    def _is_function_defined_at(self, value: object, module: str, qualname: str) -> bool:
        *wrappers, function = layers(value)
        if type(function) is not FunctionType or function.__qualname__ != qualname:
            return False
        if function.__globals__ is not vars(self._project.modules[module]):
            return False
        if not wrappers:
            return True
        # The caller may have wrapped it since. A function's first line is its first decorator's.
        code = function.__code__
        if not linecache.getline(code.co_filename, code.co_firstlineno).lstrip().startswith("@"):
            return False
        namespaces = [getattr(wrapper, "__globals__", {}) for wrapper in wrappers]
        return not any(map(self._project.is_script, namespaces))

    def _add_members(self, cls: type, address: Address) -> None:
        for name, member in list(vars(cls).items()):
            place = address.attribute(name)
            if self._add_definition(member, place, f"{cls.__qualname__}.{name}"):
                continue
            if _is_class_state(cls, name, member):
                self.variables.append(Variable(place, member))


def _is_class_state(cls: type, name: str, member: Any) -> bool:
    """Whether the user's code has put this member there, and not Python or a library."""
    if type(member) in (staticmethod, classmethod):
        member = member.__func__
    elif type(member) is property:
        member = member.fget
    if type(member) is FunctionType:
        is_generated = member.__code__.co_filename == "<string>" and is_dunder(name)
        return is_users(layers(member)[-1]) and not is_generated
    if is_dunder(name) or hasattr(type(member), "__get__") or issubclass(cls, enum.Enum):
        return False
    has_library_metaclass = type(cls) not in (type, ABCMeta) and not is_users(type(cls))
    return name != "_abc_impl" and not (name.startswith("_") and has_library_metaclass)


class LibrarySurvey:
    """What installed libraries hold.

    Attributes:
        patches: The places in them where the user has put code of their own.
    """

    def __init__(self, project: Project) -> None:
        self.patches: list[Variable] = []
        users = [*project.scripts.values(), *map(vars, project.modules.values())]
        self._users_namespaces = set(map(id, users))
        self._holders: dict[int, str] = {}  # By an object's id, the first module that holds it.
        for name, module in reversed(loaded_modules().items()):
            namespace = namespace_of(module)
            if name in ("sys", "builtins"):  # They also hold the last result and exception.
                self._find_settings_of_interpreter(name, namespace)
            elif namespace.get("__name__") == name and not is_users_namespace(namespace):
                self._holders.update(dict.fromkeys(map(id, namespace.values()), name))
                self._find_patches(Address(name), namespace)
        for patch in self.patches:
            self._holders.pop(id(patch.value), None)

    def address_of(self, value: object) -> Address | None:
        """Return where a library keeps ``value``, if it is one of the library's own."""
        if value is os.environ:
            return Address("os").attribute("environ")
        module = self._holders.get(id(value))
        if module is None or is_users(value):
            return None
        for name, held in list(namespace_of(sys.modules[module]).items()):
            if held is value:
                return Address(module).attribute(name)
        return None

    def _find_patches(self, address: Address, members: Mapping[str, Any]) -> None:
        """Look through a module and its classes. This visits some 300,000 objects."""
        for name, value in list(members.items()):
            kind = type(value)
            if kind is FunctionType:
                if id(value.__globals__) in self._users_namespaces:
                    self.patches.append(Variable(address.attribute(name), value))
            elif kind is partial:  # As in torch.load = partial(torch.load, weights_only=False).
                if address == Address("torch") and getattr(value.func, "__name__", "") == name:
                    self.patches.append(Variable(address.attribute(name), value))
            elif issubclass(kind, type) and not address.steps:
                is_defined_here = vars(value).get("__module__") == address.module
                if is_defined_here:
                    self._find_patches(address.attribute(name), vars(value))

    def _find_settings_of_interpreter(self, module: str, namespace: Mapping[str, Any]) -> None:
        if module == "sys":
            names = ["stdout", "stderr", "excepthook"]
        else:
            names = [name for name in namespace if not name.startswith("_")]
        for name in names:
            if is_users(namespace.get(name)):
                self.patches.append(Variable(Address(module).attribute(name), namespace[name]))


def is_data(value: object) -> bool:
    """Whether a library's object is data that the script may have changed, and so is copied.

    A copy would not do for a sentinel, or for ``random.shuffle``, which is bound to the generator
    that a trial seeds.
    """
    kind = type(value)
    if issubclass(kind, type) or value is os.environ:
        return False
    return issubclass(kind, Collection | Arguments | SimpleNamespace) or (
        dataclasses.is_dataclass(kind) and bool(own_attributes(value))
    )
