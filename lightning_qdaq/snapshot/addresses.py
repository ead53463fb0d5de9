"""Name an object by the way to it from a module, so that another process finds its own."""

from __future__ import annotations

import dataclasses
import enum
import linecache
import os
from abc import ABCMeta
from argparse import Namespace as Arguments
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import FunctionType, SimpleNamespace
from typing import Any, Literal

from lightning_qdaq.snapshot.project import Project, is_users, is_users_namespace, loaded_modules, namespace_of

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
        self._globals: dict[int, list[tuple[str, str]]] = {}
        for module_name, module in loaded_modules().items():
            namespace = namespace_of(module)
            is_users_module = module_name in project.modules or is_users_namespace(namespace)
            if not is_users_module and namespace.get("__name__") == module_name:
                self._add_module(module_name, namespace)

    def address_of(self, value: object) -> Address | None:
        """Return where a library keeps ``value``, if a copy of it would not do.

        That is so for a sentinel, and for ``random.shuffle``, which is bound to the generator
        that a trial seeds. Data, such as a library's default config, is copied.
        """
        if value is os.environ:
            return Address("os").attribute("environ")
        places = self._globals.get(id(value))
        if places is None or _is_data(value) or is_users(value):
            return None
        package = str(type(value).__module__).partition(".")[0]
        own_places = [place for place in places if place[0].partition(".")[0] == package]
        module, name = (own_places or places)[0]
        return Address(module).attribute(name)

    def _add_module(self, module: str, namespace: dict[str, Any]) -> None:
        for name, value in list(namespace.items()):
            kind = type(value)
            if kind in SCALARS or not isinstance(name, str):
                continue
            if module in ("sys", "builtins"):  # They also hold the last result and exception.
                if _is_setting_of_interpreter(module, name, value):
                    self.patches.append(Variable(Address(module).attribute(name), value))
                continue
            self._globals.setdefault(id(value), []).append((module, name))
            if _is_patch(value, name, module):
                self.patches.append(Variable(Address(module).attribute(name), value))
            elif issubclass(kind, type) and vars(value).get("__module__") == module:
                for member_name, member in list(vars(value).items()):
                    if _is_patch(member, member_name, module):
                        place = Address(module).attribute(name).attribute(member_name)
                        self.patches.append(Variable(place, member))


def _is_data(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return False
    return issubclass(kind, Collection | Arguments | SimpleNamespace) or (
        dataclasses.is_dataclass(kind) and bool(own_attributes(value))
    )


def _is_patch(value: Any, name: str, module: str) -> bool:
    if type(value) is FunctionType:
        # Dataclasses and named tuples generate methods in namespaces of their own.
        return value.__globals__.get("__name__") != module and is_users(value)
    if type(value) is partial:  # As in torch.load = partial(torch.load, weights_only=False).
        return module == "torch" and getattr(value.func, "__name__", None) == name
    return False


def _is_setting_of_interpreter(module: str, name: str, value: object) -> bool:
    if module == "sys":
        return name in ("stdout", "stderr", "excepthook") and is_users(value)
    return not name.startswith("_") and is_users(value)
