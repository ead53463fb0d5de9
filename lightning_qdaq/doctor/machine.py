"""The checks that need no trial: the driver and the lock folder."""

from __future__ import annotations

import os
import secrets
import stat
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from lightning_qdaq.devices.discovery import Gpu, visible_gpus
from lightning_qdaq.devices.leases import POLL_SECONDS, Claimant
from lightning_qdaq.devices.lock_folder import LockFolder
from lightning_qdaq.devices.masks import MASK
from lightning_qdaq.devices.memory import memory_of
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.devices.unmanaged import unmanaged_notice
from lightning_qdaq.doctor.findings import Finding, failed, passed, skipped
from lightning_qdaq.errors import DeviceError
from lightning_qdaq.options import Options


def check_driver() -> tuple[Finding, list[Gpu]]:
    """Also returns the GPUs that answer."""
    try:
        gpus = visible_gpus()
    except DeviceError as error:
        return failed("driver", str(error)), []
    if not gpus:
        mask = f" within {MASK}={os.environ[MASK]!r}" if MASK in os.environ else ""
        return skipped(
            "driver", f"No NVIDIA GPU is visible{mask}. {unmanaged_notice()}".strip()
        ), []
    faults = {gpu: fault for gpu in gpus if (fault := _fault(gpu))}
    working = [gpu for gpu in gpus if gpu not in faults]
    if faults:
        remedy = "See what nvidia-smi says. A lost GPU needs a reset or a reboot."
        return failed("driver", f"{' '.join(faults.values())} {remedy}"), working
    models = Counter(gpu.name for gpu in gpus)
    listed = ", ".join(f"{count} x {name}" for name, count in models.items())
    return passed("driver", f"It shows {listed}."), working


def check_lock_folder() -> Finding:
    try:
        folder = LockFolder()
        problem = _try_locks(folder)
    except DeviceError as error:
        return failed("lock folder", str(error))
    except OSError as error:
        problem = f"{error.strerror}."
    if problem:
        remedy = "Set QDAQ_LOCK_DIR to a folder on a local disk, for everyone on this machine."
        return failed("lock folder", f"{folder.path}: {problem} {remedy}")
    if not folder.path.stat().st_mode & stat.S_IWOTH:
        remark = f"Not every user can join the queue, unless you run: chmod 1777 {folder.path}"
        return passed("lock folder", f"Locks in {folder.path} hold. {remark}")
    return passed("lock folder", f"Locks in {folder.path} hold, and every user can take them.")


def free_gpus(gpus: Sequence[Gpu], patience: float) -> tuple[list[Gpu], str]:
    """Those that the queue grants, after waiting so long for the first; and why not the others."""
    slots = [Slot(gpu.index, (gpu,)) for gpu in gpus]
    claimant = Claimant(slots, Options.min_free_fraction, "qdaq doctor")
    deadline = time.monotonic() + patience
    free: list[Gpu] = []
    try:
        while True:
            for slot in slots:
                lease = claimant.try_take(slot)
                if lease:
                    lease.release()
                    free += slot.gpus
            if free or time.monotonic() >= deadline:
                return free, "".join(f"{text}. " for text in claimant.obstacles.values()).strip()
            time.sleep(POLL_SECONDS)
    except DeviceError as error:
        return [], str(error)
    finally:
        claimant.withdraw()


def _fault(gpu: Gpu) -> str | None:
    try:
        memory_of(gpu)
    except DeviceError as error:
        return str(error)
    return None


def _try_locks(folder: LockFolder) -> str | None:
    name = f"doctor-{secrets.token_hex(4)}"
    with ExitStack() as undo:
        undo.callback(_remove, folder.lock_path(name))
        locks = [folder.try_lock(name) for _ in range(2)]
        for lock in filter(None, locks):
            undo.enter_context(closing(lock))
        if locks[0] is None or locks[1] is not None:
            return "A lock does not keep a second holder out."
        undo.callback(folder.post("hold", [name], "qdaq doctor").remove)
        if not any(name in note.uuids for note in folder.notes("hold")):
            return "A holder's note cannot be read back."
    return None


def _remove(path: os.PathLike[str]) -> None:
    with suppress(OSError):
        os.unlink(path)
