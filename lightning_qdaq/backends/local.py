"""Each trial in a fresh process on this machine."""

from __future__ import annotations

from lightning_qdaq.backends.base import Backend, Lane, Listener, deliver
from lightning_qdaq.backends.lanes import Lanes
from lightning_qdaq.backends.pool import KeeperPool, start_method
from lightning_qdaq.worker.messages import Assignment, Outcome, Recorded, Setup


class LocalBackend(Backend):
    def __init__(self, setup: Setup, lanes: Lanes) -> None:
        self._lanes = lanes
        self._pool = KeeperPool(setup, start_method())

    def take(self) -> Lane | None:
        return self._lanes.take() if self._pool.ready else None

    def start(self, lane: Lane, assignment: Assignment, listener: Listener) -> None:
        locks = self._lanes.occupy(lane.index).locks
        self._pool.start(lane.index, assignment, [lock.descriptor for lock in locks])

    def wait(self, timeout: float, listener: Listener) -> None:
        for lane, message in self._pool.poll(timeout):
            if isinstance(message, Outcome):
                self._lanes.vacate(lane)
                listener.on_outcome(lane, message)
                self._pool.send(lane, Recorded())
            elif verdict := deliver(listener, lane, message):
                self._pool.send(lane, verdict)

    def rest(self) -> None:
        self._lanes.rest()

    def stop(self, *, force: bool) -> None:
        self._pool.stop(force=force)

    def close(self) -> None:
        try:
            self._pool.close()
        finally:
            self._lanes.close()

    def obstacles(self) -> list[str]:
        return self._lanes.obstacles()
