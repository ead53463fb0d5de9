"""Pickle code and objects so that they mean the same in another process."""

from __future__ import annotations

import functools
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from types import CellType, CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from lightning_qdaq.snapshot import arrays, bytecode
from lightning_qdaq.snapshot.addresses import own_attributes
from lightning_qdaq.snapshot.project import Namespace, Project, is_users, namespace_of

Reduction = tuple[Any, ...]

_LRU_CACHE = type(functools.lru_cache(None)(abs))
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
    "__annotate__" if sys.version_info >= (3, 14) else "__annotations__",
)


class DeferredCall:
    """Unpickles as the result of ``function(*arguments)``."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self._reduction


def serialize(value: object) -> bytes:
    """Pickle ``value`` for a process that runs the same program, such as a trial or its launcher.

    Functions and classes go by name where they have one, also those of the script.
    """
    buffer = io.BytesIO()
    CodePickler(buffer).dump(value)
    return buffer.getvalue()


def deserialize(data: bytes) -> Any:
    return pickle.loads(data)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value the code that the receiver cannot find by name.

    Unlike under cloudpickle, a function that goes by value keeps its module as its globals, and
    closures keep sharing their cells.

    Attributes:
        sources: The lines of each file whose code was sent, for tracebacks.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.sources: dict[str, list[str]] = {}
        self.shared_memory = arrays.SharedMemory()
        self.detached_globals: dict[int, Namespace] = {}

    def script_name(self, namespace: Namespace) -> str | None:
        """Return the name of the module, if the receiver has only what is sent of its globals."""
        return None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is FunctionType:
            return NotImplemented if self.has_name(obj) else self._reduce_function(obj)
        if issubclass(kind, type):
            return NotImplemented if self.has_name(obj) else self._reduce_class(obj)
        if issubclass(kind, ModuleType):
            return _reduce_module(obj)
        if kind is CodeType:  # cloudpickle would drop the file's name.
            self.sources[obj.co_filename] = linecache.getlines(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        if kind is CellType:
            return _reduce_cell(obj)
        if kind is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return kind, (obj.func,), {"attrname": obj.attrname}
        if kind is _LRU_CACHE and not self.has_name(obj):
            return _make_cache, (obj.__wrapped__, obj.cache_parameters())
        return self.shared_memory.reduce(obj) or NotImplemented

    def has_name(self, definition: Any) -> bool:
        """Whether the receiver finds a function or class by its module and name."""
        found = sys.modules.get(getattr(definition, "__module__", None) or "")
        if not isinstance(found, ModuleType) or self.script_name(namespace_of(found)):
            return False
        for name in getattr(definition, "__qualname__", "<none>").split("."):
            found = getattr(found, name, None)
        return found is definition

    def _reduce_class(self, cls: type) -> Any:
        reduction = super().reducer_override(cls)
        if reduction is NotImplemented:
            return reduction
        make, arguments, *rest = reduction
        return _make_class, (make, arguments, type(cls), cls.__bases__), *rest

    def _reduce_function(self, function: Any) -> Reduction:
        if "registry" in vars(function) and function.__globals__ is vars(functools):
            registry = dict(function.registry)
            return functools.singledispatch, (registry[object],), registry, None, None, _register
        home, needs_globals = self._home_of(function.__globals__)
        used = used_globals(function.__code__, function.__globals__) if needs_globals else {}
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        state = attributes, used, _imports(function.__code__, used)
        arguments = function.__code__, home, function.__closure__
        return _make_function, arguments, state, None, None, _fill_function

    def _home_of(self, namespace: Namespace) -> tuple[str | Namespace, bool]:
        """Return a function's module or a dict in its place, and whether that lacks the names."""
        script = self.script_name(namespace)
        if script:
            return script, True
        name = namespace.get("__name__")
        module = sys.modules.get(name) if isinstance(name, str) else None
        if name and isinstance(module, ModuleType) and namespace_of(module) is namespace:
            return name, False
        # Code that exec has run. Its functions share one dict in the receiver too.
        keys = namespace.keys() & {"__name__", "__file__", "__package__"}
        own = {key: namespace[key] for key in keys}
        return self.detached_globals.setdefault(id(namespace), own), True


def used_globals(code: CodeType, namespace: Namespace) -> Namespace:
    """Return the global variables that ``code`` reads."""
    return {name: namespace[name] for name in bytecode.global_names(code) if name in namespace}


@contextmanager
def scripts_by_value(project: Project) -> Iterator[None]:
    """Have cloudpickle send the classes of all scripts by value, as it does those of __main__."""
    names = project.scripts.keys() - cloudpickle.list_registry_pickle_by_value() - {"__main__"}
    for name in names:
        cloudpickle.register_pickle_by_value(sys.modules[name])
    try:
        yield
    finally:
        for name in names:
            cloudpickle.unregister_pickle_by_value(sys.modules[name])


def _imports(code: CodeType, used: Namespace) -> list[str]:
    """After ``import scipy.stats``, the name ``scipy`` alone would not bring ``stats`` along."""
    packages = [value.__name__ for value in used.values() if type(value) is ModuleType]
    names = bytecode.all_names(code)
    return [name for package in packages for name in bytecode.submodules(package, names)]


def _make_function(
    code: CodeType, home: str | Namespace, closure: tuple[CellType, ...] | None
) -> FunctionType:
    namespace = vars(import_module(home)) if isinstance(home, str) else home
    return FunctionType(code, namespace, closure=closure)


def _fill_function(function: FunctionType, state: tuple[Namespace, Namespace, list[str]]) -> None:
    attributes, used, imports = state
    for name, value in attributes.items():
        setattr(function, name, value)
    function.__globals__.update(used)
    for name in imports:
        import_module(name)


def _make_class(
    make: Callable[..., type], arguments: tuple[Any, ...], metaclass: type, bases: tuple[type, ...]
) -> type:
    """Make an empty class without the user's hooks, whose effects are part of what was sent."""
    places = [(owner, "__init_subclass__") for base in bases for owner in base.__mro__]
    places += [(owner, name) for owner in metaclass.__mro__ for name in ("__new__", "__init__")]
    with ExitStack() as undo:
        for owner, name in places:
            hook = vars(owner).get(name)
            if hook is not None and is_users(owner):
                delattr(owner, name)
                undo.callback(setattr, owner, name, hook)
        return make(*arguments)


def _register(dispatcher: Any, registry: dict[type, object]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _make_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_cell(cell: CellType) -> Reduction:
    with suppress(ValueError):  # Not yet assigned.
        return _make_cell, (), [cell.cell_contents], None, None, _fill_cell
    return _make_cell, ()


def _make_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[object]) -> None:
    (cell.cell_contents,) = contents


def _reduce_module(module: ModuleType) -> Any:
    """cloudpickle knows only plain modules, and ``torch.backends`` is of a subclass."""
    name = own_attributes(module).get("__name__", "")
    if sys.modules.get(name) is module:
        return import_module, (name,)
    package, _, attribute = name.rpartition(".")
    if package in sys.modules and getattr(sys.modules[package], attribute, None) is module:
        return getattr, (sys.modules[package], attribute)
    if name == "__mp_main__":
        return import_module, ("__main__",)
    return NotImplemented
