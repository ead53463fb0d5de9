"""Get a plan's function ready for its trials, and refuse one that cannot reach them."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakSet

from lightning_qdaq.command.command import Command
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.process.pool import not_inherited
from lightning_qdaq.snapshot.process_state import ProcessState
from lightning_qdaq.snapshot.task import Task, definitions_in
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.sweep.planning.plan import Plan

_told: WeakSet[SweepFolder] = WeakSet()


@dataclass(frozen=True)
class Shipment:
    """What goes to the trials, and what to tell the user about it."""

    task: Task
    process: ProcessState
    remarks: list[str]

    @classmethod
    def prepare(cls, plan: Plan) -> Shipment:
        """Raises ``ArgumentError`` if trials need a snapshot, and the function cannot have one."""
        configs = [*plan.folds, *(trial.params for trial in plan.trials)]
        parameters = {id(value): value for params in configs for value in params.values()}
        values = definitions_in(parameters.values())
        values += [trial.function for trial in plan.trials if trial.function]
        function = plan.options.fn
        task = Task(function, values, needs_program=not isinstance(function, Command))
        remarks = []
        obstacle = plan.backend.inheritance_obstacle()
        if obstacle:
            try:
                snapshot = task.snapshot()
            except ArgumentError as error:
                cause = f"Trials cannot inherit this process, because {obstacle}."
                raise ArgumentError(f"{error} {cause}") from None
            if task.needs_program:
                remarks = [not_inherited(obstacle), *snapshot.remarks]
        return cls(task, ProcessState.capture(), remarks)

    def remarks_for(self, folder: SweepFolder) -> list[str]:
        """Return the remarks once, also where a sweep makes several calls into its folder."""
        if folder in _told or not self.remarks:
            return []
        _told.add(folder)
        return self.remarks

    def close(self) -> None:
        self.task.close()
