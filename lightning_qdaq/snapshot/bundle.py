"""Pickle the user's function and code for the trials."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.snapshot.pickling import serialize
from lightning_qdaq.snapshot.process_state import ProcessState
from lightning_qdaq.snapshot.sources import snapshot


@dataclass(frozen=True)
class Bundle:
    function: bytes
    process: ProcessState


def bundle(function: object, others: Iterable[tuple[str, object]], *, must_travel: bool) -> Bundle:
    """Raises ``ArgumentError`` for anything that could not reach a trial's process.

    Args:
        others: What travels later, such as the parameters, each with its name for that error.
        must_travel: False if the function is called in this process, and need not be picklable.
    """
    pickled = b""
    for name, value in others:
        _pickle(name, value)
    try:
        pickled = _pickle("The function", function)
    except ArgumentError:
        if must_travel:
            raise
    return Bundle(pickled, ProcessState.capture(snapshot({})))


def _pickle(what: str, value: object) -> bytes:
    def observe(obj: object) -> None:
        # Pickling would copy it through the launcher's context, and unpickling open another.
        if type(obj).__module__.startswith("torch") and getattr(obj, "is_cuda", False) is True:
            raise TypeError("it holds a tensor on a GPU")

    try:
        return serialize(value, observe)
    except Exception as error:
        raise ArgumentError(
            f"{what} cannot be sent to another process: {error}. Create such objects inside the "
            "function, not in the variables that it uses."
        ) from error
