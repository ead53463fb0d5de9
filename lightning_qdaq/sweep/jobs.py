"""``Job`` and ``start``: plain jobs of any framework, on the same device queue."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from lightning_qdaq import checks
from lightning_qdaq.analysis.results import SweepResults
from lightning_qdaq.backends.registry import find_backend
from lightning_qdaq.devices.numbering import check_numbering
from lightning_qdaq.devices.slots import Device, Devices
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.options import Options
from lightning_qdaq.runtime.roles import JobRole
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import MAX_SEED, make_trials
from lightning_qdaq.trial import Trial

_OPTIONS = (
    "trials_per_device, timeout, retries, on_failure, threads, min_free_fraction, progress, out"
)


class Job(ABC):
    """Work for ``start``.

    Example:
        >>> class Square(Job):
        ...     def __init__(self, x):
        ...         self.x = x
        ...
        ...     def run(self, cuda_device_id):
        ...         return self.x**2
        >>> [job.score for job in start([Square(2), Square(3)], ["cpu"], progress=False)]
        [4.0, 9.0]
    """

    @abstractmethod
    def run(self, cuda_device_id: Any) -> object:
        """Do the work on the entry that was free: ``3``, ``[0, 1]``, ``"cpu"``.

        It may return a number, a dict of metrics or nothing.
        """


@dataclass(frozen=True)
class _JobCall:
    run: Callable[[Any], object]
    entries: list[Device | list[Device]]

    def __call__(self, trial: Trial) -> object:
        return self.run(next(e for e in self.entries if trial.slot in (e, [e])))


def start(
    jobs: Iterable[Job | Callable[[Any], object]], cuda_device_ids: Devices, **options: Any
) -> SweepResults:
    """Run each job in a process of its own, on the next free entry of ``cuda_device_ids``.

    A job sees the GPUs that the caller sees, has a random state of its own, and writes to the
    terminal. Every job runs, whatever ``out`` holds; without ``out`` nothing is kept.

    Args:
        jobs: ``Job`` objects, or functions of the entry.
        cuda_device_ids: Slots, as ``run_sweep`` takes them.
        **options: ``trials_per_device``, ``timeout``, ``retries``, ``on_failure``, ``threads``,
            ``min_free_fraction``, ``progress`` and ``out``, as in ``run_sweep``.

    Returns:
        A result per job, in their order.
    """
    unknown = [name for name in options if name not in _OPTIONS.split(", ")]
    if unknown:
        raise ArgumentError(f"start has no option {unknown[0]!r}. It takes {_OPTIONS}.")
    if not isinstance(jobs, Iterable):
        raise ArgumentError(f"jobs must be a list of jobs, not a {type(jobs).__name__}.")
    checked = Options(lambda trial: None, devices=cuda_device_ids, **options)  # Each has its own.
    backend = find_backend(checked)
    check_numbering([gpu for slot in backend.slots for gpu in slot.gpus])
    trials = []
    for index, job in enumerate(jobs):
        if isinstance(job, type):
            raise ArgumentError(f"jobs[{index}] is the class {job.__name__}. Pass an instance.")
        run: Any = getattr(job, "run", job)
        checks.function_of(f"jobs[{index}]", run, "the device")
        (trial,) = make_trials({"job": index}, [secrets.randbelow(MAX_SEED)], ())
        name = f"job {index} ({getattr(job, '__name__', type(job).__name__)})"
        call = _JobCall(run, [slot.entry for slot in backend.slots])
        trials.append(replace(trial, name=name, function=call))
    if not trials:
        return SweepResults([], monitor=None, mode=None, out=None)
    return execute(Plan(checked, backend, trials, role=JobRole())).checked(checked.on_failure)
