"""What the launcher says beside the live view."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_qdaq.analysis.labels import count_statuses
from lightning_qdaq.analysis.results import SweepResults
from lightning_qdaq.analysis.values import show_bytes
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.devices.unmanaged import unmanaged_notice
from lightning_qdaq.options import Options
from lightning_qdaq.outcomes import TrialResult
from lightning_qdaq.runtime.messages import Rules
from lightning_qdaq.text import counted, printable, show_slot

SAME_CALL = "To resume, run the same call again with out={out!r}."


@dataclass(frozen=True)
class Opening:
    """How many trials a call will run, keeps, and starts afresh in the folder ``out``."""

    remaining: int
    kept: int
    restarted: int
    out: Path | None

    def lines(self, options: Options, slots: Sequence[Slot], rules: Rules) -> Iterator[str]:
        alike = Counter(show_slot(slot.devices) for slot in slots)
        listed = "; ".join(name if n == 1 else f"{n} x {name}" for name, n in alike.items())
        if isinstance(options.devices, str) and options.devices == "auto":
            lack = "no GPU is visible, so " if slots[0].entry == "cpu" else ""
            yield f"devices='auto': {lack}the slots are {listed}."
        unmanaged = unmanaged_notice() if slots[0].entry == "cpu" else None
        if unmanaged:
            yield unmanaged
        if self.kept:
            kept = counted(self.kept, "trial")
            yield f"Keeping {kept} already completed or pruned in {self.out}."
        if self.restarted:
            yield f"The code has changed: starting {counted(self.restarted, 'trial')} afresh."
        if options.progress and self.remaining:
            where = f" Folder: {self.out}" if self.out else ""
            what, each = counted(self.remaining, rules.role.noun), counted(rules.threads, "thread")
            bound = "up to " if options.race or options.prune else ""
            yield f"Running {bound}{what} on {listed}, {each} each.{where}"


def closing(results: SweepResults) -> str:
    return f"Finished: {count_statuses(results)}."


def broken_off(how: str, results: SweepResults, hint: str) -> str:
    state = f"{how}: {count_statuses(results) or 'no trial had started'}."
    return f"{state} {hint.format(out=str(results.out))}".rstrip()


def failed_trials(results: SweepResults) -> list[TrialResult]:
    return [*results.failed, *results.confirmation.failed]


def failures(results: SweepResults) -> str:
    first, *_ = failed = failed_trials(results)
    log = f"\nLog: {first.log}" if first.log else ""
    trials = counted(len(results) + len(results.confirmation), "trial")
    text = f"{len(failed)} of {trials} failed. The first is {first.name}:"
    return printable(f"{text}\n{first.error}{log}", keep="\n\t")


def oversubscribed(threads: int, share: int) -> str:
    return (
        f"Every trial runs with {threads} threads, as in this folder's earlier calls, but its "
        f"share of the cores is now {share}, so they slow each other down. Pass threads={share}, "
        "which can change the last digits of results, or another out."
    )


def freed(count: int, size: int, *, dry_run: bool = False) -> str:
    verb = "Would delete" if dry_run else "Deleted"
    return f"{verb} {counted(count, 'checkpoint')}, which frees {show_bytes(size)}."
