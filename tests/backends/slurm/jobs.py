"""Sweeps on the ``slurm`` fixture."""

import json
import os
import signal
import sys

from lightning_qdaq import run_sweep
from tests.backends.programs import HELD, qdaq
from tests.processes import Call, wait_until
from tests.sweeping import TERMINAL


def submit(fn=HELD, ns=(0,), *, python=None, **options):
    """Start a sweep over ``n`` with a job for each trial. It polls often, to be quick."""

    def main():
        from lightning_qdaq.backends.slurm import polling

        polling.LONGEST_PAUSE = 1
        sys.executable = str(python or sys.executable)
        defaults = {"backend": "slurm", "devices": ["cpu"] * len(ns), "out": "out"}
        return run_sweep(fn, {"n": list(ns)}, **defaults | options)

    return Call(main, output=TERMINAL)


def kill(call, number=signal.SIGKILL):
    os.kill(call.process.pid, number)
    call.process.join()


def status():
    return json.loads(qdaq("status", "out", "--json"))["trials"]


def job_of(n):
    return wait_until(lambda: status()[n]["job"])


def said(text):
    wait_until(lambda: text in TERMINAL.read_text())
