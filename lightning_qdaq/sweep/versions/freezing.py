"""Take a call's code: fingerprint it, review the folder's results, and freeze the project."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from lightning_qdaq.backends.local import MachineBackend
from lightning_qdaq.code import fingerprint, frozen, modules, overlay, selection, units
from lightning_qdaq.code.commands import Program
from lightning_qdaq.code.frozen import FrozenCopy
from lightning_qdaq.code.selection import Selection
from lightning_qdaq.code.watching import FrozenCode
from lightning_qdaq.errors import FolderError, warn
from lightning_qdaq.redaction import redact_arguments, redact_text
from lightning_qdaq.store.events import Event, Frozen
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.journal import unwritable
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.versions import recipes
from lightning_qdaq.sweep.versions.changes import Review, review_folder
from lightning_qdaq.system import origin

# A folder that is held across several plans, as for the batches of Hydra, is frozen only once.
_copies: WeakKeyDictionary[SweepFolder, tuple[FrozenCopy, list[Event]]] = WeakKeyDictionary()


def copy_of_held(folder: SweepFolder | None) -> FrozenCopy | None:
    """Return the copy that an earlier plan has frozen since the folder was opened."""
    return _copies[folder][0] if folder is not None and folder in _copies else None


@contextmanager
def serving(folder: SweepFolder) -> Iterator[None]:
    """Let this process read the project as the folder's earlier plans have frozen it."""
    copy = copy_of_held(folder)
    with frozen.serving(copy) if copy else nullcontext():
        yield


def hold_copy(folder: SweepFolder, copy: FrozenCopy) -> None:
    """Make the plans that run in ``folder`` use this copy, and freeze nothing themselves."""
    _copies[folder] = copy, []


class CallCode:
    """The code of one call. Creating it writes nothing, and refuses a project that is too large.

    Args:
        held: The folder, if the caller holds it across several plans.

    Attributes:
        known: What holds for all trials.
        read: Gives a file as the trials get it.
        selection: Which files may be stored.
        copy: The frozen copy, once ``freeze`` has made it.
    """

    copy: FrozenCopy

    def __init__(self, plan: Plan, held: SweepFolder | None = None) -> None:
        self._plan = plan
        function, earlier = plan.options.fn, copy_of_held(held)
        out = os.path.realpath(plan.out) if plan.out else None
        self.read: Callable[[str], bytes | None] = earlier.read if earlier else overlay.read_small
        self._loaded: dict[str, str] = {}
        if isinstance(function, Program):
            import_path = fingerprint.python_path(function.env)
        else:
            self.read, self._loaded = fingerprint.inherited_or(self.read), modules.loaded()
            import_path = [*map(str, sys.path), *fingerprint.python_path({})]
        self._import_path = selection.importable_from(import_path)
        self.selection = Selection(os.getcwd(), out)
        if plan.role.lasts:
            values = _values_of(plan)
            self.known = fingerprint.examine(function, parameters=values, out=out, read=self.read)
            folders = [os.path.dirname(os.path.abspath(name)) for name in self._named_scripts()]
            self._names = [] if earlier else self.selection.scan([*folders, *import_path])
        else:  # No later call compares its code, and it may well be started from any folder.
            self.known = fingerprint.Code(os.getcwd())
            self._names = [self._name(path) for path in self._loaded.values()]

    def review(self, state: SweepState) -> Review:
        if not self._plan.role.lasts:
            return Review({})
        return review_folder(self._plan, state, self.known, self.read)

    def freeze(self, folder: SweepFolder) -> Review:
        """Copy the project. Return the review, with the events that say where it is from.

        Raises:
            FolderError: The folder holds results of other code, and ``on_change`` says to refuse.
        """
        review = self.review(folder.state)
        if review.refusal:
            raise FolderError(review.refusal)
        if review.warning:
            warn(review.warning)
        if folder not in _copies:
            try:
                copy = self._copy_project(folder.state)
                _copies[folder] = copy, self._describe(copy, folder.root)
            except OSError as error:
                raise unwritable(folder.root / overlay.COPIES, error) from error
        self.copy, review.origin = _copies[folder]
        return review

    def for_trials(self) -> FrozenCode:
        is_program = isinstance(self._plan.options.fn, Program)
        unsure = self._loaded.keys() - self.known.modules.keys() if self._plan.role.lasts else ()
        return FrozenCode(
            root=self.copy.root,
            copy=str(self.copy.folder),
            is_program=is_program,
            shell=self.known.shell,
            inherited=tuple(unsure),
            is_remote=not isinstance(self._plan.backend, MachineBackend),
        )

    def _name(self, path: str) -> str:
        return overlay.file_name(path, self.known.root)

    def _named_scripts(self) -> list[str]:
        named = (unit for key, unit in self.known.units.items() if key.startswith(units.NAMED))
        return [unit.label for unit in named if unit.label.endswith(".py")]

    def _copy_project(self, state: SweepState) -> FrozenCopy:
        texts = dict(self.known.texts)
        listed = set(self._names)
        for path in self._loaded.values():
            if self._name(path) in listed:
                texts[self._name(path)] = self.read(path) or b""
        used = [
            unit.label for key, unit in state.code.known().items() if key.startswith(units.USED)
        ]
        script = getattr(sys.modules["__main__"], "__file__", None)
        scripts = [self._name(script)] if script and modules.is_project_file(script) else []
        further = filter(self.selection.admits, [*self.known.texts, *used, *scripts])
        names = {*self._names, *further} - state.code.written
        earlier = state.frozen_copy(max(state.origins)) if state.origins else None
        return frozen.freeze(self.known.root, state.root, sorted(names), texts, earlier)

    def _describe(self, copy: FrozenCopy, out: Path) -> list[Event]:
        description = Frozen(copy.root, str(out), copy.folder.name, platform.node())
        if not self._plan.role.lasts:
            return []
        git = origin.git_state(Path(copy.root)) or origin.git_state(origin.code_folder())
        patch = None
        if git and git.is_dirty:
            changes = origin.uncommitted_diff(Path(copy.root))
            changes = changes or origin.uncommitted_diff(origin.code_folder())
            patch = frozen.store_private(out, redact_text(changes).encode(), ".diff")
        description = replace(
            description,
            commit=git.commit if git else None,
            uncommitted=patch,
            packages={"python": platform.python_version(), **origin.installed_packages()},
            launched_by=redact_arguments(origin.command_line()),
        )
        return [description, recipes.store_runnable(self._plan, self.known, out, self._import_path)]


def _values_of(plan: Plan) -> list[object]:
    """Return each value among the plan's parameters, its seeds, and its trials' own functions."""
    parameters = [*plan.folds, *(trial.params for trial in plan.trials)]
    parameters += [fold for group in plan.groups for fold in group.folds]
    values = [value for params in parameters for value in params.values()]
    values += [trial.function for trial in plan.trials if trial.function]
    return [*{id(value): value for value in values}.values(), *plan.seeds]
