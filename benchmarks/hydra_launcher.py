"""``hydra/launcher=qdaq`` beside Hydra's joblib launcher, and its cost to other Hydra programs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import Figure, interleaved

_ROOT = str(Path(__file__).parents[1])
_LAUNCHERS = {
    "ours": ["hydra/launcher=qdaq", "hydra.launcher.devices=[cpu,cpu]"],
    "joblib": ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"],
}
_APP = """
from pathlib import Path

import hydra

from benchmarks.workload import fit


@hydra.main(version_base="1.3")
def main(cfg):
    loss = fit(cfg.lr)
    Path(f"loss-{cfg.lr}").write_text(repr(loss))
    return loss


if __name__ == "__main__":
    main()
"""
# Hydra times each plugin as it looks for them, which no noise of a whole process blurs.
_OTHER_APP = """
import json

import hydra
from hydra.core.plugins import Plugins


@hydra.main(version_base="1.3")
def main(cfg):
    print(json.dumps(Plugins.instance().get_stats().modules_import_time))


main()
"""


def run(jobs: int = 24, rounds: int = 3) -> list[Figure]:
    return [whole_multirun(jobs, rounds), other_program(rounds)]


def whole_multirun(jobs: int, rounds: int) -> Figure:
    """Times whole processes, and insists that all of them compute the same losses."""
    rates = ",".join(f"{0.001 * (n + 1):.3f}" for n in range(jobs))
    losses: list[dict[str, str]] = []

    def timed(launcher: list[str]) -> float:
        with TemporaryDirectory() as folder:
            seconds, _ = _run(folder, _APP, "--multirun", *launcher, f"+lr={rates}")
            losses.append({path.name: path.read_text() for path in Path(folder).glob("loss-*")})
        if len(losses[-1]) != jobs or losses[-1] != losses[0]:
            raise RuntimeError(f"{launcher} has not done the same work: {losses[-1]}, {losses[0]}")
        return seconds

    seconds = interleaved({name: partial(timed, each) for name, each in _LAUNCHERS.items()}, rounds)
    work = f"{jobs} Hydra jobs of 100 steps on 2 slots"
    return Figure(
        work, "s", seconds["ours"], "Hydra's joblib launcher", seconds["joblib"], at_most=0.8
    )


def other_program(rounds: int) -> Figure:
    def once() -> tuple[float, float]:
        with TemporaryDirectory() as folder:
            seconds, output = _run(folder, _OTHER_APP)
        return json.loads(output)["hydra_plugins.qdaq_launcher"], seconds

    parts = {"ours": lambda: 1000 * once()[0], "all": lambda: 1000 * once()[1]}
    ours, whole = interleaved(parts, rounds).values()
    work = "Our plugin, in a Hydra program that does not use it"
    return Figure(work, "ms", ours, "that whole program, which does nothing", whole, at_most=0.02)


def _run(folder: str, program: str, *arguments: str) -> tuple[float, str]:
    Path(folder, "app.py").write_text(program)
    command, env = [sys.executable, "app.py", *arguments], {**os.environ, "PYTHONPATH": _ROOT}
    started = time.perf_counter()
    ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(f"{arguments} failed:\n{ended.stderr[-4000:]}")
    return time.perf_counter() - started, ended.stdout
