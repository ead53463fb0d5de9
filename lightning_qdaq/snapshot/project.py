"""Tell the user's own code from installed libraries, and import it in another process."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FunctionType, MethodType, ModuleType
from typing import Any

from lightning_qdaq.code.modules import is_project_file
from lightning_qdaq.code.overlay import FOREIGN_PACKAGES
from lightning_qdaq.private.cpython import calling_frames, is_being_imported, listed_folders

Namespace = dict[str, Any]

_SCRIPT_NAMES = ("__main__", "__mp_main__")


def namespace_of(module: ModuleType) -> Namespace:
    """Return a module's globals. Unlike ``vars``, this does not make a lazy module load."""
    namespace: Namespace = object.__getattribute__(module, "__dict__")
    return namespace


def loaded_modules() -> dict[str, ModuleType]:
    """Return the imported modules by name, each after those that it imports."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
    }


def is_users_namespace(namespace: Namespace) -> bool:
    """Whether these are the globals of a script, a notebook or a module of the project."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(name, str) or name.partition(".")[0] in FOREIGN_PACKAGES:
        return False
    if name in _SCRIPT_NAMES:
        return True
    if isinstance(file, str):
        return file.endswith(".py") and is_project_file(file)
    folders = listed_folders(namespace.get("__path__"))  # Those of a namespace package.
    return isinstance(folders, list) and bool(folders) and all(map(is_project_file, folders))


def is_users(value: object) -> bool:
    """Whether the user wrote this function or class, or the class of this object."""
    kind = type(value)
    if isinstance(value, FunctionType) and kind is FunctionType:
        return is_users_namespace(value.__globals__)
    if kind is MethodType or kind is partial:
        return is_users(getattr(value, "__func__" if kind is MethodType else "func"))
    cls: Any = value if issubclass(kind, type) else kind
    module = sys.modules.get(str(getattr(cls, "__module__", "")))
    return isinstance(module, ModuleType) and is_users_namespace(namespace_of(module))


@dataclass(frozen=True)
class Project:
    """The user's code in this process.

    Attributes:
        scripts: The globals of ``__main__``, and of each module whose import has started the
            sweep. Another process must not run those again.
        modules: The other modules, which another process can import.
    """

    scripts: dict[str, Namespace]
    modules: dict[str, ModuleType]

    @classmethod
    def find(cls) -> Project:
        callers = [frame.f_globals for frame in calling_frames()]
        # Under a profiler, the script's globals are not those of the module __main__.
        mains = [caller for caller in callers if caller.get("__name__") == "__main__"]
        scripts = {"__main__": mains[0] if mains else vars(sys.modules["__main__"])}
        calling_modules = {caller.get("__name__") for caller in callers}
        modules = {}
        for name, module in loaded_modules().items():
            namespace = namespace_of(module)
            is_alias = name in _SCRIPT_NAMES or namespace.get("__name__") != name
            if is_alias or not is_users_namespace(namespace):
                continue
            if is_being_imported(module):
                scripts[name] = namespace
            elif name in calling_modules or not _is_collected_by_pytest(namespace):
                modules[name] = module
        return cls(scripts, modules)

    def is_script(self, namespace: Namespace) -> bool:
        return any(namespace is script for script in self.scripts.values())


def _is_collected_by_pytest(namespace: Namespace) -> bool:
    """A trial of one test need not import all the other tests."""
    return type(namespace.get("__loader__")).__module__.startswith("_pytest")


@dataclass(frozen=True)
class Location:
    """Where a module lies.

    Attributes:
        file: ``None`` for a namespace package.
        folders: Where a package's own modules lie; ``None`` for a plain module.
    """

    file: str | None
    folders: list[str] | None

    @classmethod
    def of(cls, namespace: Namespace) -> Location:
        file, folders = namespace.get("__file__"), listed_folders(namespace.get("__path__"))
        return cls(file, None if folders is None else list(folders))

    def spec(self, name: str) -> ModuleSpec:
        loader = SourceFileLoader(name, self.file) if self.file else None
        spec = ModuleSpec(name, loader, origin=self.file)
        spec.has_location = self.file is not None
        spec.submodule_search_locations = self.folders
        return spec


@dataclass
class ProjectImporter:
    """Imports the project's modules from where the caller found them, also those loaded by path.

    Attributes:
        names: The modules that ``import_all`` imports, in the order in which the caller did.
    """

    locations: dict[str, Location]
    names: list[str]
    _failures: dict[str, Exception] = field(default_factory=dict)

    @classmethod
    def of(cls, project: Project) -> ProjectImporter:
        locations = {name: Location.of(vars(module)) for name, module in project.modules.items()}
        for name in project.modules:
            package = name.rpartition(".")[0]
            while package and package not in sys.modules:  # One loaded by path may lack them.
                locations[package] = Location(None, [])
                package = package.rpartition(".")[0]
        return cls(locations, list(project.modules))

    def import_all(self) -> None:
        """Import each module. One that fails raises again only where it is needed."""
        sys.meta_path.insert(0, self)
        for name in self.names:
            try:
                import_module(name)
            except Exception as error:
                self._failures.setdefault(name, error)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._failures:
            failure = self._failures[name]
            raise ImportError(f"Importing {name} in the trial failed: {failure!r}") from failure
        location = self.locations.get(name)
        return location.spec(name) if location else None
