"""Run a script as Python would, but in a process that has already imported Lightning."""

import os
import pickle
import sys
import textwrap
from pathlib import Path
from types import ModuleType, SimpleNamespace

from lightning_qdaq import run_sweep
from lightning_qdaq.snapshot.task import Task
from tests.processes import Call

TRIAL = SimpleNamespace(params={})


def plainly(function):
    function(TRIAL)


def in_a_trial(function):
    run_sweep(function, devices=["cpu"], threads=1, out="out", progress=False)


def by_snapshot(function):
    """Leaves the snapshot for ``run_script`` to load in another process."""
    Path("snapshot.pickle").write_bytes(pickle.dumps(Task(function)))


def run_script(files, run, folder="."):
    """Run ``files["main.py"]`` in ``folder``, and return the values that it has passed to ``show``.

    The script calls ``run(function)``. Its output goes to ``terminal.txt`` in the folder.
    """
    folder = Path(folder).absolute()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    (folder / "shown.txt").touch()
    Call(_execute, folder, run, output=folder / "terminal.txt").result()
    if (folder / "snapshot.pickle").exists():
        Call(_load, folder, output=folder / "terminal.txt").result()
    return (folder / "shown.txt").read_text().splitlines()


def show(*values):
    with open("shown.txt", "a") as file:
        print(*map(repr, values), sep="\n", file=file)


def _enter(folder):
    os.chdir(folder)
    sys.path.insert(0, str(folder))


def _execute(folder, run):
    _enter(folder)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=str(folder / "main.py"), run=run, show=show)
    exec(compile((folder / "main.py").read_text(), main.__file__, "exec"), vars(main))


def _load(folder):
    _enter(folder)
    pickle.loads(Path("snapshot.pickle").read_bytes()).load().function(TRIAL)
