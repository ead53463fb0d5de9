"""``qdaq reproduce``."""

from __future__ import annotations

import getpass
import math
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.outcomes import Origin, TrialResult
from lightning_qdaq.store import paths
from lightning_qdaq.store.folder import read_state
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.selection import select
from lightning_qdaq.store.state import SweepState
from lightning_qdaq.sweep.reproduction import Function, Reproduction
from lightning_qdaq.system.origin import installed_packages
from lightning_qdaq.text import printable

_MOST_LISTED = 5
_FOLLOW_SECONDS = 0.05


def execute(folder: Path, trial: str, current: bool, pdb: bool, out: Path | None) -> int:
    state = read_state(folder.resolve())
    record = _the_one(state, trial)
    if out is not None:
        out = out.resolve()
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ArgumentError(f"--out must be a new or an empty folder, and {out} is not.")
    before = state.result(record)
    adapt = partial(_as_hydra_job, state.folder(record))
    reproduction = Reproduction(state, record, current, pdb, _ask, adapt)
    variables = reproduction.changed_variables()

    shell = os.getcwd()
    with TemporaryDirectory(prefix="qdaq-") as name:
        scratch = Path(name).resolve()
        results = out or scratch / "out"
        try:
            with _following(results) if reproduction.writes_only_its_log else nullcontext():
                now = reproduction.run(scratch, results)
        finally:
            os.chdir(shell)

    is_equal = _are_equal(before, now)
    lines = [f"In the sweep: {_outcome(before)}", f"Now:          {_outcome(now)}"]
    lines.append("The scores are equal." if is_equal else "The scores differ.")
    differences = list(_differences(before.origin, now.origin, is_current=current))
    differences += [f"the variable {name} has another value" for name in variables]
    if before.attempts > 1:
        differences.append(f"the trial took {before.attempts} attempts, and this run one")
    lines += [f"Differs: {text}" for text in differences] or ["Nothing differs in its origin."]
    if out is not None:
        lines.append(f"Its files are in {now.dir}.")
    print("", *map(printable, lines), sep="\n")
    return 0 if is_equal else 1


def _the_one(state: SweepState, wanted: str) -> Record:
    found = select(state, [wanted])
    if len(found) > 1:
        listed = ", ".join(f"{r.trial.id} ({r.trial.name})" for r in found[:_MOST_LISTED])
        raise ArgumentError(
            printable(f"{len(found)} trials match {wanted!r}, such as {listed}. Name one.")
        )
    return found[0]


def _ask(what: str) -> str:
    prompt = printable(f"The folder does not keep the value of {what}. Enter it: ")
    if sys.stdin.isatty():
        return getpass.getpass(prompt)
    print(prompt, file=sys.stderr, flush=True)
    # Byte by byte, since what follows may be meant for a program's debugger.
    line = b"".join(iter(lambda: os.read(0, 1).strip(b"\n"), b""))
    if not line:
        raise ArgumentError(
            f"The value of {what} was masked. Run this in a terminal, or give each masked value "
            "as a line of standard input."
        )
    return os.fsdecode(line).removesuffix("\r")


def _as_hydra_job(original_folder: Path, function: Function) -> Function:
    if not type(function).__module__.startswith("lightning_qdaq.integrations.hydra"):
        return function
    from lightning_qdaq.integrations.hydra.reproducing import RepeatedJob

    return RepeatedJob(function, original_folder)


@contextmanager
def _following(out: Path) -> Iterator[None]:
    """Copy the log of the one trial in ``out`` to the terminal as it grows."""
    done = threading.Event()

    def follow() -> None:
        shown, is_last_round = 0, False
        while not is_last_round:
            is_last_round = done.wait(_FOLLOW_SECONDS)
            for log in out.glob(f"trials/*/{paths.LOG}"):
                with log.open("rb") as file:
                    file.seek(shown)
                    shown += sys.stdout.buffer.write(file.read())
                sys.stdout.flush()

    thread = threading.Thread(target=follow, name="qdaq log", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _outcome(trial: TrialResult) -> str:
    score = "no score" if trial.score is None else repr(trial.score)
    return score if trial.status == "completed" else f"{score} ({trial.status})"


def _are_equal(before: TrialResult, now: TrialResult) -> bool:
    if now.status != "completed" or before.status not in ("completed", "pruned"):
        return False
    if before.score is None or now.score is None:  # With no monitor, all its metrics stand in.
        return before.score is now.score and repr(before.metrics) == repr(now.metrics)
    return before.score == now.score or (math.isnan(before.score) and math.isnan(now.score))


def _differences(before: Origin, now: Origin, *, is_current: bool) -> Iterator[str]:
    if is_current:
        yield "the code is today's, which `qdaq diff` compares with the sweep's"
        if before.commit != now.commit:
            yield f"the commit was {before.commit}, and is {now.commit}"
    host = now.host or platform.node()
    if before.host not in (None, host):
        yield f"the host was {before.host}, and is {host}"
    if before.gpu != now.gpu:
        yield f"the device was {before.gpu or 'the CPU'}, and is {now.gpu or 'the CPU'}"
    if before.packages is not None:
        installed = {"python": platform.python_version(), **installed_packages()}
        for name in sorted(before.packages.keys() | installed.keys()):
            was, now_is = before.packages.get(name), installed.get(name)
            if was != now_is:
                yield f"{name} was {was or 'not installed'}, and is {now_is or 'not installed'}"
