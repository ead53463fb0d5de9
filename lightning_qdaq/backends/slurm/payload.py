"""What a job is given: its script, its arguments, and the attempt that it is to run."""

from __future__ import annotations

import json
import os
import pickle
import secrets
import socket
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_qdaq.backends.build import describe_build
from lightning_qdaq.private import cpython
from lightning_qdaq.runtime.messages import Assignment, Setup
from lightning_qdaq.store.exchange.jobs import JobFolder, Ticket
from lightning_qdaq.system.files import replacing

# In the job's folder.
PAYLOAD = "attempt.pickle"
CLAIM = "claim"  # The id of the job that runs the attempt. Only one can create it.
RESTARTED = "restarted"  # That job was requeued, and has started again.

# The same for every job. A log without the first line is from a node that lacks the folder.
_SCRIPT = """\
#!/bin/sh
echo "Job $SLURM_JOB_ID has started on $SLURMD_NODENAME."
exec "$@"
"""
# Not `-m`, which would let a file in the working directory shadow a module that we import.
_BOOTSTRAP = (
    "import sys; sys.path.pop(0) if sys.path[0] == '' else None; import json; "
    "sys.path[:] = json.loads(sys.argv[2]); "
    "from lightning_qdaq.backends.slurm.node import main; sys.exit(main(sys.argv[1]))"
)


@dataclass(frozen=True)
class Payload:
    """The attempt that a job is to run.

    Attributes:
        warning_signal: The signal that the user has asked SLURM to send before the time limit.
    """

    setup: Setup
    assignment: Assignment
    warning_signal: int | None


def prepare(folder: JobFolder, root: Path, name: str, payload: Payload) -> tuple[Ticket, list[str]]:
    """Fill the job's folder. Return its ticket, and the end of its ``sbatch`` command."""
    assignment = payload.assignment
    log = assignment.dir / f"slurm-{assignment.attempt}.log"
    name = f"{name}-{assignment.id}-{secrets.token_hex(4)}"
    host = socket.gethostname()
    ticket = Ticket(name, assignment.id, str(root), str(log), os.getuid(), host, describe_build())
    folder.discard()  # A launcher may have died here before.
    folder.path.mkdir(parents=True)
    log.write_bytes(b"")
    script = folder.path / "job.sh"
    script.write_text(_SCRIPT)
    # The next launcher waits for whoever holds the guard, and a job is meant to outlive this one.
    payload = replace(payload, setup=replace(payload.setup, guard=None))
    with replacing(folder.path / PAYLOAD, private=True) as draft:  # It may hold tokens.
        draft.write_bytes(pickle.dumps(payload))
    folder.issue(ticket)
    options = [f"--job-name={name}", f"--output={_literal(log)}", "--open-mode=append"]
    python = [sys.executable, *cpython.interpreter_flags(), "-c", _BOOTSTRAP]
    path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    return ticket, [*options, "--parsable", str(script), *python, str(folder.path), path]


def _literal(path: Path) -> str:
    """Escape a log's path. To SLURM, ``%`` begins a pattern, unless the name has a backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
