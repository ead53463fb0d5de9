"""Hydra's launcher with SLURM jobs."""

from pathlib import Path

import pytest

from lightning_qdaq import load_results
from tests.backends.programs import becomes
from tests.backends.slurm.jobs import kill
from tests.integrations.multirun import multirun, start
from tests.processes import wait_until

pytest.importorskip("hydra")


def test_a_changed_job_gets_nothing_from_the_job_of_a_killed_launcher(slurm):
    Path("app.py").write_text(
        """
import os, time, hydra

@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    open(f"runs-{cfg.x}", "w").close()
    while cfg.factor == 1 and not os.path.exists(f"go-{cfg.x}"):
        time.sleep(0.1)
    return cfg.x * cfg.factor

main()
"""
    )
    Path("config.yaml").write_text("{x: 0, factor: 1}")
    options = {"backend": "slurm", "slurm": "{time:10}", "devices": "[cpu]"}
    call = start("x=1", **options)
    wait_until(Path("runs-1").exists)
    kill(call)
    Path("go-1").touch()
    becomes("completed")

    Path("config.yaml").write_text("{x: 0, factor: 100}")
    multirun("x=1", **options)
    assert [(trial.score, trial.attempts) for trial in load_results("out")] == [(100, 1)]
    assert not slurm.queue()
