"""The cost of a study per trial, with 100 groups beside 10.

The trials are played and start no process. So all that is timed is what groups could slow down: the
plan, the races, the journal, the ranking and the table.
"""

from __future__ import annotations

import os
import random
import time
from collections.abc import Generator
from functools import partial
from tempfile import TemporaryDirectory

from benchmarks.measure import Figure, interleaved
from lightning_qdaq.store.events import Outcome
from tests.sweep.fakes import Attempt, FakeRunner, simulate

_CONFIGURATIONS = 20
_DATA_SETS = 5


def run(rounds: int = 3) -> list[Figure]:
    _milliseconds_per_trial(_DATA_SETS)  # Imports SciPy.
    contenders = {str(groups): partial(_milliseconds_per_trial, groups) for groups in (100, 10)}
    many, few = interleaved(contenders, rounds).values()
    work = f"A trial of a study with 100 groups of {_CONFIGURATIONS} configurations"
    return [Figure(work, "ms", many, "10 groups", few, at_most=1.3)]


def _milliseconds_per_trial(groups: int) -> float:
    grid = {
        "method": range(groups // _DATA_SETS),
        "data": range(_DATA_SETS),
        "x": range(_CONFIGURATIONS),
    }
    runner = FakeRunner(_play, ["cpu"] * 4)
    home = os.getcwd()
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            began = time.process_time()
            results = simulate(
                runner, grid, by=["method", "data"], seeds=range(5), race=True, confirm=2
            )
            str(results.summary())
            results.table("method", "data").to_latex()
            seconds = time.process_time() - began
        finally:
            os.chdir(home)
    return 1000 * seconds / len(runner.attempts)


def _play(attempt: Attempt) -> Generator[None, None, Outcome]:
    yield
    noise = random.Random(f"{attempt.params} {attempt.seed}").gauss(0, 0.5)
    return Outcome("completed", attempt.params["x"] + noise)
