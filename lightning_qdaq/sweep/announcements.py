"""What the launcher says beside the live view."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from lightning_qdaq.reports.summary import count_statuses
from lightning_qdaq.sweep.plan import Plan
from lightning_qdaq.sweep.results import SweepResults
from lightning_qdaq.sweep.supply import Supply
from lightning_qdaq.text import counted, printable, show_slot


def opening(plan: Plan, supply: Supply, threads: int, out: Path | None) -> Iterator[str]:
    alike = Counter(show_slot(slot.devices) for slot in plan.slots)
    slots = "; ".join(name if n == 1 else f"{n} x {name}" for name, n in alike.items())
    if isinstance(plan.options.devices, str) and plan.options.devices == "auto":
        lack = "no GPU is visible, so " if plan.slots[0].entry == "cpu" else ""
        yield f"devices='auto': {lack}the slots are {slots}."
    if supply.kept:
        yield f"Keeping {counted(supply.kept, 'trial')} already completed or pruned in {out}."
    if supply.restarted:
        yield f"The code has changed: starting {counted(supply.restarted, 'trial')} afresh."
    if plan.options.progress and supply.remaining:
        where = f" Folder: {out}" if out else ""
        each = counted(threads, "thread")
        yield f"Running {counted(supply.remaining, plan.style)} on {slots}, {each} each.{where}"


def closing(results: SweepResults) -> str:
    return f"Finished: {count_statuses(results)}."


def interruption(plan: Plan, results: SweepResults) -> str:
    state = f"Interrupted: {count_statuses(results) or 'no trial had started'}."
    if plan.style != "trial":
        return state
    return f"{state} To resume, run the same call again with out={str(results.out)!r}."


def warn(text: str) -> None:
    """Warn at the user's line that started the sweep."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    is_ours = (f.f_globals.get("__name__", "").startswith("lightning_qdaq.") for f in frames)
    warnings.warn(text, stacklevel=1 + len(list(takewhile(bool, is_ours))))


def failures(results: SweepResults) -> str:
    first, failed = results.failed[0], len(results.failed)
    log = f"\nLog: {first.log}" if first.log else ""
    text = f"{failed} of {counted(len(results), 'trial')} failed. The first is {first.name}:"
    return printable(f"{text}\n{first.error}{log}", keep="\n\t")
