"""Pack the user's function and code for the trials, and fingerprint them on the way."""

from __future__ import annotations

from dataclasses import dataclass

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.sweep.code import CodeObserver, Fingerprint
from lightning_qdaq.sweep.plan import Plan
from lightning_qdaq.sweep.sources import snapshot
from lightning_qdaq.worker.caller import CallerState
from lightning_qdaq.worker.packing import pack


@dataclass(frozen=True)
class Cargo:
    function: bytes
    caller: CallerState
    code: Fingerprint


def pack_cargo(plan: Plan) -> Cargo:
    """Raises ``ArgumentError`` for anything that could not reach a trial's process."""
    observer = CodeObserver()
    values = [
        *plan.constants.values(),
        *(v for trial in plan.trials for v in trial.params.values()),
    ]
    _pack("A parameter", list({id(value): value for value in values}.values()), observer)
    for trial in plan.trials:
        if trial.function:
            _pack(trial.name, trial.function, observer)
    try:
        function = _pack("The function", plan.function, observer)
    except ArgumentError:
        if plan.options.backend != "inline":
            raise
        function = b""
    code, modules = observer.result(plan.function)
    return Cargo(function, CallerState.capture(snapshot(modules)), code)


def _pack(what: str, value: object, observer: CodeObserver) -> bytes:
    def observe(obj: object) -> None:
        # Pickling would copy it through the launcher's context, and unpickling open another.
        if type(obj).__module__.startswith("torch") and getattr(obj, "is_cuda", False) is True:
            raise TypeError("it holds a tensor on a GPU")
        observer(obj)

    try:
        return pack(value, observe)
    except Exception as error:
        raise ArgumentError(
            f"{what} cannot be sent to another process: {error}. Create such objects inside the "
            "function, not in the variables that it uses."
        ) from error
