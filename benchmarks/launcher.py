"""``run_sweep`` beside a bare fork, joblib and Ray Tune."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any
from unittest import mock

import psutil

from benchmarks.measure import Figure, interleaved
from tests.ray_cluster import Cluster, loopback_settings

_ROOT = str(Path(__file__).parents[1])


def run() -> list[Figure]:
    return [*whole_sweep(), *empty_trial(), *scaling(), *memory()]


def whole_sweep() -> list[Figure]:
    with TemporaryDirectory(prefix="r", dir="/tmp") as home:
        timed = _timer(loopback_settings(home))
        contenders = {name: partial(timed, name) for name in ("ours", "bare_fork", "joblib")}
        seconds = interleaved(contenders | {"tune": partial(timed, "ray_tune", 1)}, rounds=5)
    figure = partial(Figure, "24 trials of 100 steps on 2 slots", "s", seconds["ours"])
    return [
        figure("a bare fork per trial", seconds["bare_fork"], at_most=1.1),
        figure("joblib", seconds["joblib"], at_most=0.8),
        figure("Ray Tune, reused actors", seconds["tune"], at_most=0.4),
    ]


def on_ray() -> list[Figure]:
    with (
        mock.patch.dict(os.environ, PYTHONPATH=_ROOT),  # Tune's workers import the workload.
        Cluster(head={"num_cpus": 1}, second={"num_cpus": 1}) as cluster,
    ):
        timed = _timer(cluster.environment)
        figures = []
        for peer, reuse, rounds, bound in (("reused actors", 1, 3, 1), ("its default", 0, 1, 0.25)):
            pair = {
                "ours": partial(timed, "ours_on_ray"),
                "tune": partial(timed, "ray_tune", reuse),
            }
            ours, tune = interleaved(pair, rounds).values()
            work = "24 trials of 100 steps on 2 Ray nodes"
            figures.append(Figure(work, "s", ours, f"Ray Tune, {peer}", tune, at_most=bound))
    return figures


def empty_trial() -> list[Figure]:
    figures = []
    for megabytes, work in ((0, "An empty trial"), (200, "... beside a 200 MB tensor")):
        ours, fork = _call("empty_trial_and_fork", megabytes)
        figures.append(Figure(work, "ms", 1000 * ours, "a bare fork", 1000 * fork, at_most=1.5))
    return figures


def scaling() -> list[Figure]:
    few, many = (_call("empty_trials", count, 2) for count in (1000, 10_000))
    figure = partial(Figure, peer="one of 1,000")
    return [
        figure(
            "One of 10,000 trials", "ms", many["seconds"] / 10, theirs=few["seconds"], at_most=1.3
        ),
        figure("Its memory in the launcher", "kB", many["bytes"] / 1e7, theirs=few["bytes"] / 1e6),
        Figure("load_results of 10,000", "s", many["load"], "a second", 1, at_most=1),
    ]


def memory(count: int = 8) -> list[Figure]:
    ours, fresh = (
        _pss([("trials_that_stay", count)], count),
        _pss([("fit_and_stay",)] * count, count),
    )
    work = f"PSS of {count} trials, launcher included"
    return [Figure(work, "MB", ours, f"{count} fresh interpreters", fresh, at_most=0.5)]


def run_gpu() -> list[Figure]:
    """Packing. ``"auto"`` pays for a first trial that runs alone, to be measured."""
    contenders = {n: partial(_call, "trials_per_hour", n) for n in ("1", "2", "4", "auto")}
    rates = interleaved(contenders, rounds=3)
    return [
        Figure(f"trials_per_device={n}", "trials/h", rate, "one at a time", rates["1"])
        for n, rate in rates.items()
    ]


@contextmanager
def _started(
    folder: str, program: tuple[object, ...], env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "benchmarks.programs", *map(str, program)]
    env = {**os.environ, "PYTHONPATH": _ROOT, **(env or {})}
    with TemporaryFile() as errors:
        with subprocess.Popen(
            command, cwd=folder, env=env, stdout=errors, stderr=errors
        ) as process:
            yield process
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"{program} failed:\n{errors.read().decode()[-4000:]}")


def _call(*program: object, env: Mapping[str, str] | None = None) -> Any:
    with TemporaryDirectory() as folder, _started(folder, program, env) as process:
        process.wait()
        result = Path(folder, "result.json")
        text = result.read_text() if result.exists() else ""
    return json.loads(text)


def _timer(env: Mapping[str, str]) -> Callable[..., float]:
    """Times whole processes, and insists that all of them compute the same losses."""
    losses: list[list[float]] = []

    def timed(*program: object) -> float:
        started = time.perf_counter()
        losses.append(_call(*program, env=env))
        if losses[-1] != losses[0]:
            raise RuntimeError(f"{program} has not done the same work: {losses[-1]}, {losses[0]}")
        return time.perf_counter() - started

    return timed


def _pss(programs: list[tuple[object, ...]], count: int) -> float:
    """Megabytes of all their processes, once ``count`` of them have trained."""
    with TemporaryDirectory() as folder, ExitStack() as stack:
        roots = [stack.enter_context(_started(folder, program)) for program in programs]
        try:
            while len(list(Path(folder).glob("ready-*"))) < count:
                if any(root.poll() is not None for root in roots):
                    break
                time.sleep(0.1)
            family = psutil.Process().children(recursive=True)
            return sum(process.memory_full_info().pss for process in family) / 1e6
        finally:
            Path(folder, "measured").touch()
