"""``run_sweep``."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from lightning_qdaq.devices.slots import Devices
from lightning_qdaq.outcomes import Mode
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.sweep.plan import make_plan
from lightning_qdaq.sweep.results import SweepResults
from lightning_qdaq.sweep.search import Search
from lightning_qdaq.trial import Trial


def run_sweep(
    fn: Callable[[Trial], object],
    grid: Mapping[str, Any] | None = None,
    *,
    configs: Iterable[Mapping[str, Any]] | None = None,
    search: Search | None = None,
    seeds: Iterable[int] = (0,),
    devices: Devices = "auto",
    trials_per_device: int = 1,
    out: str | os.PathLike[str] | None = None,
    monitor: str | None = None,
    mode: Mode | None = None,
    timeout: float | None = None,
    retries: int = 0,
    on_failure: Literal["raise", "stop", "continue"] = "raise",
    on_change: Literal["warn", "error", "rerun"] = "warn",
    threads: int | None = None,
    min_free_fraction: float = 0.9,
    backend: Literal["local", "inline", "ray"] = "local",
    progress: bool = True,
) -> SweepResults:
    """Call ``fn(trial)`` for each configuration and seed, each on a slot from the device queue.

    Args:
        fn: Any callable, or a ``Command``. It runs in a fresh, seeded process, and may return a
            number (its score), a dict of metrics or nothing.
        grid: Name to values. Lists, ranges and 1-D arrays are axes; anything else is a constant.
        configs: Parameter dicts, each of which is crossed with ``grid``.
        search: Proposes parameters as results arrive, such as an ``OptunaSearch``.
        seeds: Every configuration runs once per seed.
        devices: The slots: ``[1, 3]``, ``[[0, 1], [2, 3]]``, ``["cpu", "cpu"]``, ``"1,3"``,
            ``"cpu"`` (one per core) or ``"auto"`` (every visible GPU, or else ``"cpu"``).
        trials_per_device: How many trials share a slot at once.
        out: The sweep's folder, by default a new one under ``runs/``. The same call again keeps
            the trials that it holds, and runs the rest.
        monitor: The metric that ranks trials.
        mode: Whether the lowest or the highest score is best. ``monitor`` needs it.
        timeout: Seconds allowed per attempt.
        retries: Extra attempts after a failure or a time-out.
        on_failure: ``"raise"`` after the others, ``"stop"`` them and raise, or ``"continue"``.
        on_change: What to do when ``out`` holds results of other code: ``"warn"`` and mark them,
            refuse with an ``"error"``, or ``"rerun"`` them.
        threads: PyTorch threads per trial; by default its share of the usable cores.
        min_free_fraction: Pass over a GPU on which another program leaves less memory free.
        backend: ``"local"`` processes, ``"inline"`` for a debugger, or a ``"ray"`` cluster.
        progress: Whether to show the live view.

    Raises:
        ArgumentError: Before any trial starts.
        FolderError: ``out`` is in use, full, or of a newer format.
        SweepError: Trials failed. Its ``results`` has all of them.

    Example:
        >>> results = run_sweep(
        ...     lambda trial: abs(trial.params["x"]), {"x": [-2, 1]}, devices="cpu", progress=False
        ... )
        >>> results.best_params
        {'x': 1}
    """
    plan = make_plan(**locals())
    return execute(plan).checked(on_failure)
