"""SLURM's own programs: run one without waiting for it, and read what it says."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from lightning_qdaq.devices.leases import HELD_VARIABLE
from lightning_qdaq.errors import ArgumentError

_PATIENCE_SECONDS = 300.0  # They give up by themselves long before, unless they hang.
# These say which cluster to ask. Other SLURM_ variables describe a job around the launcher.
_ADDRESS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# A filter for the user's own squeue would make a job seem to have ended.
_HIDDEN_PREFIXES = ("SLURM_", "SLURMD_", "SQUEUE_", "SCANCEL_", "SINFO_")
_HIDDEN = (
    *("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_ERROR", HELD_VARIABLE),
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
)
_ENDED = frozenset(
    """
    BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT
    """.split()  # noqa: SIM905
)
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")


class Reply(NamedTuple):
    status: int
    output: str
    error: str


class Client:
    """One run of a program, which is found on ``PATH``. Ctrl-C in the terminal does not reach it.

    Args:
        output: A descriptor for its output, which then is not part of the answer.
    """

    def __init__(self, arguments: Sequence[str], output: int | None = None) -> None:
        self._deadline = time.monotonic() + _PATIENCE_SECONDS
        with ExitStack() as cleanup:
            self._files = [cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(2)]
            self._process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=self._files[0] if output is None else output,
                stderr=self._files[1],
                env=_environment(),
                start_new_session=True,
            )
            self._cleanup = cleanup.pop_all()

    def reply(self) -> Reply | None:
        """Return ``None`` until the program has ended. After that, do not ask again."""
        if time.monotonic() > self._deadline:
            self._process.kill()
        status = self._process.poll()
        if status is None:
            return None
        with self._cleanup:
            for file in self._files:
                file.seek(0)
            output, error = (file.read().decode(errors="replace").strip() for file in self._files)
        return Reply(status, output, error or (f"exit status {status}" if status else ""))

    def abandon(self) -> None:
        self._process.kill()
        with self._cleanup, suppress(subprocess.TimeoutExpired):
            self._process.wait(1)


@dataclass(frozen=True)
class QueueRow:
    """A job as ``squeue`` shows it. It goes on showing one for some minutes after its end."""

    id: str
    state: str
    reason: str
    node: str
    limit: str
    name: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_revoked(self) -> bool:
        """Whether another cluster of the federation has started the job. It is alive there."""
        return self.state == "REVOKED"


def squeue(*, users: Collection[int] = (), ids: Collection[str] = ()) -> Client:
    """Ask for the jobs with these ids, or of these users, or else for all."""
    arguments = ["squeue", "--noheader", "--all", "--federation", "--states=all"]
    if ids:
        arguments.append(f"--jobs={','.join(sorted(ids))}")
    elif users:
        arguments.append(f"--user={','.join(map(str, sorted(users)))}")
    return Client([*arguments, "--format=%i\t%T\t%r\t%N\t%l\t%j"])


def read_queue(reply: Reply) -> list[QueueRow] | None:
    """Return the jobs that ``squeue`` has listed, or ``None`` if it has failed."""
    if "Invalid job id" in reply.error:  # It was asked for one job, which it has forgotten.
        return []
    # Up to SLURM 24.11 it exits with 0 if it cannot look the user up, as when LDAP is away.
    if reply.status or "Invalid user" in reply.error:
        return None
    return [QueueRow(*cells) for cells in _table(reply.output, 6)]


def job_id(output: str) -> str | None:
    """Find the id in the output of ``sbatch --parsable``, to which a site may have added lines."""
    ids = re.findall(r"^(\d+)(?:;\S+)?$", output, re.MULTILINE)
    return ids[-1] if ids else None


class NodeSize(NamedTuple):
    cpus: int
    gpus: int


def nodes(partition: str | None) -> list[NodeSize]:
    """Wait for the list of the partition's nodes, or of those of the cluster's default one."""
    chosen = [f"--partition={partition}"] if partition else []
    client = Client(["sinfo", "--noheader", "--Node", "--format=%N\t%P\t%c\t%G", *chosen])
    reply = client.reply()
    while reply is None:
        time.sleep(0.02)
        reply = client.reply()
    if reply.status:
        raise ArgumentError(
            f"sinfo cannot say what the cluster has: {reply.error}\n"
            "Pass devices, such as [0, 1, 2] for three jobs of one GPU at a time."
        )
    rows = _table(reply.output, 4)
    default = [row for row in rows if row[1].endswith("*") and not partition]
    found = {name: NodeSize(int(cpus), count_gpus(gres)) for name, _, cpus, gres in default or rows}
    return list(found.values())


def _table(output: str, width: int) -> list[list[str]]:
    rows = [line.split("\t") for line in output.split("\n")]
    return [row for row in rows if len(row) == width]


def count_gpus(gres: str) -> int:
    """Count the GPUs in text such as ``gpu:a100:2(S:0-1),gpu:v100,tmp:100``."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(e[-1]) if e[-1].isdecimal() else 1 for e in entries if e[0] == "gpu")


def missing() -> str | None:
    """Return the name of a program of SLURM's that is not on ``PATH``."""
    return next((name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)), None)


def _environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _ADDRESS or not (name in _HIDDEN or name.startswith(_HIDDEN_PREFIXES))
    }
