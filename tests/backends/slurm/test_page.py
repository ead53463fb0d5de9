"""The manual's job script, and a real time limit."""

import os
import sys
from pathlib import Path

from lightning_qdaq import load_results
from tests.backends.programs import finish, started
from tests.backends.slurm.jobs import job_of, submit
from tests.pages import ROOT, blocks
from tests.processes import wait_until
from tests.sweeping import TERMINAL


def test_the_script_and_the_backend_both_go_on_after_the_time_limit(slurm):
    """Both at once, as SLURM looks at the clock only twice a minute."""
    (script,) = blocks(ROOT / "docs/clusters.md", "sh")
    Path("job.sh").write_text(script)
    Path("trial.sh").write_text("echo $2 >>runs-$1; until [ -e go ]; do sleep 0.1; done")
    Path("sweep.yaml").write_text("command: sh trial.sh {n} {attempt}\ngrid: {n: [9]}\nout: whole")
    Path("qdaq").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m lightning_qdaq "$@"')
    Path("qdaq").chmod(0o755)
    path = f"--export=ALL,PATH={Path.cwd()}:{os.environ['PATH']}"
    call = submit(slurm={"time": 10})
    whole = slurm.run("sbatch", "--parsable", "--cpus-per-task=2", path, "job.sh")
    started(0, 9)

    slurm.run("scontrol", "update", f"JobId={job_of(0)}", "EndTime=now")
    slurm.run("scontrol", "update", f"JobId={whole}", "EndTime=now+100")
    started(0, attempt=2)
    started(9, attempt=2)
    slurm.run("scontrol", "requeue", whole)  # As pre-emption would.
    started(9, attempt=3)
    assert finish(call) == [("completed", 2)]
    assert "reached its time limit" in TERMINAL.read_text()
    wait_until(lambda: not slurm.queue())
    (trial,) = load_results("whole")
    assert [span.status for span in trial.spans] == ["interrupted", "interrupted", "completed"]
    assert Path(f"slurm-{whole}.out").read_text().count("Interrupted") == 2
