"""Pickle many values one by one, so that each may fail alone and all still share their objects.

Each value becomes a parcel. Where a parcel meets an object that an earlier one holds, it refers
to that. Where it meets an object that cannot be pickled, the packer finds the smallest part that
is to blame, and sends a stand-in for that part.
"""

from __future__ import annotations

import io
import logging
import math
import pickle
import sys
from argparse import Namespace as Arguments
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import IO, Any

from lightning_qdaq.snapshot import stand_ins
from lightning_qdaq.snapshot.addresses import (
    SCALARS,
    Address,
    LibrarySurvey,
    ModuleSurvey,
    Variable,
    function_variables,
    is_data,
    is_dunder,
    own_attributes,
)
from lightning_qdaq.snapshot.arrays import SharedMemory
from lightning_qdaq.snapshot.pickling import CodePickler, DeferredCall, used_globals
from lightning_qdaq.snapshot.project import Namespace, Project, is_users

# A parcel's number, and an object's number within it. With WHOLE, the parcel's own value.
Reference = tuple[int, int]
WHOLE = -1


class TooLarge(Exception):
    """A parcel has passed its limit."""


@dataclass(frozen=True)
class Loss:
    """An object that is not sent.

    Attributes:
        address: The variable that holds it.
        is_imported: Whether that is in a module, whose import may make another such object.
    """

    value: object
    address: Address
    reason: str
    is_imported: bool


@dataclass
class Parcel:
    """One pickled value.

    Attributes:
        lent: The numbers of its objects that later parcels refer to.
    """

    data: bytes
    lent: set[int] = field(default_factory=set)


class Packer:
    """Makes parcels of the values of one program.

    Attributes:
        losses: The objects for which there is no equivalent, in the order in which they were met.
        functions: The user's functions and classes that were met.
        appended: The files to which the receiver will append.
        sources: The lines of each file whose code was sent.
    """

    def __init__(self, project: Project, modules: ModuleSurvey, libraries: LibrarySurvey) -> None:
        self.project, self.modules, self.libraries = project, modules, libraries
        self.parcels: list[Parcel] = []
        self.losses: list[Loss] = []
        self.functions: list[object] = []
        self.appended: list[IO[Any]] = []
        self.sources: dict[str, list[str]] = {}
        self.size = 0
        self.packed: dict[int, Reference] = {}
        self.shared_memory = SharedMemory()
        self.detached_globals: dict[int, Namespace] = {}
        self._kept: list[object] = []  # So that no id in ``packed`` is given out again.
        self._homes = {id(v.value): v.address for v in reversed(modules.variables)}
        for name in ("argv", "path", "modules"):
            self._substitute(getattr(sys, name), DeferredCall(Address("sys").attribute(name).get))
        for name, namespace in project.scripts.items():
            self._substitute(namespace, DeferredCall(vars, DeferredCall(import_module, name)))

    def add(self, variable: Variable, limit: float = math.inf) -> int:
        """Pack a variable's value, and return the parcel's number. Raises ``TooLarge``."""
        try:
            return self.add_whole(variable.value, limit)
        except TooLarge:
            raise
        except Exception:
            self._repair(variable, set())
        return self.add_whole(variable.value, limit)

    def add_whole(self, value: object, limit: float = math.inf) -> int:
        """Pack ``value`` as it is, or raise what pickling it raises."""
        sink = _Sink(limit, keeps=True)
        pickler = _Pickler(sink, self)
        pickler.dump(value)
        number = len(self.parcels)
        self.parcels.append(Parcel(b"".join(sink.chunks)))
        self.size += sink.size
        self.sources |= pickler.sources
        self.functions += pickler.functions
        for parcel, index in pickler.references:
            self.parcels[parcel].lent.add(index)
        for key, (index, member) in pickler.memo.copy().items():
            if key not in self.packed and pickler.has_identity(member):
                self.packed[key] = number, index
                self._kept.append(member)
        return number

    def leave_behind(self, variable: Variable, reason: str) -> int:
        """Send no value for a variable. Return the number of the parcel that stands for it."""
        address = self._homes.get(id(variable.value), variable.address)
        loss = Loss(variable.value, address, reason, address.module in self.project.modules)
        self.losses.append(loss)
        message = f"{variable.address} was not sent to the trial's process: {reason}."
        stand_in = DeferredCall(stand_ins.Absent, message)
        if loss.is_imported:
            kind = type(variable.value).__qualname__
            stand_in = DeferredCall(stand_ins.imported_or_absent, address, kind, message)
        return self._substitute(variable.value, stand_in)

    def _substitute(self, value: object, stand_in: DeferredCall) -> int:
        number = self.add_whole(stand_in)
        self.packed[id(value)] = number, WHOLE
        self._kept.append(value)
        return number

    def _repair(self, variable: Variable, around: set[int]) -> None:
        """Find stand-ins for the parts of a value that keep it from being pickled.

        Args:
            around: The ids of the objects that contain it, and whose own repair is under way.
        """
        value = variable.value
        if type(value) in SCALARS or id(value) in around or not self._obstacle(value, around):
            return
        address = self._homes.get(id(value), variable.address)
        around.add(id(value))
        try:
            stand_in = stand_ins.equivalent(value)
            if stand_in is None:
                for part in self._parts(value, address):
                    self._repair(part, around)
        finally:
            around.remove(id(value))
        if stand_in:
            self._substitute(value, stand_in)
            if isinstance(value, io.IOBase) and value.writable():
                self.appended.append(value)  # type: ignore[arg-type]
            return
        reason = self._obstacle(value, around)
        if reason is None:
            return
        in_library = self.libraries.address_of(value)
        if in_library:
            self._substitute(value, DeferredCall(Address.get, in_library))
        elif not self._define_again(variable, around):
            self.leave_behind(variable, reason)

    def _define_again(self, variable: Variable, around: set[int]) -> bool:
        name = str(variable.address).rpartition(".")[2]
        definition = stand_ins.FunctionSource.find(variable.value, name, self.project)
        if definition is None:
            return False
        script = self.project.scripts[definition.script]
        for key, value in used_globals(definition.code, script).items():
            used = Variable(Address(definition.script).attribute(key), value)
            self._repair(used, around | {id(variable.value)})
        call = definition.call(self.project)
        if self._obstacle(call, set()):
            return False
        self._substitute(variable.value, call)
        return True

    def _obstacle(self, value: object, around: set[int]) -> str | None:
        """Return why ``value`` cannot be pickled, taking the objects ``around`` it on trust."""
        try:
            _Pickler(_Sink(math.inf, keeps=False), self, around).dump(value)
        except Exception as error:
            return str(error).rstrip(".") or repr(error)
        return None

    def _parts(self, value: Any, address: Address) -> Iterator[Variable]:
        """Yield what the user's code has put into ``value``. A library's object has no parts."""
        kind = type(value)
        if issubclass(kind, dict):
            for key, item in list(dict.items(value)):
                yield Variable(address.item(key if type(key) in SCALARS else ...), item)
        elif issubclass(kind, list | tuple | set | frozenset | deque):
            for index, item in enumerate(value):
                yield Variable(address.item(index), item)
        elif kind is FunctionType and is_users(value):
            script = Address(value.__globals__["__name__"])
            for name, used in used_globals(value.__code__, value.__globals__).items():
                yield Variable(script.attribute(name), used)
            yield from _named_cells(value, address)
        elif issubclass(kind, type) and is_users(value):
            for base in value.__bases__:
                yield Variable(Address(base.__module__).attribute(base.__name__), base)
            for name, member in list(vars(value).items()):
                if name != "_abc_impl" and (callable(member) or not is_dunder(name)):
                    yield Variable(address.attribute(name), member)
        for name in _WRAPPED_PARTS.get(kind, ()):
            yield Variable(address.attribute(name), getattr(value, name))
        attributes = own_attributes(value)
        if issubclass(kind, Arguments | SimpleNamespace) or _is_holder(value):
            for name, attribute in list(attributes.items()):
                yield Variable(address.attribute(name), attribute)
            yield Variable(Address(kind.__module__).attribute(kind.__name__), kind)
        elif "__wrapped__" in attributes:
            yield Variable(address.attribute("__wrapped__"), attributes["__wrapped__"])


_WRAPPED_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


def _is_holder(value: object) -> bool:
    """Whether the attributes of an object are the user's, or passed on for the user."""
    kind = type(value)
    if kind is FunctionType or issubclass(kind, type):
        return False
    is_ours = kind.__module__.startswith("lightning_qdaq.")
    return is_ours or issubclass(kind, logging.Handler) or is_users(kind)


def _named_cells(function: FunctionType, address: Address) -> Iterator[Variable]:
    """Yield a function's variables, those of its closure under the names that the user knows."""
    names = function.__code__.co_freevars
    is_script = address.module == "__main__"
    for variable in function_variables(function, address):
        steps = variable.address.steps
        if is_script and steps[-1][1] == "cell_contents":
            yield Variable(Address("__main__").attribute(names[steps[-2][1]]), variable.value)
        else:
            yield variable


class _Sink:
    def __init__(self, limit: float, *, keeps: bool) -> None:
        self.chunks: list[Any] = []
        self.size = 0
        self._limit, self._keeps = limit, keeps

    def write(self, data: Any) -> None:
        if isinstance(data, pickle.PickleBuffer):
            data = data.raw()
        self.size += len(data)
        if self.size > self._limit:
            raise TooLarge
        if self._keeps:
            self.chunks.append(data)


class _Pickler(CodePickler):
    def __init__(self, sink: Any, packer: Packer, trusted: Any = ()) -> None:
        super().__init__(sink)
        self.shared_memory, self.detached_globals = packer.shared_memory, packer.detached_globals
        self.references: set[Reference] = set()
        self.functions: list[object] = []
        self._packer, self._packed, self._trusted = packer, packer.packed, trusted

    def persistent_id(self, obj: object) -> str | None:
        reference = self._packed.get(id(obj))
        if reference is None:
            return "" if id(obj) in self._trusted else None
        self.references.add(reference)
        return f"{reference[0]} {reference[1]}"

    def has_identity(self, obj: object) -> bool:
        """Whether a later parcel must refer to ``obj``, since pickling it again makes a copy."""
        kind = type(obj)
        if kind is FunctionType or issubclass(kind, type):
            return not self.has_name(obj)
        return kind not in SCALARS and not issubclass(kind, ModuleType | BuiltinFunctionType)

    def script_name(self, namespace: Namespace) -> str | None:
        for name, script in self._packer.project.scripts.items():
            if namespace is script or namespace is vars(sys.modules[name]):
                return name
        return None

    def has_name(self, definition: Any) -> bool:
        # A name in the project's modules may have been bound since their import.
        is_in_project = getattr(definition, "__module__", None) in self._packer.project.modules
        is_patch = type(definition) is FunctionType and is_users(definition)
        if is_in_project or (
            is_patch and definition.__globals__["__name__"] != definition.__module__
        ):
            return False
        return super().has_name(definition)

    def reducer_override(self, obj: Any) -> Any:
        kind, packer = type(obj), self._packer
        is_definition = kind is FunctionType or issubclass(kind, type)
        if is_definition and is_users(obj):
            self.functions.append(obj)
        address = packer.modules.definitions.get(id(obj))
        if address:
            return Address.get, (address,)
        if is_definition and self.has_name(obj):
            return NotImplemented
        if stand_ins.is_tied_to_its_process(obj):
            raise TypeError("a decorator has tied it to this process")
        stream = stand_ins.standard_stream(obj)
        if stream:
            return stream.__reduce__()
        if kind is io.TextIOWrapper:  # cloudpickle would send the file's whole text.
            raise TypeError("it is an open file")
        if issubclass(kind, logging.Handler):
            return stand_ins.reduce_handler(obj)
        address = packer.libraries.address_of(obj)
        if address and not is_data(obj) and not issubclass(kind, ModuleType | logging.Logger):
            return Address.get, (address,)
        reduction = super().reducer_override(obj)
        if reduction is NotImplemented and not is_definition and own_attributes(obj):
            return self._reduce_instance(obj)
        return reduction

    def _reduce_instance(self, obj: Any) -> Any:
        """Give the copy the very dict that is pickled, so that ``vars(args)`` stays shared."""
        kind = type(obj)
        if kind in self.dispatch_table:
            return NotImplemented
        lacks_name = "__qualname__" in own_attributes(obj) and not self.has_name(obj)
        if lacks_name and isinstance(obj.__reduce_ex__(self.proto), str):
            raise TypeError("it can only be pickled by its name in the script")
        is_plain = all(
            getattr(kind, name, None) is getattr(object, name, None)
            for name in ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
        )
        if not is_plain:
            return NotImplemented
        function, arguments, state, *items = obj.__reduce_ex__(self.proto)
        if not isinstance(state, dict):  # It has slots too.
            return NotImplemented
        return function, arguments, own_attributes(obj), *items, _adopt_attributes


def _adopt_attributes(obj: object, attributes: dict[str, object]) -> None:
    object.__setattr__(obj, "__dict__", attributes)


def unpack(parcels: Sequence[Parcel]) -> Iterator[object | Exception]:
    """Yield each parcel's value in a list, or the error that it or a parcel in it has raised."""
    lent: dict[Reference, object] = {}
    failures: dict[int, Exception] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: str) -> object:
            parcel, index = map(int, pid.split())
            if parcel in failures:
                raise failures[parcel]
            return lent[parcel, index]

    for number, parcel in enumerate(parcels):
        unpickler = Unpickler(io.BytesIO(parcel.data))
        try:
            value = unpickler.load()
        except Exception as error:
            failures[number] = error
            yield error
            continue
        objects = unpickler.memo.copy() if parcel.lent - {WHOLE} else {}
        for index in parcel.lent:
            lent[number, index] = value if index == WHOLE else objects[index]
        yield [value]
