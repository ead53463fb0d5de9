"""Run one trial again in this process, from the code that its folder holds."""

from __future__ import annotations

import ast
import importlib
import os
import pdb
import pkgutil
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, cast

from lightning_qdaq.backends.registry import find_backend
from lightning_qdaq.code import digests, frozen, overlay, units, variables
from lightning_qdaq.code.workspace import Workspace, build_workspace
from lightning_qdaq.command.command import Command
from lightning_qdaq.devices.slots import find_slots
from lightning_qdaq.errors import ArgumentError, FolderError
from lightning_qdaq.options import Options
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.redaction import REDACTED
from lightning_qdaq.store import paths
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.identity import Text, decode
from lightning_qdaq.store.program_files import ProgramFiles
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.versions import recipes, stored
from lightning_qdaq.sweep.versions.freezing import hold_copy
from lightning_qdaq.sweep.versions.recipes import Ask
from lightning_qdaq.trial import Trial

Function = Callable[[Trial], object]


@dataclass
class Reproduction:
    """One run of ``record``. It changes this process for good: its folder, imports and script.

    Attributes:
        is_current: Whether to take today's code, and not the folder's.
        debugs: Whether to stop in the debugger at an exception.
        ask: Gets a value that was masked.
        adapt: Wraps the function, for a launcher whose jobs need more than a trial has.
    """

    state: SweepState
    record: Record
    is_current: bool
    debugs: bool
    ask: Ask
    adapt: Callable[[Function], Function]
    _workspace: Workspace | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        name = self.record.trial.name
        if not self.record.attempts:
            raise ArgumentError(
                f"The trial {name} has never started, so there is nothing to repeat."
            )
        self._attempt = self.record.attempts[-1]
        self._call = stored.call_with_copy(self.state, self.record, self._attempt.call)
        self._copy = stored.stored_copy(self.state, self._call)
        self._project = stored.find_project(self.state, self._call)
        if self._call not in self.state.runnables:
            raise FolderError(f"The line of {paths.JOURNAL} that says how {name} ran is damaged.")
        self._runnable = self.state.runnables[self._call]
        name_of_file = self._runnable.snapshot
        self._snapshot_file = self.state.root / paths.CODE / name_of_file if name_of_file else None
        if self.debugs and len(self._attempt.slot) > 1:
            raise ArgumentError(f"--pdb needs one process, and {name} ran on several devices.")
        self._refuse_to_overwrite_weights()

    def _refuse_to_overwrite_weights(self) -> None:
        """The run gets a new trial folder, but any other path leads where it did before."""
        folder = self.state.folder(self.record)
        files = ProgramFiles.load(folder)
        for path in (*files.matches(folder, files.best), *files.matches(folder, files.last)):
            if not path.is_relative_to(folder):
                raise ArgumentError(
                    f"Running {self.record.trial.name} again would overwrite its checkpoint "
                    f"{path}. Move that away until the run has ended."
                )

    @property
    def writes_only_its_log(self) -> bool:
        """Whether the trial's output does not reach the terminal by itself."""
        return len(self._attempt.slot) > 1

    def changed_variables(self) -> list[str]:
        """Return the environment variables that the trial's code reads, and that differ now."""
        history, changed = self.state.code, []
        for attempt in self.record.code:
            for key, before in history.code_of(attempt).items():
                prefix, _, name = key.partition(":")
                if f"{prefix}:" in (units.VARIABLE, units.READ):
                    today = variables.units_of([name], f"{prefix}:", self._project, os.environ)
                    if key in today and not history.is_same(key, before, today[key]):
                        changed.append(name)
        return sorted(set(changed))

    def run(self, scratch: Path, out: Path) -> TrialResult:
        """Run the trial as a sweep of its own in ``out``. ``scratch`` is an empty folder."""
        with ExitStack() as cleanup:
            if self.is_current:
                os.chdir(self._project)
            else:
                self._enter_workspace(scratch, cleanup)
            plan = self._plan(out)
            folder = cleanup.enter_context(closing(SweepFolder(out)))
            if self._workspace:
                hold_copy(folder, self._workspace.copy)
            (result,) = execute(plan, resume_hint="", says_doubts=False, folder=folder).results
        return result

    def _enter_workspace(self, scratch: Path, cleanup: ExitStack) -> None:
        self._workspace = workspace = build_workspace(self._copy, self._project, scratch)
        os.chdir(workspace.folder)
        if self._runnable.command is None:  # Its modules are imported before the trial begins.
            cleanup.enter_context(frozen.serving(workspace.copy))

    def _moved(self, path: str) -> str:
        """Return where a path of the project's leads in this run."""
        if not os.path.isabs(path):
            return path
        if self._workspace:
            is_projects = any(
                overlay.is_in(path, top) for top in (self._copy.root, *self._runnable.import_path)
            )
            return self._workspace.moved(path) if is_projects else path
        if overlay.is_in(path, self._copy.root):
            return os.path.normpath(f"{self._project}/{os.path.relpath(path, self._copy.root)}")
        return path

    def _plan(self, out: Path) -> Plan:
        definition, call = self.record.trial, self.state.calls[self._attempt.call]
        params = {name: decode(value) for name, value in definition.params.items()}
        function: Function
        if self._runnable.command is not None:
            function = self._load_command(self._runnable.command)
        else:
            function, params = self._load_function(params)
            function = self.adapt(function)
            function = _stopping_in_debugger(function) if self.debugs else function
        for name, value in params.items():
            if isinstance(value, str) and value.startswith(REDACTED):
                params[name] = self.ask(f"the parameter {name}")
        objective = self.state.objective
        options = Options(
            function,
            devices=self._devices(),
            out=out,
            monitor=objective.monitor,
            mode=objective.mode,
            score=objective.score,
            threads=call.threads,
            on_failure="continue",
            backend="inline" if len(self._attempt.slot) == 1 else "local",
            progress=False,
        )
        trial = TrialSpec(
            definition.id, definition.config, definition.name, params, definition.seed
        )
        return Plan(options, find_backend(options), [trial])

    def _devices(self) -> list[list[int | str]]:
        """Return slots like the trial's: of any GPUs, or of the CPU if there are none."""
        size = len(self._attempt.slot)
        gpus = []
        if any(isinstance(device, int) for device in self._attempt.slot):
            gpus = [slot.devices[0] for slot in find_slots("auto") if slot.gpus]
        slots = [gpus[start : start + size] for start in range(0, len(gpus) - size + 1, size)]
        return slots or [["cpu"] * size]

    def _load_command(self, arguments: dict[str, Any]) -> Command:
        command = recipes.load_command(arguments, self._snapshot_file, self._moved, self.ask)
        if "PYTHONPATH" not in command.env and self._runnable.import_path:
            folders = [*map(self._moved, self._runnable.import_path), os.environ.get("PYTHONPATH")]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        if self.debugs:
            os.environ[overlay.PDB_VARIABLE] = "1"
        # A parameter that only other configurations have is None in this one.
        configs = [
            {name: decode(value) for name, value in record.trial.params.items()}
            for record in (self.record, *self.state.records.values())
        ]
        try:
            command.check_configs(configs)
        except ArgumentError:  # Those of another call do not fit this command.
            command.check_configs(configs[:1])
        return command

    def _load_function(self, params: dict[str, Any]) -> tuple[Function, dict[str, Any]]:
        runnable, target = self._runnable, self._runnable.target or ""
        sys.path[:0] = map(self._moved, runnable.import_path)
        sys.argv[:] = self.state.origins[self._call].launched_by[1:] or sys.argv
        importlib.invalidate_caches()
        is_in_script = target.rpartition(":")[0].endswith(".py")
        if self.is_current and target:
            return self._todays_function(target), _without_code(params)
        if self._snapshot_file:
            if self.is_current:
                print(_STORED_SCRIPT, file=sys.stderr)
            program = recipes.load_snapshot(self._snapshot_file, self.ask)
            return program.function, program.params.get(self.record.trial.config, params)
        if target and not is_in_script:
            return pkgutil.resolve_name(target), _without_code(params)
        raise FolderError(
            f"The function of {self.record.trial.name} could not be stored when the sweep ran. "
            f"{runnable.problem} A function that a module defines can always be run again."
        )

    def _todays_function(self, target: str) -> Function:
        place, _, name = target.rpartition(":")
        if not place.endswith(".py"):
            return cast(Function, pkgutil.resolve_name(target))
        text = overlay.read_small(os.path.abspath(place)) or b""
        statements: list[ast.stmt] = []
        with suppress(SyntaxError, ValueError):
            statements = digests.parse(text).body
        if not any(map(digests.is_main_guard, statements)):
            raise ArgumentError(
                f"--current must import {place} to get today's {name}. That needs a script which "
                'can be read, and starts its sweep under `if __name__ == "__main__":`.'
            )
        spec = spec_from_file_location(Path(place).stem, os.path.abspath(place))
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
        if not hasattr(module, name):
            raise ArgumentError(f"Today's {place} has no {name!r} outside its main guard.")
        return cast(Function, getattr(module, name))


_STORED_SCRIPT = (
    "The modules are today's. The function and the script's variables are the stored ones, "
    "because no import gives them."
)


def _without_code(params: dict[str, Any]) -> dict[str, Any]:
    """Refuse parameters of which the journal has only the name."""
    for name, value in params.items():
        if isinstance(value, Text):
            raise FolderError(
                f"The parameter {name} is {value}, which only the script can make. The trial can "
                "run again only from a stored function, and without --current."
            )
    return params


def _stopping_in_debugger(function: Function) -> Function:
    def debugged(trial: Trial) -> object:
        try:
            return function(trial)
        except Exception as error:
            traceback.print_exc()
            pdb.post_mortem(error.__traceback__)
            raise

    return debugged
