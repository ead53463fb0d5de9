"""What the frozen copy of a project costs: at a call's start, on disk, and in each trial."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import Figure, interleaved
from lightning_qdaq import Command
from lightning_qdaq.code.watching import FrozenCode, ProgramWatch
from lightning_qdaq.options import Options
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.sweep.execution import begin_call
from lightning_qdaq.sweep.planning.plan import make_plan
from lightning_qdaq.sweep.versions.freezing import CallCode
from lightning_qdaq.system.files import size_of

SOURCE_FILES, DATA_FILES, IMPORTED = 2_000, 100_000, 50
_FUNCTION = '''
def layer_{n}(weights, batch, key="train"):
    """Return the mean of the batch under these weights."""
    scaled = [weight * value for weight, value in zip(weights, batch[key])]
    return sum(scaled) / max(len(scaled), {n})
'''


def run() -> list[Figure]:
    shell = os.getcwd()
    with TemporaryDirectory() as name:
        os.chmod(name, 0o755)  # Files that others may read are searched for tokens.
        os.chdir(name)
        try:
            _write_project()
            return _measure()
        finally:
            os.chdir(shell)


def _write_project() -> None:
    body = "".join(_FUNCTION.format(n=n) for n in range(20))
    for n in range(SOURCE_FILES):
        package = Path(f"package_{n // 50}")
        package.mkdir(exist_ok=True)
        (package / f"module_{n}.py").write_text(f"NUMBER = {n}\n{body}")
    for n in range(DATA_FILES):
        folder = Path(f"images/{n // 1000}")
        if n % 1000 == 0:
            folder.mkdir(parents=True)
        (folder / f"{n}.png").touch()
    imports = "".join(f"import package_0.module_{n}\n" for n in range(IMPORTED))
    Path("train.py").write_text(f"import lightning\n{imports}")


def _measure() -> list[Figure]:
    first_seconds, code = _start_call()
    first_size = size_of([Path("out/.code")])
    Path("package_9/module_450.py").write_text("NUMBER = 0\n")
    second_seconds, code = _start_call()
    added = size_of([Path("out/.code")]) - first_size
    starts = interleaved({"frozen": _starter(code), "live": _starter(None)}, rounds=7)
    project = f"{SOURCE_FILES:,} source and {DATA_FILES:,} data files"
    return [
        Figure(f"Freezing {project}", "s", first_seconds, "one second", 1, at_most=1),
        Figure("The same after one edit", "s", second_seconds, "one second", 1, at_most=1),
        Figure(
            "Bytes that the second call adds", "B", added, "the first", first_size, at_most=0.01
        ),
        Figure(
            "A program's start", "s", starts["frozen"], "unfrozen", starts["live"], at_most=1.02
        ),
    ]


def _start_call() -> tuple[float, FrozenCode]:
    plan = make_plan(Options(Command("python train.py"), devices=["cpu"], out="out"))
    with closing(SweepFolder(Path("out"))) as folder:
        began = time.perf_counter()
        code = CallCode(plan)
        begin_call(plan, folder, code.freeze(folder))
        return time.perf_counter() - began, code.for_trials()


def _starter(code: FrozenCode | None) -> Callable[[], float]:
    arguments, env = [sys.executable, "train.py"], dict(os.environ)
    if code:
        scratch = Path("out/scratch").absolute()
        scratch.mkdir()
        env |= ProgramWatch(code, scratch / "trial", scratch, arguments, print).environment(env)

    def start() -> float:
        began = time.perf_counter()
        subprocess.run(arguments, env=env, check=True)
        return time.perf_counter() - began

    start()  # It fills the cache of bytecode.
    return start
