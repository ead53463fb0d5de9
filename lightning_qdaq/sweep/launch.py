"""``launch``: one function on several ranks, supervised like a trial."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, TypeVar

from lightning_qdaq import checks
from lightning_qdaq.backends.registry import find_backend
from lightning_qdaq.devices.slots import find_slots
from lightning_qdaq.devices.unmanaged import unmanaged_notice
from lightning_qdaq.errors import ArgumentError, QdaqError
from lightning_qdaq.options import Options
from lightning_qdaq.runtime.roles import GroupRole
from lightning_qdaq.snapshot.pickling import deserialize
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import make_trials

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class _RankCall:
    function: Callable[..., object]
    args: tuple[object, ...]

    def __call__(self, trial: object) -> object:
        return self.function(*self.args)


def launch(
    main_func: Callable[..., _Value],
    num_gpus: int,
    args: Sequence[object] = (),
    timeout: timedelta = timedelta(minutes=10),
    *,
    accelerator: Literal["cuda", "cpu"] = "cuda",
) -> _Value:
    """Call ``main_func(*args)`` once per rank inside a process group, and directly for one rank.

    The ranks take the first ``num_gpus`` visible GPUs from the device queue.

    Args:
        timeout: The process group's.
        accelerator: ``"cuda"`` for NCCL, or ``"cpu"`` for Gloo.

    Returns:
        Rank 0's value. The first failure is raised, with the rank's traceback as its cause.

    Example:
        >>> from lightning_qdaq import get_world_size
        >>> launch(get_world_size, 2, accelerator="cpu")
        2
    """
    if not callable(main_func):
        raise ArgumentError(f"main_func must be callable, not a {type(main_func).__name__}.")
    size = checks.whole_number("num_gpus", num_gpus, 1)
    checks.one_of("accelerator", accelerator, ("cuda", "cpu"))
    if not isinstance(args, tuple | list):
        raise ArgumentError(
            f"args must be a tuple, such as (config,), not a {type(args).__name__}."
        )
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ArgumentError(f"timeout must be a positive timedelta, not {timeout!r}.")
    if size == 1:
        return main_func(*args)
    on_gpu = accelerator == "cuda"
    found = [slot for slot in find_slots("auto") if slot.gpus] if on_gpu else []
    if on_gpu and len(found) < size:
        lack = f"num_gpus is {size}, but {len(found)} GPU(s) are visible."
        raise ArgumentError(
            f"{lack} Ask for fewer, or pass accelerator='cpu'. {unmanaged_notice()}".rstrip()
        )
    slot: Sequence[int | str] = list(range(size)) if on_gpu else ["cpu"] * size
    options = Options(_RankCall(main_func, tuple(args)), devices=[slot], progress=False)
    (trial,) = make_trials({}, [secrets.randbelow(2**31)], ())
    trials = [replace(trial, name=getattr(main_func, "__name__", "main_func"))]
    plan = Plan(options, find_backend(options), trials, role=GroupRole(group_timeout=timeout))
    outcome = execute(plan).last_outcome
    if outcome and outcome.status == "completed" and outcome.value:
        value: _Value = deserialize(outcome.value)
        return value
    failure = QdaqError(outcome.error if outcome and outcome.error else "launch was interrupted.")
    original: Any = None
    if outcome and outcome.value:
        with suppress(Exception):  # Not every exception survives pickling.
            original = deserialize(outcome.value)
    if original is None:
        raise failure
    raise original from failure
