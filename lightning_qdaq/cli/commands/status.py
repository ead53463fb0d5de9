"""``qdaq status``."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lightning_qdaq.analysis.display.records import to_json_rows
from lightning_qdaq.analysis.display.summary import SHOWN_ROWS
from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.analysis.failures import by_cause, headline
from lightning_qdaq.analysis.labels import count_statuses
from lightning_qdaq.analysis.loading import load_results
from lightning_qdaq.analysis.readings import score_name
from lightning_qdaq.analysis.results import SweepResults
from lightning_qdaq.analysis.values import ABSENT, parameter_columns, show_bytes, show_mean, varied
from lightning_qdaq.console.screens import Screen, Terminal
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.objective import ScoreRule
from lightning_qdaq.outcomes import Mode, TrialResult
from lightning_qdaq.store.exchange.jobs import job_folders
from lightning_qdaq.store.folder import read_state
from lightning_qdaq.store.ownership import has_launcher, launcher_of
from lightning_qdaq.system.files import size_of
from lightning_qdaq.text import counted, printable, show_duration, show_slot, show_value

_URGENCY = [
    "running",
    "failed",
    "timeout",
    "interrupted",
    "completed",
    "pruned",
    "cancelled",
    "pending",
]
_PLAIN_SECONDS = 15.0  # Between two views that cannot be redrawn.
_OTHER_LINES = 14  # The heading, and the tables' headers and notes.


@dataclass(frozen=True)
class _Live:
    """What only a running trial has."""

    pid: int | None = None
    job: str | None = None
    waits: str | None = None
    silent_seconds: float | None = None


def execute(
    folders: list[Path],
    as_json: bool,
    metric: list[str] | None,
    monitor: str | None,
    mode: Mode | None,
    score: ScoreRule | None,
    by: list[str] | None,
    table: list[str] | None,
    table_format: str | None,
    metric_mode: Mode | None,
    everything: bool,
    watch: bool,
) -> int:
    def show(limit: int | None) -> str:
        for folder in folders:
            if job_folders(folder) and not has_launcher(folder):
                from lightning_qdaq.backends.registry import review_jobs

                review_jobs(folder.resolve())
        results = load_results(*folders, monitor=monitor, mode=mode, score=score, by=by)
        if table is not None:
            form = "json" if as_json else table_format or "text"
            return _as_table(results, table, metric or [], metric_mode, form)
        if as_json:
            return _as_json(results, folders, shown)
        return _as_text(results, folders, shown, limit)

    if table is None and (table_format or metric_mode):
        raise ArgumentError("--format and --metric-mode go with --table.")
    shown = metric[0] if metric and len(metric) == 1 else metric
    limit = None if everything else SHOWN_ROWS
    screen = (Terminal if sys.stdout.isatty() and not as_json else Screen)(sys.stdout)
    try:
        while watch and _is_running(folders):
            began = time.monotonic()
            if screen.refresh:
                screen.draw(show(limit and min(limit, _rows_that_fit())).split("\n"))
            else:
                print(show(limit), end="\n" if as_json else "\n\n", flush=True)
            # A large sweep is read less often, so that watching it takes little of a core.
            pause = max(1 if screen.refresh else _PLAIN_SECONDS, 5 * (time.monotonic() - began))
            while time.monotonic() < began + pause and _is_running(folders):
                time.sleep(0.2)
    finally:
        screen.clear()
    print(show(limit))
    return 0


def _rows_that_fit() -> int:
    """Return the rows for each table, so that the trials do not push the ranking off the screen."""
    return max((shutil.get_terminal_size().lines - _OTHER_LINES) // 2, 2)


def _is_running(folders: Sequence[Path]) -> bool:
    return any(map(has_launcher, folders))


def _size(folders: Sequence[Path]) -> int:
    return size_of(folder.resolve() for folder in folders)


def _as_table(
    results: SweepResults, names: list[str], metrics: list[str], mode: Mode | None, form: str
) -> str:
    """Return the paper's table. The last of several ``names`` makes its columns."""
    names = names or list(results.by)
    if not names:
        raise ArgumentError(
            "This sweep has no groups, so name the table's parameters: --table method dataset."
        )
    if len(metrics) > 1:
        raise ArgumentError("--table shows one --metric.")
    rows, columns = (names[:-1], names[-1]) if len(names) > 1 else (names, None)
    table = results.table(rows, columns, metric=metrics[0] if metrics else None, mode=mode)
    if form == "json":
        cells = to_json_rows(table.records())
        return json.dumps({"metric": table.metric, "cells": cells, "notes": table.notes})
    if form == "csv":
        return str(table.to_csv()).rstrip()
    if form == "latex":
        return table.to_latex()
    return table.to_markdown() if form == "markdown" else str(table)


def _as_json(results: SweepResults, folders: Sequence[Path], metric: str | list[str] | None) -> str:
    data, live = results.to_dict(metric), _live(results, folders)
    for trial in (*data["trials"], *(data["confirmation"] or {}).get("trials", ())):
        trial |= asdict(live.get(trial["id"], _Live()))
    return json.dumps(data | {"bytes": _size(folders)}, allow_nan=False)


def _as_text(
    results: SweepResults,
    folders: Sequence[Path],
    metric: str | list[str] | None,
    limit: int | None,
) -> str:
    ranking = results.summary(metric).layout(limit, rest="--all")
    trials = [*results, *results.confirmation]
    head = [f"{', '.join(map(str, folders))}: {count_statuses(trials) or 'no trials'}"]
    head += [f"The sweep is {c.activity}, as {c}." for c in map(launcher_of, folders) if c]
    head.append(f"On disk: {show_bytes(_size(folders))}")
    parts = ["\n".join(map(printable, [*head[:1], *ranking.lead, *head[1:]]))]
    if results:
        parts.append(_trial_table(results, trials, _live(results, folders), limit).to_text())
        parts += map(_failure, by_cause([*results.failed, *results.confirmation.failed])[:limit])
        parts.append(replace(ranking, lead=()).to_text())
    return "\n\n".join(parts)


def _live(results: SweepResults, folders: Sequence[Path]) -> dict[str, _Live]:
    if not any(trial.status == "running" for trial in (*results, *results.confirmation)):
        return {}
    live = {}
    for state in map(read_state, folders):
        for record in state.records.values():
            if record.status != "running":
                continue
            attempt = record.attempts[-1]
            heard = attempt.start  # A report and a training step touch the log, as output does.
            with suppress(OSError):
                heard = max(heard, os.path.getmtime(state.log(record) or ""))
            place = asdict(attempt.place) if attempt.place else {}
            silence = None if place.get("waits") else max(time.time() - heard, 0)
            live[record.trial.id] = _Live(**place, silent_seconds=silence)
    return live


def _trial_table(
    results: SweepResults, shown: list[TrialResult], live: dict[str, _Live], limit: int | None
) -> Table:
    notes = []
    if limit is not None and len(shown) > limit:
        notes = [f"{limit} of {len(shown):,} trials, running and failed first; --all lists all."]
        shown = sorted(shown, key=lambda trial: _URGENCY.index(trial.status))[:limit]
    states = [live.get(trial.id, _Live()) for trial in shown]
    left = [
        ("id", [trial.id for trial in shown]),
        *varied(parameter_columns([trial.params for trial in shown])).items(),
        ("seed", [str(trial.seed) for trial in shown]),
        ("status", [trial.status + " (stale)" * trial.stale for trial in shown]),
        ("slot", [show_slot(trial.slot) if trial.slot else ABSENT for trial in shown]),
    ]
    right = [
        ("epoch", [show_value((t.history or [{}])[-1].get("epoch", ABSENT)) for t in shown]),
        (
            score_name(results, results.monitor),
            [ABSENT if trial.score is None else show_mean(trial.score) for trial in shown],
        ),
        ("time", [show_duration(trial.seconds) if trial.attempts else ABSENT for trial in shown]),
    ]
    optional: dict[str, list[object]] = {
        "memory": [trial.peak_memory and show_bytes(trial.peak_memory) for trial in shown],
        "pid": [state.pid for state in states],
        "job": [state.job for state in states],
        "silent": [
            s.silent_seconds is not None and show_duration(s.silent_seconds) for s in states
        ],
        "waits for": [state.waits for state in states],
    }
    right += [
        (name, [str(c or ABSENT) for c in cells]) for name, cells in optional.items() if any(cells)
    ]
    headers, columns = zip(*left, *right, strict=True)
    return Table(headers, list(zip(*columns, strict=True)), range(len(left), len(headers)), notes)


def _failure(group: list[TrialResult]) -> str:
    first = group[0]
    lines = [f"{counted(len(group), 'trial')} failed: {headline(first)}"]
    if first.log is not None:
        lines.append(f"  The log of {first.name}: {first.log}")
    return "\n".join(map(printable, lines))
