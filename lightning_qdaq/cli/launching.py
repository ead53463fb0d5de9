"""What ``qdaq run`` and ``qdaq demo`` have in common."""

from __future__ import annotations

import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_qdaq.analysis.display.summary import SHOWN_ROWS
from lightning_qdaq.analysis.failures import by_cause, headline
from lightning_qdaq.command.command import Command
from lightning_qdaq.console.messages import failed_trials
from lightning_qdaq.options import Options
from lightning_qdaq.sweep.execution import execute
from lightning_qdaq.sweep.planning.plan import Plan, make_plan
from lightning_qdaq.text import counted, printable, show_duration


def check_options(options: dict[str, Any], command: Command | None = None) -> Plan:
    """Check a sweep before its function is imported, which takes seconds."""
    return make_plan(Options(command or (lambda trial: None), **options))


def seen_from(shell: Path, out: Path) -> tuple[Path, str]:
    """The sweep's folder from the working directory ``shell``, and that as an argument."""
    folder = Path(os.path.abspath(out))
    if folder.is_relative_to(shell):
        folder = folder.relative_to(shell)
    return folder, shlex.quote(f"./{folder}" if str(folder).startswith("-") else str(folder))


def sweep_and_show(fn: Callable[..., Any] | Command, options: dict[str, Any], shell: Path) -> int:
    """Run a sweep, print its ranking, and return the exit status.

    ``shell`` is the working directory from which the paths that are printed must lead.
    """
    started = time.monotonic()
    plan = make_plan(Options(fn, **options))
    # A new folder's name is not in the file, nor on the command line.
    hint = "To resume, run the same command again" + ("." if plan.out else " with --out {out!r}.")
    results = execute(plan, resume_hint=hint, says_doubts=False).results
    failed = failed_trials(results)
    for group in by_cause(failed):
        text = f"{len(group)} of {counted(len(results), 'trial')} failed: {headline(group[0])}"
        print(printable(text), file=sys.stderr)
    assert results.out is not None
    folder, argument = seen_from(shell, results.out)
    table = results.summary().layout(SHOWN_ROWS, rest="qdaq status --all")
    print(f"\n{table.to_text()}\n")
    print(f"It took {show_duration(time.monotonic() - started)}.")
    print(printable(f"The results are in {folder}. For a page of charts: qdaq report {argument}"))
    return 1 if failed else 0
