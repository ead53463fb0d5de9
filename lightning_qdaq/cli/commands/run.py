"""``qdaq run``."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

from lightning_qdaq.analysis.display.summary import SHOWN_ROWS
from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.cli.detaching import detach
from lightning_qdaq.cli.launching import check_options, seen_from, sweep_and_show
from lightning_qdaq.cli.placement import placement
from lightning_qdaq.cli.sweep_file import read_sweep_file
from lightning_qdaq.cli.target import Target
from lightning_qdaq.command.command import Command
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.options import Options
from lightning_qdaq.store.folder import create_folder
from lightning_qdaq.sweep.planning.plan import Plan, make_plan
from lightning_qdaq.sweep.versions.preview import has_sweep, preview
from lightning_qdaq.text import counted, printable


def execute(
    file: Path,
    dry_run: bool,
    detached: bool,
    everything: bool,
    out: Path | None,
    devices: str | None,
) -> int:
    sweep = read_sweep_file(file)
    work, options = sweep.work, sweep.options | placement(out, devices)
    shell = Path.cwd()
    os.chdir(file.parent)
    try:
        plan = check_options(options, work if isinstance(work, Command) else None)
        if isinstance(work, Target):
            work.check()
        if dry_run:
            if isinstance(work, Target) and has_sweep(plan):  # Its code decides what is kept.
                plan = make_plan(Options(work.load(), **options))
            print(_describe(work, plan, options, None if everything else SHOWN_ROWS))
            return 0
        if detached:
            options["out"] = root = create_folder(plan.out)
            status = detach(root, seen_from(shell, root)[1])
            if status is not None:
                return status
        fn = work.load() if isinstance(work, Target) else work
        return sweep_and_show(fn, options, shell)
    except ArgumentError as error:
        raise ArgumentError(f"{file}: {error}") from None
    finally:
        os.chdir(shell)


def _describe(
    work: Target | Command, plan: Plan, options: dict[str, Any], limit: int | None
) -> str:
    coming = preview(plan)
    shown = coming.trials[:limit]
    if isinstance(work, Command):
        headers = ["id", "command"]
        later: dict[str, Any] = {"dir": Path("DIR"), "attempt": 1, "checkpoint": None}
        rows = [
            [t.id, shlex.join(work.arguments(t.params, seed=t.seed, id=t.id, **later))]
            for t in shown
        ]
    else:
        # Reprs, because a dry run is where one sees whether 1e-3 was read as a number.
        names = list(dict.fromkeys(name for trial in shown for name in trial.params))
        headers = ["id", *names, "seed"]
        rows = [
            [t.id, *(repr(t.params[n]) if n in t.params else "-" for n in names), str(t.seed)]
            for t in shown
        ]
    notes = []
    if len(shown) < len(coming.trials):
        notes.append(f"The first {len(shown)} trials; --all lists every one.")
    slots = plan.backend.describe()
    what = f" of {work}" if isinstance(work, Target) else ""
    where = options.get("out") or "a new folder under runs/"
    chosen = plan.options
    most = "at most " if chosen.search or chosen.race or chosen.prune or chosen.confirm else ""
    parts = [Table(headers, rows, notes=notes).to_text()] if rows else []
    if search := chosen.search:
        drawn = printable(", ".join(search.names))
        parts.append(f"The search proposes {counted(search.n_trials, 'configuration')} of {drawn}.")
    if coming.notice:
        parts.append(coming.notice)
    if coming.kept:
        parts.append(f"Would keep {counted(coming.kept, 'trial')} that the folder holds.")
    summary = f"Would run {most}{counted(coming.most, 'trial')}{what} on {slots}, into {where}"
    return "\n\n".join([*parts, printable(summary)])
