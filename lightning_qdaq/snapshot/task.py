"""What trials are to run, and the snapshot by which it reaches a process that is no fork."""

from __future__ import annotations

import builtins
import io
import linecache
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import module_from_spec
from types import FunctionType, ModuleType
from typing import IO, Any

from lightning_qdaq.errors import ArgumentError, QdaqError
from lightning_qdaq.snapshot import bytecode, settings
from lightning_qdaq.snapshot.addresses import (
    Address,
    LibrarySurvey,
    ModuleSurvey,
    Variable,
    is_dunder,
)
from lightning_qdaq.snapshot.parcels import Loss, Packer, Parcel, TooLarge, unpack
from lightning_qdaq.snapshot.pickling import CodePickler, scripts_by_value
from lightning_qdaq.snapshot.project import Location, Namespace, Project, ProjectImporter
from lightning_qdaq.snapshot.stand_ins import Absent

# A script's variable that the function does not name stays behind if it is larger.
MAX_UNNAMED_BYTES = 32 * 2**20
_SCRIPT_ATTRIBUTES = ("__doc__", "__package__", "__version__")


class Task:
    """A function and the objects that its trials refer to, as they are in this process.

    A fork simply has them. Pickling a task gives its ``Snapshot``.

    Args:
        values: The classes and functions among the parameters, and the trials' own functions.
        needs_program: False if the function only starts another program. Its snapshot then
            leaves out the script's other names, the modules' state and the libraries' settings.
    """

    def __init__(
        self, function: Any, values: Sequence[object] = (), *, needs_program: bool = True
    ) -> None:
        self.function = function
        self.values: list[Any] = list(values)
        self.needs_program = needs_program
        self._snapshot: Snapshot | None = None
        self._appended: list[IO[Any]] = []

    @property
    def has_snapshot(self) -> bool:
        return self._snapshot is not None

    def load(self) -> Task:
        """Return the task, as ``Snapshot.load`` does."""
        return self

    def pack_arguments(self, params: dict[str, Any], function: object) -> bytes:
        """Pickle a trial's parameters, and the function that replaces the task's or ``None``."""
        buffer = io.BytesIO()
        _ArgumentPickler(buffer, self._positions).dump((params, function))
        return buffer.getvalue()

    def unpack_arguments(self, data: bytes) -> tuple[dict[str, Any], Callable[..., object]]:
        """Return a trial's parameters and its function."""
        params, function = _ArgumentUnpickler(data, self.values).load()
        return params, self.function if function is None else function

    def snapshot(self, limit: float = math.inf) -> Snapshot:
        """Return the program as it is at the first call, in at most ``limit`` bytes.

        Raises:
            ArgumentError: The function uses something that cannot be sent, or too much.
        """
        if self._snapshot is None or self._snapshot.size > limit:
            snapshot = self._take_snapshot(limit, is_strict=True)
            if limit < math.inf:  # It may lack more of the script's names than it need.
                return snapshot
            self._snapshot = snapshot
        return self._snapshot

    def snapshot_for_workers(self) -> Snapshot:
        """Return the program without refusing anything, since a worker uses only a part of it."""
        return self._take_snapshot(math.inf, is_strict=False)

    def close(self) -> None:
        """Move past what trials have appended to this process's open files."""
        for file in self._appended:
            with suppress(OSError, ValueError):
                file.seek(0, os.SEEK_END)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, tuple(vars(self.snapshot()).values())

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {id(value): position for position, value in enumerate(self.values)}

    def _take_snapshot(self, limit: float, *, is_strict: bool) -> Snapshot:
        project = Project.find()
        with scripts_by_value(project):
            taker = _SnapshotTaker(project, limit)
            try:
                snapshot = taker.take(self, is_strict=is_strict)
            except TooLarge:
                megabytes = f"{limit / 2**20:g} MB"
                raise ArgumentError(f"The function's variables take over {megabytes}.") from None
        self._appended += taker.packer.appended
        return snapshot


@dataclass(frozen=True)
class Snapshot:
    """A program, for a fresh interpreter.

    Attributes:
        scripts: The modules that are made from their names alone, and never run again.
        importer: Imports the project's other modules, whose state is then put back.
        parcels: All the values, of which the one at ``task`` is the function with its objects.
        variables: Where the values of parcels belong, by the parcels' numbers.
        settings: The numbers of the parcels that hold calls, which restore libraries' settings.
        sources: The lines of the scripts, for tracebacks.
        remarks: What the user should know about values that were not sent.
    """

    scripts: dict[str, tuple[Location, Namespace]]
    importer: ProjectImporter
    parcels: list[Parcel]
    task: int
    variables: list[tuple[Address, int]]
    settings: list[int]
    sources: dict[str, list[str]]
    remarks: list[str]

    @property
    def size(self) -> int:
        return sum(len(parcel.data) for parcel in self.parcels)

    def load(self) -> Task:
        """Make this process the program's, and return its task. Call it once in a process."""
        function, values = _value(self.restore_names()[self.task])
        return Task(function, values)

    def restore_names(self) -> list[Any]:
        """Restore the scripts, the modules and the settings. Return what each parcel gave."""
        for file, lines in self.sources.items():
            linecache.cache[file] = (0, None, lines, file)
        for name, (location, attributes) in self.scripts.items():
            _make_script(name, location, attributes)
        self.importer.import_all()
        unpacked = self._unpack()
        # Only now, since stand-ins look for what the import has made.
        for address, number in self.variables:
            if address.module not in self.scripts:
                with suppress(ImportError):  # It is raised wherever the module is needed.
                    address.set(_value_or_absent(unpacked[number], address))
        for number in self.settings:
            _value(unpacked[number])()
        return unpacked

    def _unpack(self) -> list[Any]:
        """Bind each name of a script at once: a later object may need it to be unpickled."""
        script_names = {n: place for place, n in self.variables if place.module in self.scripts}
        unpacked = []
        for number, result in enumerate(unpack(self.parcels)):
            unpacked.append(result)
            if number in script_names:
                script_names[number].set(_value_or_absent(result, script_names[number]))
        return unpacked


def _value(unpacked: Any) -> Any:
    if isinstance(unpacked, Exception):
        raise QdaqError(f"The program could not be restored here: {unpacked!r}") from unpacked
    return unpacked[0]


def _value_or_absent(unpacked: Any, address: Address) -> object:
    if isinstance(unpacked, Exception):
        return Absent(f"{address} could not be restored in the trial's process: {unpacked!r}")
    return unpacked[0]


def _make_script(name: str, location: Location, attributes: Namespace) -> None:
    module = ModuleType(name) if name == "__main__" else module_from_spec(location.spec(name))
    vars(module).update(attributes, __builtins__=builtins)
    if location.file:
        module.__file__ = location.file
    sys.modules[name] = module
    if name == "__main__":
        sys.modules["__mp_main__"] = module  # The name under which multiprocessing knows it.


class _SnapshotTaker:
    def __init__(self, project: Project, limit: float) -> None:
        self.packer = Packer(project, ModuleSurvey(project), LibrarySurvey(project))
        self._project, self._limit = project, limit
        self._variables: list[tuple[Address, int]] = []
        self._settings: list[int] = []
        self._remarks: list[str] = []

    def take(self, task: Task, *, is_strict: bool) -> Snapshot:
        packer, project = self.packer, self._project
        root = self._add_task(task)
        own_losses, own_functions = list(packer.losses), list(packer.functions)
        if task.needs_program:
            self._add_program()
        if is_strict:
            self._refuse_losses(own_losses, own_functions)
        importer = ProjectImporter.of(project)
        if not task.needs_program:
            importer.names = []
        scripts = {}
        for name, namespace in project.scripts.items():
            attributes = {key: namespace[key] for key in _SCRIPT_ATTRIBUTES if key in namespace}
            scripts[name] = Location.of(namespace), attributes
        return Snapshot(
            scripts=scripts,
            importer=importer,
            parcels=packer.parcels,
            task=root,
            variables=self._variables,
            settings=self._settings,
            sources=packer.sources,
            remarks=self._remarks,
        )

    @property
    def _room(self) -> float:
        return self._limit - self.packer.size

    def _add_task(self, task: Task) -> int:
        for value in (task.function, *task.values):
            name = getattr(value, "__name__", None) or type(value).__name__
            self._add(Variable(Address("__main__").attribute(name), value), self._room)
        return self.packer.add_whole((task.function, task.values), self._room)

    def _add(self, variable: Variable, limit: float) -> int:
        try:
            return self.packer.add(variable, limit)
        except TooLarge:
            raise
        except Exception as error:  # Such as a chain of objects that is too deep to follow.
            return self.packer.leave_behind(variable, str(error))

    def _add_program(self) -> None:
        packer = self.packer
        for variable in (*packer.modules.variables, *packer.libraries.patches):
            self._variables.append((variable.address, self._add(variable, self._room)))
        self._remark_on([loss for loss in packer.losses if loss.is_imported])
        self._add_settings()
        self._add_script_variables()  # Last, so that nothing depends on one that fails to load.

    def _add_settings(self) -> None:
        losses = self.packer.losses
        for name, restore in settings.capture(self._project).items():
            before = len(losses)
            number = self._add(Variable(Address(name), restore), self._room)
            if len(losses) == before:
                self._settings.append(number)
            else:
                self._remarks.append(f"Trials lack {name}: {losses[-1].reason}.")

    def _add_script_variables(self) -> None:
        variables = _script_variables(self._project)
        # Data first: a function would bring its globals along, whatever their size.
        variables.sort(key=lambda variable: isinstance(variable.value, FunctionType | type))
        for variable in variables:
            try:
                number = self._add(variable, min(self._room, MAX_UNNAMED_BYTES))
            except TooLarge:
                reason = "it is large, and the function does not name it"
                number = self.packer.leave_behind(variable, reason)
            self._variables.append((variable.address, number))

    def _remark_on(self, losses: list[Loss]) -> None:
        names = [str(loss.address) for loss in losses if not callable(loss.value)]
        if names:
            listed = ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")
            self._remarks.append(
                f"{listed} cannot be sent, so a trial has only what importing the module makes."
            )

    def _refuse_losses(self, own_losses: list[Loss], own_functions: list[object]) -> None:
        """Raise for the first object that the function uses, and that the trial would lack."""
        lacking = [loss for loss in own_losses if not _may_be_imported(loss)]
        in_modules = [loss for loss in self.packer.losses if loss.is_imported]
        if in_modules:
            names = bytecode.names_reached(own_functions)
            named = [loss for loss in in_modules if loss.address.steps[0][1] in names]
            lacking += [loss for loss in named if not _may_be_imported(loss)]
        if lacking:
            raise ArgumentError(_refusal(lacking[0]))


def _script_variables(project: Project) -> list[Variable]:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    hidden = getattr(shell, "user_ns_hidden", {})  # A notebook's own names, such as In and Out.
    variables = []
    for script, namespace in project.scripts.items():
        for name, value in list(namespace.items()):
            if not is_dunder(name) and not (name in hidden and hidden[name] is value):
                variables.append(Variable(Address(script).attribute(name), value))
    return variables


def _may_be_imported(loss: Loss) -> bool:
    """Whether a trial may get a like object by importing the module that holds this one."""
    if not loss.is_imported:
        return False
    file = sys.modules[loss.address.module].__file__
    if file is None:
        return False
    try:
        code = compile("".join(linecache.getlines(file)), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # It has been edited since its import.
        return True
    return bytecode.may_compute(code, loss.address.steps[0][1])


def _refusal(loss: Loss) -> str:
    torch = sys.modules.get("torch")
    advice = "Create it inside the function."
    if torch and isinstance(loss.value, torch.Tensor | torch.nn.Module):
        advice = "Keep it on the CPU, and move it to the GPU inside the function."
    elif isinstance(loss.value, FunctionType):
        advice = "Apply its decorator inside the function, or define it in a module of its own."
    return (
        f"The trials use {loss.address}, a {type(loss.value).__name__}, which cannot be sent to "
        f"another process: {loss.reason}. {advice}"
    )


def definitions_in(values: Iterable[object]) -> list[object]:
    """Return the classes and functions among parameters. Raises ``ArgumentError``."""
    collector = _DefinitionCollector(io.BytesIO())
    try:
        collector.dump(list(values))
    except Exception as error:
        raise ArgumentError(f"A parameter cannot be sent to another process: {error}.") from error
    return list(collector.found.values())


class _DefinitionCollector(CodePickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.found: dict[int, object] = {}

    def persistent_id(self, obj: object) -> str | None:
        if not isinstance(obj, FunctionType | type):
            return None
        self.found[id(obj)] = obj
        return ""


class _ArgumentPickler(CodePickler):
    def __init__(self, file: IO[bytes], positions: dict[int, int]) -> None:
        super().__init__(file)
        self._positions = positions

    def persistent_id(self, obj: object) -> str | None:
        position = self._positions.get(id(obj))
        return None if position is None else str(position)


class _ArgumentUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, values: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._values = values

    def persistent_load(self, pid: str) -> object:
        return self._values[int(pid)]
