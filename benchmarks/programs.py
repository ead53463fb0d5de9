"""What the launcher benchmarks run in a process of its own: ``programs NAME [ARGUMENT...]``.

Each imports the workload, and so Lightning, as a user's script would, and writes result.json.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Literal

import psutil
import torch

from benchmarks.measure import interleaved
from benchmarks.workload import RATES, fit

SLOTS = 2


def ours(backend: str = "local") -> list[float | None]:
    from lightning_qdaq import run_sweep

    devices = ["cpu"] * SLOTS
    results = run_sweep(lambda t: fit(**t.params), {"lr": RATES}, devices=devices, backend=backend)
    return [trial.score for trial in results]


def ours_on_ray() -> list[float | None]:
    return ours("ray")


def bare_fork() -> list[float]:
    for number, lr in enumerate(RATES):
        if number >= SLOTS:
            os.wait()
        if os.fork() == 0:
            Path(str(number)).write_text(repr(fit(lr)))
            os._exit(0)
    for _ in range(SLOTS):
        os.wait()
    return [float(Path(str(number)).read_text()) for number in range(len(RATES))]


def joblib() -> list[float]:
    from joblib import Parallel, delayed

    return list(Parallel(SLOTS)(delayed(fit)(lr) for lr in RATES))


def ray_tune(reuse_actors: bool = False) -> list[float]:
    import ray
    from ray import tune

    own = {} if "RAY_ADDRESS" in os.environ else {"num_cpus": SLOTS, "include_dashboard": False}
    ray.init(_node_ip_address="127.0.0.1", **own)
    results = tune.Tuner(
        lambda config: {"loss": fit(**config)},
        param_space={"lr": tune.grid_search(RATES)},
        tune_config=tune.TuneConfig(reuse_actors=reuse_actors),
        run_config=tune.RunConfig(storage_path=os.getcwd(), verbose=0),
    ).fit()
    return [r.metrics["loss"] for r in sorted(results, key=lambda r: r.config["lr"])]


def empty_trials(count: int, slots: int) -> dict[str, float]:
    from lightning_qdaq import load_results, run_sweep

    process = psutil.Process()
    memory, started = process.memory_info().rss, time.perf_counter()
    results = run_sweep(lambda trial: 0, {"n": range(count)}, devices=["cpu"] * slots, out="out")
    seconds, grown = time.perf_counter() - started, process.memory_info().rss - memory
    started = time.perf_counter()
    assert len(load_results("out")) == len(results)
    return {"seconds": seconds, "bytes": grown, "load": time.perf_counter() - started}


def empty_trial_and_fork(megabytes: int, count: int = 300) -> list[float]:
    """Return the seconds of an empty trial, and of a fork of the same process."""
    from lightning_qdaq import run_sweep

    held = torch.ones(megabytes * 250_000)

    def trials() -> float:
        results = run_sweep(lambda trial: len(held), {"n": range(count)}, devices=["cpu"])
        # From start to start, so that all of a trial counts, and the sweep's own start does not.
        return (results[-1].spans[0].start - results[0].spans[0].start) / (count - 1)

    def forks() -> float:
        started = time.perf_counter()
        for _ in range(count):
            if os.fork() == 0:
                os._exit(0)
            os.wait()
        return (time.perf_counter() - started) / count

    return list(interleaved({"ours": trials, "fork": forks}, rounds=5).values())


def fit_and_stay() -> None:
    """Stays until the benchmark has measured its memory."""
    fit(RATES[0])
    Path(f"ready-{os.getpid()}").touch()
    while not Path("measured").exists():
        time.sleep(0.1)


def trials_that_stay(count: int) -> None:
    from lightning_qdaq import run_sweep

    run_sweep(lambda trial: fit_and_stay(), {"n": range(count)}, devices=["cpu"] * count)


def trials_per_hour(trials_per_device: int | Literal["auto"]) -> float:
    from lightning_qdaq import run_sweep
    from lightning_qdaq.cli.demo_training import train

    grid, started = {"lr": RATES[:16], "data": "synthetic", "epochs": 3}, time.perf_counter()
    results = run_sweep(train, grid, devices=[0], trials_per_device=trials_per_device)
    seconds = time.perf_counter() - started
    if trials_per_device == "auto" and not all(trial.peak_memory for trial in results):
        raise RuntimeError("NVML does not list the trials' memory here, so nothing was packed.")
    return len(results) * 3600 / seconds


if __name__ == "__main__":
    arguments = [int(word) if word.isdecimal() else word for word in sys.argv[2:]]
    result = globals()[sys.argv[1]](*arguments)
    Path("result.json").write_text(json.dumps(result))
