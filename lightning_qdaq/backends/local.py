"""Each trial in a fresh process on this machine."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from lightning_qdaq.backends.base import Backend, Lane, LaneRequest, Listener, Runner, deliver
from lightning_qdaq.backends.lanes import Lanes, lane_count
from lightning_qdaq.command.command import Command
from lightning_qdaq.devices.leases import Claimant, script_name
from lightning_qdaq.devices.slots import Slot, find_slots
from lightning_qdaq.process.pool import SupervisorPool, inheritance_obstacle, start_method
from lightning_qdaq.runtime.messages import Assignment, Recorded, Setup, Stop
from lightning_qdaq.runtime.roles import Role
from lightning_qdaq.store.events import Outcome, PeakMemory
from lightning_qdaq.system.cores import usable_cores

_ANSWER_SECONDS = 0.005  # How soon to look again for an answer of NVML that is about to come.


class MachineBackend(Backend):
    """A backend whose slots are this machine's, taken from its device queue."""

    def check(self) -> list[Slot]:
        if isinstance(self.options.fn, Command):
            self.options.fn.check_program()
        return find_slots(self.options.devices)

    def default_threads(self, size: int, role: Role) -> int:
        lanes = sorted(
            (
                role.world_size(slot.devices)
                for slot in self.slots
                for _ in range(lane_count(slot, self.options))
            ),
            reverse=True,
        )
        return max(usable_cores() // sum(lanes[:size]), 1)

    def lanes(self, setup: Setup, out: Path) -> Lanes:
        who = f"the sweep in {out}" if setup.rules.role.lasts else f"the script {script_name()}"
        claimant = Claimant(
            self.slots, self.options.min_free_fraction, who, for_trials=not self.is_in_process
        )
        return Lanes(self.slots, self.options, claimant)


class LocalBackend(MachineBackend):
    forks_launcher = True

    def check(self) -> list[Slot]:
        start_method()
        return super().check()

    def inheritance_obstacle(self) -> str | None:
        return inheritance_obstacle()

    def open(self, setup: Setup, out: Path) -> Runner:
        return LocalRunner(setup, self.lanes(setup, out))


class LocalRunner(Runner):
    def __init__(self, setup: Setup, lanes: Lanes) -> None:
        self._lanes = lanes
        self._pool = SupervisorPool(setup, start_method())

    def take(self, request: LaneRequest) -> Lane | None:
        return self._lanes.take(request) if self._pool.ready else None

    def start(self, lane: Lane, assignment: Assignment, listener: Listener) -> None:
        # This process keeps the files open too, in case the supervisor is killed.
        hold = self._lanes.occupy(lane.index).hold
        terms, descriptors = hold.hand_over() if hold else (None, [])
        assignment = replace(assignment, hold=terms, launcher=os.getpid())
        self._pool.start(lane.index, assignment, descriptors)

    def wait(self, timeout: float, listener: Listener) -> None:
        if self._lanes.expects_answer:
            timeout, self._lanes.expects_answer = min(timeout, _ANSWER_SECONDS), False
        for lane, message in self._pool.poll(timeout):
            if isinstance(message, PeakMemory):
                self._lanes.saw(lane, message.bytes)
            if isinstance(message, Outcome):
                self._lanes.vacate(lane)
                listener.on_outcome(lane, message)
                self._pool.send(lane, Recorded())
            elif verdict := deliver(listener, lane, message):
                self._pool.send(lane, verdict)

    def rest(self) -> None:
        self._lanes.rest()

    def stop(self, lane: int, *, force: bool) -> None:
        self._pool.send(lane, Stop(force))

    def close(self) -> None:
        try:
            self._pool.close()
        finally:
            self._lanes.close()

    def obstacles(self) -> list[str]:
        return self._lanes.obstacles()

    def use(self, devices: object) -> list[Slot]:
        return self._lanes.use(devices)

    def is_retired(self, lane: int) -> bool:
        return self._lanes.is_retired(lane)
