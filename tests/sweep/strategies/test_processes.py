"""Races of real trials."""

import subprocess
import sys

import pytest

from tests.sweeping import TERMINAL, sweep, train


def test_a_trainer_is_pruned_and_a_later_call_takes_it_to_its_end():
    def fn(trial):
        return train(trial, max_epochs=4)

    grid = {"lr": [0.2, 0.15, 0.0, 0.1, 0.05]}  # The order of prune has the third of them last.
    options = {"monitor": "val_loss", "mode": "min", "devices": ["cpu"]}
    raced = sweep(fn, grid, prune=True, **options)
    (pruned,) = (trial for trial in raced if trial.params["lr"] == 0)
    assert (pruned.status, len(pruned.history)) == ("pruned", 2)
    assert "which ended 1 trial early." in TERMINAL.read_text()

    (resumed,) = (trial for trial in sweep(fn, grid, **options) if trial.id == pruned.id)
    epochs = [entry["epoch"] for entry in resumed.history if "val_loss" in entry]
    assert (resumed.status, resumed.attempts, epochs) == ("completed", 2, [0, 1, 2, 3])


_AFTER_SCIPY = """
import os, sys
import lightning_qdaq.sweep.strategies
from lightning_qdaq.analysis.statistics.inference import t_quantile

assert "scipy" not in sys.modules
t_quantile(2, 0.01)  # A race that resumes gets here before its template exists.
assert "scipy" in sys.modules
if os.fork() == 0:
    os._exit(0)
assert len(os.listdir("/proc/self/task")) == 1, "a thread outlasts a fork, so none would be used"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere there is no template.")
def test_scipy_comes_late_and_leaves_the_launcher_fit_to_be_forked(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    assert subprocess.run([sys.executable, "-c", _AFTER_SCIPY]).returncode == 0
