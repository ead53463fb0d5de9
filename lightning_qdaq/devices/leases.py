"""Take slots in turn with every other sweep and script on the machine.

A slot is taken whole or not at all, and only if nobody has waited longer for one of its GPUs. The
longest waiter therefore always comes next: groups cannot deadlock, and nobody starves.
"""

from __future__ import annotations

import getpass
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_qdaq.devices.discovery import Gpu
from lightning_qdaq.devices.hold import RENEW_SECONDS, Hold
from lightning_qdaq.devices.inspection import Condition, Inspector
from lightning_qdaq.devices.lock_folder import LockFolder, Note, PostedNote
from lightning_qdaq.devices.memory import is_mig
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.errors import DeviceError

POLL_SECONDS = 0.1
# The GPUs that the enclosing trial or `qdaq exec` holds. A queue inside would wait for itself.
HELD_VARIABLE = "QDAQ_HELD_GPUS"
# For how long every slot must have failed, before waiting for one is given up.
GIVE_UP_SECONDS = 30.0
_OCCUPIED_POLL_SECONDS = 0.5
_INSIDE = "-inside"


@dataclass
class Lease:
    """A slot that this process holds.

    Attributes:
        hold: ``None`` if there is nothing to lock: on the CPU, or inside a trial.
        free: The least free bytes on one of its GPUs, if a trial's share of them can be measured.
    """

    slot: Slot
    hold: Hold | None = None
    free: int | None = None

    def release(self) -> None:
        if self.hold:
            self.hold.release()


class Claimant:
    """One party in the queue for ``slots``: a sweep, or one call of ``DeviceQueue.acquire``.

    Args:
        for_trials: The leases are for other processes, which renew them, and no call may wait.

    Attributes:
        obstacles: Why each slot that was last asked for could not be had.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        min_free_fraction: float,
        purpose: str,
        *,
        for_trials: bool = False,
    ) -> None:
        self.obstacles: dict[Slot, str] = {}
        self.slots = slots
        self.inspector = Inspector(min_free_fraction, for_trials=for_trials)
        self._for_trials = for_trials
        self._who = f"{purpose[:1000]} ({_user()}, pid {os.getpid()})"
        self._inherited = os.environ.get(HELD_VARIABLE, "").split(",")
        self._tickets: dict[Slot, PostedNote] = {}
        self._not_before: dict[Slot, float] = {}
        self._failing_since: dict[Slot, float] = {}
        self._has_used_folder = False

    def try_take(self, slot: Slot, count: int | None = None) -> Lease | None:
        """Take ``slot``, or queue for it. Call again every ``POLL_SECONDS`` to keep the place.

        With ``count``, any so many of the slot's GPUs will do, and the lease has only those.
        """
        if not self._names(slot):
            return Lease(slot if count is None else _part(slot.gpus[:count]))
        if time.monotonic() < self._not_before.get(slot, 0):
            return None
        try:
            lease = self._take(slot, count or len(slot.gpus))
        except DeviceError as error:
            self._fail(slot, str(error), patience=GIVE_UP_SECONDS * self._has_used_folder)
            return None
        if lease:
            self.forgo(slot)
        return lease

    def try_join(self, held: Sequence[Lease], demand: int = 0) -> Lease | None:
        """Take a further lease on the slot of the leases ``held``, if ``demand`` bytes are free."""
        slot = held[0].slot
        if not self._names(slot):
            return Lease(slot)
        if time.monotonic() < self._not_before.get(slot, 0):
            return None
        conditions = [self.inspector.for_company(gpu, demand) for gpu in slot.gpus]
        if not all(conditions):
            return None
        self.inspector.forget(slot.gpus)
        obstacles = [
            condition.obstacle for condition in conditions if condition and condition.obstacle
        ]
        if obstacles:
            self._step_aside(slot, obstacles[0])
            return None
        self.obstacles.pop(slot, None)
        try:
            holds = (lease.hold.extend() for lease in held if lease.hold)
            return next((Lease(slot, hold) for hold in holds if hold), None)
        except DeviceError as error:
            self._step_aside(slot, str(error).removesuffix("."))
            return None

    def is_awaited(self, slot: Slot) -> bool:
        """Whether another party queues for a slot that this one holds."""
        names = set(self._names(slot).values())
        if not names:
            return False
        try:
            return any(note.uuids & names for note in LockFolder().notes("wait"))
        except DeviceError:
            return False

    def held_inside(self, lease: Lease) -> str:
        """``HELD_VARIABLE`` for a command whose own sweeps take turns on the lease's GPUs.

        They lock each GPU under a second name. Older releases see its UUID, and lock nothing.
        """
        inner = [name + _INSIDE for name in self._names(lease.slot).values()]
        return ",".join([*(gpu.uuid for gpu in lease.slot.gpus), *inner])

    def look_again(self, slot: Slot) -> None:
        """Forget what was found of ``slot``, since a trial there has ended."""
        self.inspector.forget(slot.gpus)
        self._not_before.pop(slot, None)
        self.obstacles.pop(slot, None)

    def forgo(self, slot: Slot) -> None:
        """Give up the place in the queue for ``slot``."""
        self._leave(slot)
        self.obstacles.pop(slot, None)

    def withdraw(self) -> None:
        """Give up every place in the queue."""
        for slot in list(self._tickets):
            self._leave(slot)
        self.obstacles.clear()
        self._not_before.clear()
        self._failing_since.clear()

    def _take(self, slot: Slot, count: int) -> Lease | None:
        folder = LockFolder()
        ticket = self._tickets.get(slot)
        if ticket and not folder.keep(ticket.file, ticket.path):
            # Something has emptied the folder. Give the holders time to lock their GPUs again.
            self._tickets[slot] = folder.post_again(ticket)
            self._not_before[slot] = time.monotonic() + 10 * RENEW_SECONDS
            return None
        claims = self._claims(folder, slot)
        self.inspector.forget(claims)
        # NVML is asked before anything is locked, since its answer may never come.
        conditions = self._inspect(slot, [gpu for gpu in slot.gpus if gpu not in claims], count)
        if conditions is None:
            self._queue(folder, slot)
            return None
        self.inspector.forget(slot.gpus)

        fit = {gpu: condition for gpu, condition in conditions.items() if not condition.obstacle}
        unfit = [str(condition.obstacle) for condition in conditions.values() if condition.obstacle]
        faults = [
            str(condition.obstacle) for condition in conditions.values() if condition.is_fault
        ]
        spare = len(slot.gpus) - count
        if len(faults) > spare:
            self._fail(slot, "; ".join(faults), patience=GIVE_UP_SECONDS)
            return None
        obstacles = "; ".join([*unfit, *claims.values()])
        lease = self._lease(folder, slot, fit) if len(fit) == count else None
        if len(unfit) > spare:
            self._step_aside(slot, obstacles)
        elif lease is None:
            self._queue(folder, slot)
            self.obstacles[slot] = obstacles or "another program came first"
        self._failing_since.pop(slot, None)
        return lease

    def _inspect(self, slot: Slot, gpus: list[Gpu], count: int) -> dict[Gpu, Condition] | None:
        """Inspect ``gpus`` until ``count`` are fit. Return ``None`` while an answer is owed."""
        names = self._names(slot)
        conditions: dict[Gpu, Condition] = {}
        for gpu in gpus:
            condition = self.inspector.for_use(gpu) if gpu in names else Condition()
            if condition is None:
                return None
            conditions[gpu] = condition
            if sum(not each.obstacle for each in conditions.values()) == count:
                break
        return conditions

    def _lease(self, folder: LockFolder, slot: Slot, fit: dict[Gpu, Condition]) -> Lease | None:
        names = [name for gpu, name in self._names(slot).items() if gpu in fit]
        hold = Hold.take(folder, names, self._who, shared=self._for_trials)
        if hold is None:
            return None
        self._has_used_folder = True
        if not self._for_trials:
            hold.renew_in_background()
        free = [f.free for gpu, f in fit.items() if f.free is not None and not is_mig(gpu.uuid)]
        taken = slot if len(fit) == len(slot.gpus) else _part(list(fit))
        return Lease(taken, hold, min(free) if len(free) == len(fit) else None)

    def _names(self, slot: Slot) -> dict[Gpu, str]:
        """The name under which each GPU is locked. One that the enclosing trial holds has none."""
        names = {}
        for gpu in slot.gpus:
            inner = [name for name in self._inherited if name.startswith(gpu.uuid + _INSIDE)]
            if inner or gpu.uuid not in self._inherited:
                names[gpu] = inner[0] if inner else gpu.uuid
        return names

    def _claims(self, folder: LockFolder, slot: Slot) -> dict[Gpu, str]:
        """Return the GPUs that another party holds or has waited longer for, and who that is."""
        ticket = self._tickets.get(slot)
        ahead = [n for n in folder.notes("wait") if ticket is None or n.name < ticket.path.name]
        holds = folder.notes("hold")
        claims = {}
        for gpu, name in self._names(slot).items():
            holder, waiter = _first(holds, name), _first(ahead, name)
            # A holder's note also counts by itself, since the far older lock is cleaned away first.
            if holder:
                claims[gpu] = f"GPU {gpu.index} is held by {holder}"
            elif waiter:
                claims[gpu] = f"GPU {gpu.index} goes first to {waiter}"
            elif folder.is_locked(name):
                path = folder.lock_path(name)
                claims[gpu] = f"GPU {gpu.index} is held by the process that locks {path}"
        return claims

    def _queue(self, folder: LockFolder, slot: Slot) -> None:
        if slot in self._tickets:
            self._tickets[slot].touch()
        else:
            self._tickets[slot] = folder.post("wait", list(self._names(slot).values()), self._who)
            self._has_used_folder = True

    def _leave(self, slot: Slot) -> None:
        ticket = self._tickets.pop(slot, None)
        if ticket:
            ticket.remove()

    def _step_aside(self, slot: Slot, reason: str) -> None:
        """Leave the queue over an obstacle with no known end: others can use a group's rest."""
        self._leave(slot)
        self._not_before[slot] = time.monotonic() + _OCCUPIED_POLL_SECONDS
        self.obstacles[slot] = reason

    def _fail(self, slot: Slot, reason: str, *, patience: float) -> None:
        """Step aside, and raise once every slot has failed for ``patience`` seconds."""
        self._step_aside(slot, reason.removesuffix("."))
        now = time.monotonic()
        self._failing_since.setdefault(slot, now)
        since = [self._failing_since.get(each) for each in self.slots]
        if all(start is not None and now - start >= patience for start in since):
            reasons = dict.fromkeys(filter(None, map(self.obstacles.get, self.slots)))
            raise DeviceError(" ".join(f"{reason}." for reason in reasons))


def script_name() -> str:
    return os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0] else "python"


def _part(gpus: Sequence[Gpu]) -> Slot:
    return Slot([gpu.index for gpu in gpus], tuple(gpus))


def _first(notes: list[Note], name: str) -> str | None:
    return next((note.who for note in notes if name in note.uuids), None)


def _user() -> str:
    try:
        return f"user {getpass.getuser()}"
    except (KeyError, OSError):  # Containers often run under an id that has no name.
        return "a user with no name"
