"""A real script with no ``__main__`` guard: its trials are alike, however they start."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_qdaq import run_sweep
from tests.processes import in_process, strays
from tests.sweeping import sweep

pytestmark = pytest.mark.slow

SCRIPT = """
import json, logging, multiprocessing, os, random, sys
import numpy as np, torch
import settings
from lightning_qdaq import run_sweep

print("the script runs")
logging.basicConfig(level=logging.DEBUG, filename="caller.log")
multiprocessing.set_start_method("spawn")
torch.set_float32_matmul_precision("medium")
torch.set_default_dtype(torch.float64)
torch.use_deterministic_algorithms(True, warn_only=True)
settings.WIDTH = 8
if sys.argv[1] == "threads":
    import threading
    threading.Thread(target=threading.Event().wait, name="prefetch", daemon=True).start()

class Layer(torch.nn.ReLU):
    pass

visits = []

def fn(trial):
    visits.append(1)
    with open("settings.link", "w") as file:  # It stands for an editor, unheard by the overlay.
        file.write("raise SystemExit('edited during the sweep')")
    if trial.params["fails"]:
        raise KeyError("in the script")
    torch.save(Layer(), trial.dir / "layer.pt")
    return {
        "visits": len(visits),
        "width": settings.WIDTH,
        "draws": [random.random(), np.random.rand(), torch.rand(()).item()],
        "sum": (torch.ones(2**20) * 2).sum(),
        "threads": torch.get_num_threads(),
        "matmul": torch.get_float32_matmul_precision(),
        "dtype": str(torch.get_default_dtype()),
        "determinism": torch.get_deterministic_debug_mode(),
        "start_method": multiprocessing.get_start_method(allow_none=True),
        "handlers": len(logging.root.handlers),
        "cwd": os.getcwd(),
        "argv": sys.argv,
        "forked_from_caller": sys.orig_argv[1] == "main.py",
    }

results = run_sweep(
    fn, {"fails": [True, False]}, seeds=[3], devices=["cpu"], threads=2, on_failure="continue"
)
print(json.dumps([results[0].error, results[1].metrics]))
"""


@pytest.mark.parametrize(
    ("method", "caller"), [("auto", "clean"), ("auto", "threads"), ("spawn", "clean")]
)
def test_a_trial_has_the_callers_settings_and_nothing_of_other_trials(method, caller):
    Path("main.py").write_text(SCRIPT)
    Path("settings.py").write_text("WIDTH = 1\n")
    os.link("settings.py", "settings.link")
    os.environ["QDAQ_START_METHOD"] = method
    command = [sys.executable, "main.py", caller]
    run = subprocess.run(command, text=True, capture_output=True, check=True)
    first_line, last_line = run.stdout.splitlines()
    error, seen = json.loads(last_line)

    generator = torch.Generator().manual_seed(3)
    assert first_line == "the script runs"
    causes = {"threads": ["the thread 'prefetch' is running here"], "clean": []}[caller]
    causes += ["QDAQ_START_METHOD is spawn"] * (method == "spawn")
    assert re.findall("cannot inherit this process, because (.*?)[.]", run.stderr) == causes
    assert 'main.py", line 28, in fn\n    raise KeyError("in the script")' in error
    assert seen == {
        "visits": 1,
        "width": 8,
        "draws": [
            random.Random(3).random(),
            np.random.RandomState(3).rand(),
            torch.rand((), dtype=torch.float64, generator=generator).item(),
        ],
        "sum": 2**21,
        "threads": 2,
        "matmul": "medium",
        "dtype": "torch.float64",
        "determinism": 1,
        "start_method": "spawn",
        "handlers": 1,
        "cwd": os.getcwd(),
        "argv": ["main.py", caller],
        "forked_from_caller": (method, caller) == ("auto", "clean"),
    }
    assert not strays()


def test_the_launcher_imports_no_torch_and_a_module_may_sweep_as_it_is_imported():
    Path("experiment.py").write_text(
        "from lightning_qdaq import run_sweep\n"
        "def fn(trial): return 7\n"
        "results = run_sweep(fn, devices='cpu')\n"
    )
    program = "import sys, experiment; print(experiment.results[0].score, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "7.0 False\n"


def test_an_unknown_start_method_is_refused():
    os.environ["QDAQ_START_METHOD"] = "fork"
    with pytest.raises(ValueError, match="QDAQ_START_METHOD must be"):
        sweep(print)


@pytest.mark.gpu
def test_a_sweep_works_after_the_caller_has_used_cuda():
    def main():
        torch.ones(1, device="cuda")
        return run_sweep(lambda trial: torch.ones(3, device=trial.device).sum(), devices=[0])

    assert in_process(main)[0].score == 3
