"""``qdaq devices``."""

from __future__ import annotations

from lightning_qdaq.analysis.display.tables import Table
from lightning_qdaq.devices.status import GpuStatus, gpu_status
from lightning_qdaq.devices.unmanaged import unmanaged_notice


def execute() -> int:
    gpus = gpu_status()
    if not gpus:
        print('No GPU is visible. With devices="auto", a sweep runs on the CPU.')
        notice = unmanaged_notice()
        if notice:
            print(notice)
        return 0
    rows = [
        [
            str(gpu.index),
            gpu.name,
            f"{gpu.free / 2**30:.1f} of {gpu.total / 2**30:.1f} GiB" if gpu.total else "unknown",
            _users(gpu),
        ]
        for gpu in gpus
    ]
    notes = [gpu.fault for gpu in gpus if gpu.fault]
    notes += [f"Waiting for GPU {gpu.index}: {waiter}" for gpu in gpus for waiter in gpu.waiters]
    print(Table(["GPU", "name", "free memory", "state"], rows, {0, 2}, notes).to_text())
    return 0


def _users(gpu: GpuStatus) -> str:
    users = [f"held by {holder}" for holder in gpu.holders]
    if gpu.pids:
        users.append(f"computing: pid {', '.join(map(str, gpu.pids))}")
    elif gpu.is_busy and not gpu.holders:
        users.append("busy with a program that is not listed here")
    if gpu.fault:
        users.append("unusable")
    return ("; ".join(users) or "free") + (" (exclusive mode)" if gpu.is_exclusive else "")
