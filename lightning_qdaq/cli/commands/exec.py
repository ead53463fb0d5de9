"""``qdaq exec``: wait for GPUs, and then become the command.

Replacing this process leaves the terminal, job control, signals and the exit status to the command,
with nothing in between. The locks go to a keeper on the side.
"""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
import time

from lightning_qdaq.cli.placement import parse_devices
from lightning_qdaq.devices.discovery import visible_gpus
from lightning_qdaq.devices.leases import HELD_VARIABLE, POLL_SECONDS, Claimant, Lease
from lightning_qdaq.devices.masks import mask_form, mask_variables
from lightning_qdaq.devices.slots import Slot, find_slots
from lightning_qdaq.devices.unmanaged import unmanaged_notice
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.options import Options
from lightning_qdaq.process.keeper import leave_with_keeper
from lightning_qdaq.text import printable, show_slot

_CANNOT_RUN, _NOT_FOUND = 126, 127  # As in a shell.


def execute(gpus: int | None, devices: str | None, program: list[str]) -> int:
    if os.name != "posix":
        raise ArgumentError("qdaq exec needs Linux. Use WSL, or DeviceQueue in your script.")
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise ArgumentError("qdaq exec needs a command, as in: qdaq exec -- python train.py")
    if shutil.which(program[0]) is None:  # Now, and not after hours in the queue.
        if os.sep in program[0] and os.path.exists(program[0]):
            return _refuse(program, "it is not an executable file", _CANNOT_RUN)
        return _refuse(program, "there is no such command", _NOT_FOUND)
    mask_form()
    variables: dict[str, str] = {}
    if devices is None and gpus is None and not visible_gpus():
        _say(f"No GPU is visible, so the command runs without one. {unmanaged_notice()}".rstrip())
    else:
        variables = _acquire(gpus, devices, program)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that would last.
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    try:
        os.execvpe(program[0], program, os.environ | variables)
    except OSError as error:
        return _refuse(program, error.strerror, _CANNOT_RUN)


def _acquire(gpus: int | None, devices: str | None, program: list[str]) -> dict[str, str]:
    """Wait for the devices, and return the variables that confine the command to them."""
    count = None if devices is not None else gpus or 1
    slots = [_pool(count)] if count else find_slots(parse_devices(str(devices)))
    claimant = Claimant(slots, Options.min_free_fraction, f"qdaq exec {_name(program)}")
    lease = _wait(claimant, count)
    if len(slots) > 1 and lease.slot.gpus and devices != "auto":
        together = ",".join(str(gpu.index) for slot in slots for gpu in slot.gpus)
        _say(
            f"Running on {show_slot(lease.slot.devices)}, the first free slot of those listed. "
            f"For all of them at once, pass --devices '[[{together}]]'."
        )
    try:
        variables = mask_variables([gpu.uuid for gpu in lease.slot.gpus])
        variables[HELD_VARIABLE] = claimant.held_inside(lease)
        return variables | (leave_with_keeper(lease.hold) if lease.hold else {})
    except BaseException:
        lease.release()
        raise


def _pool(count: int) -> Slot:
    """All usable GPUs, of which any ``count`` will do."""
    gpus = tuple(gpu for slot in find_slots("auto") for gpu in slot.gpus)
    if count > len(gpus):
        usable = {0: "none is", 1: "only 1 is"}.get(len(gpus), f"only {len(gpus)} are")
        text = f"--gpus {count} cannot be had: {usable} visible and usable. {unmanaged_notice()}"
        raise ArgumentError(text.rstrip())
    return Slot([gpu.index for gpu in gpus], gpus)


def _wait(claimant: Claimant, count: int | None) -> Lease:
    said = None
    try:
        while True:
            for slot in claimant.slots:
                if lease := claimant.try_take(slot, count):
                    return lease
            obstacles = "; ".join(claimant.obstacles.values())
            # What follows a colon is a figure that keeps changing.
            gist = [each.split(":")[0] for each in obstacles.split("; ")]
            if gist != said:
                _say(f"Waiting for a device: {obstacles}.")
                said = gist
            time.sleep(POLL_SECONDS)
    finally:
        claimant.withdraw()


def _name(program: list[str]) -> str:
    """Every user can read it, so it leaves out the arguments, which may hold a token."""
    return shlex.quote(os.path.basename(program[0]))


def _refuse(program: list[str], reason: str | None, status: int) -> int:
    _say(f"error: Cannot run {shlex.quote(program[0])}: {reason}.")
    return status


def _say(text: str) -> None:
    print(f"qdaq: {printable(text)}", file=sys.stderr, flush=True)
