"""Apply ``on_change``."""

from __future__ import annotations

from dataclasses import replace

from lightning_qdaq.errors import FolderError
from lightning_qdaq.sweep.announcements import warn
from lightning_qdaq.sweep.code import Fingerprint, changed_files, command_prints
from lightning_qdaq.sweep.folder import SweepFolder
from lightning_qdaq.sweep.ledger import Ledger
from lightning_qdaq.text import counted, printable
from lightning_qdaq.worker.command import Command


def heed_earlier_code(ledger: Ledger, code: Fingerprint, on_change: str) -> None:
    """A trial that has left neither a result nor a checkpoint has nothing to be mixed with."""
    lasting = [r for r in ledger.records.values() if r.is_kept or ledger.last_checkpoint(r)]
    stale = [files for record in lasting if (files := ledger.changes(record, code))]
    if not stale or on_change == "rerun":
        return
    names = printable(", ".join(sorted({file for files in stale for file in files})))
    trials = counted(len(stale), "trial")
    message = f"The code has changed since {trials} in {ledger.root} ran: {names}."
    if on_change == "error":
        raise FolderError(f"{message} Pass another out, or on_change='rerun' or 'warn'.")
    warn(f"{message} They are kept and marked; on_change='rerun' would run them afresh.")


def heed_edits(folder: SweepFolder, command: Command, on_change: str) -> None:
    """Call before each attempt: unlike a function, a program is read from disk each time."""
    call, code = folder.ledger.calls[-1], command_prints(command)
    if not (files := changed_files(call.code, code)):
        return
    message = f"The code has changed during the sweep: {printable(', '.join(files))}."
    if on_change == "error":
        raise FolderError(f"{message} Undo that to go on, or pass on_change='rerun' or 'warn'.")
    folder.record_call(replace(call, code=call.code | code))
    warn(f"{message} Earlier trials are marked; a call with on_change='rerun' runs them afresh.")
