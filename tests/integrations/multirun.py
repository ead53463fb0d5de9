"""Run the Hydra program ``app.py`` under our launcher."""

import json
import os
import runpy
import sys
from pathlib import Path

from tests.processes import Call
from tests.sweeping import TERMINAL

# Stands for Optuna's and its kin: it launches batches, and acts on what they return.
SWEEPER = """
import json
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

class Listed(Sweeper):
    def __init__(self, direction):
        pass

    def setup(self, **given):
        self.launcher = Plugins.instance().instantiate_launcher(**given)

    def sweep(self, arguments):
        told = []
        for batch in json.loads(Path("batches.json").read_text()):
            for job in self.launcher.launch([line.split() for line in batch], len(told)):
                try:
                    told.append(repr(job.return_value))
                except Exception as error:
                    told.append(f"raised {type(error).__name__}: {error}")
            Path("told.json").write_text(json.dumps(told))

node = {"_target_": f"{__name__}.Listed", "direction": "minimize"}
ConfigStore.instance().store("listed", node, "hydra/sweeper")
"""


def run_script(*words):
    """Returns the exit status."""
    sys.argv = list(words)
    sys.path.insert(0, os.getcwd())
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as exit:
        return exit.code
    return 0


def start(*overrides, batches=None, **options):
    if batches:
        Path("hydra_plugins").mkdir(exist_ok=True)
        Path("hydra_plugins/listed.py").write_text(SWEEPER)
        Path("batches.json").write_text(json.dumps(batches))
        overrides = (*overrides, "hydra/sweeper=listed")
    options = {"devices": "[cpu]", "threads": 1, **options}
    words = ["app.py", "-m", "hydra/launcher=qdaq", "hydra.sweep.dir=out", *overrides]
    words += [f"++hydra.launcher.{name}={value}" for name, value in options.items()]
    TERMINAL.unlink(missing_ok=True)
    return Call(run_script, *words, output=TERMINAL)


def multirun(*overrides, status=0, **options):
    assert start(*overrides, **options).result() == status, TERMINAL.read_text()
    return TERMINAL.read_text()
