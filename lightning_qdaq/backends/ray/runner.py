"""Each trial in a fresh process on a Ray cluster. Ray grants the slots; the rest is as at home."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from lightning_qdaq.backends.base import Lane, LaneRequest, Listener, Runner, deliver
from lightning_qdaq.backends.ray.actors import Host, Reservation
from lightning_qdaq.backends.ray.cluster import RayNode, check_nodes, living_nodes
from lightning_qdaq.backends.ray.requests import Resources, request_of
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.errors import QdaqError
from lightning_qdaq.process.pool import MAX_FAILED_STARTS, Order
from lightning_qdaq.runtime.messages import Assignment, Recorded, Setup, Stop
from lightning_qdaq.store.events import Doubt, Outcome, Report, Resumed

_EXCHANGE_SECONDS = 0.1  # The longest that an order waits behind a quiet node's open call.
_CLOSE_SECONDS = 15.0
_PATIENCE_SECONDS = 10.0  # Ray takes a few seconds to grant even a slot that is free.
_GAP = (
    "The last reports of an attempt were lost with its node or launcher, and the trial went on "
    "from a later checkpoint. Its history and its score leave them out."
)


@dataclass(eq=False)
class _HostLink:
    """``call`` is the one exchange that is under way; ``orders`` go with the next."""

    node: RayNode
    actor: Any
    call: Any = None
    orders: list[tuple[int, Assignment | Order]] = field(default_factory=list)
    ready: bool = False


@dataclass(eq=False)
class _Grant:
    """A slot's reservation. ``call`` tells first where it is, and then that it is lost."""

    actor: Any
    call: Any
    asked: float
    host: _HostLink | None = None
    gpus: tuple[str, ...] = ()


@dataclass(eq=False)
class _ClusterSlot:
    slot: Slot
    request: Resources
    lanes: range
    grant: _Grant | None = None
    busy: dict[int, _HostLink] = field(default_factory=dict)

    def release(self) -> None:
        if self.grant:
            ray.kill(self.grant.actor)
            self.grant = None


class RayRunner(Runner):
    def __init__(self, setup: Setup, slots: Sequence[Slot], per_slot: int, out: Path) -> None:
        self._setup = setup
        self._out = out
        self._places = []
        for index, slot in enumerate(slots):
            lanes = range(index * per_slot, (index + 1) * per_slot)
            self._places.append(_ClusterSlot(slot, request_of(slot, setup.rules.threads), lanes))
        self._place_of = {lane: place for place in self._places for lane in place.lanes}
        self._hosts: dict[str, _HostLink] = {}
        self._reports: dict[int, int] = {}  # How many the journal has of each lane's trial.
        self._failed_starts: Counter[str] = Counter()
        self._reservation: Any = ray.remote(Reservation)
        self._host: Any = ray.remote(Host)
        requests = {place.request for place in self._places}
        able = [node for node in living_nodes() if any(map(node.resources.covers, requests))]
        self._cwd_on = check_nodes(able, out, setup.process.cwd)

    def take(self, request: LaneRequest) -> Lane | None:
        for place in sorted(self._places, key=lambda place: len(place.busy)):
            grant = place.grant
            free = [lane for lane in place.lanes if lane not in place.busy]
            is_suitable = free and tuple(place.slot.devices) not in request.avoid
            if is_suitable and grant and grant.host and grant.host.ready:
                where = f"GPU {','.join(grant.gpus)} of the node {grant.host.node.name}"
                return Lane(free[0], place.slot.devices, grant.gpus, where if grant.gpus else "")
        for place in self._places:
            if place.grant is None and not place.busy:
                wanted = {"num_cpus": place.request.cpus, "num_gpus": place.request.gpus}
                actor = self._reservation.options(**wanted).remote()
                place.grant = _Grant(actor, actor.place.remote(), time.monotonic())
        return None

    def start(self, lane: Lane, assignment: Assignment, listener: Listener) -> None:
        place = self._place_of[lane.index]
        assert place.grant is not None
        assert place.grant.host is not None
        place.busy[lane.index] = place.grant.host
        self._reports[lane.index] = len(assignment.marks)
        place.grant.host.orders.append((lane.index, assignment))

    def wait(self, timeout: float, listener: Listener) -> None:
        for host in self._hosts.values():
            if host.call is None:
                host.call = host.actor.exchange.remote(host.orders, _EXCHANGE_SECONDS)
                host.orders = []
        calls = [host.call for host in self._hosts.values()]
        calls += [place.grant.call for place in self._places if place.grant]
        ray.wait(calls, timeout=timeout)
        done = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0])
        for host in [host for host in self._hosts.values() if host.call in done]:
            self._hear_host(host, listener)
        for place in self._places:
            if place.grant and place.grant.call in done:
                self._hear_grant(place, place.grant)

    def rest(self) -> None:
        for place in self._places:
            if not place.busy:
                place.release()

    def stop(self, lane: int, *, force: bool) -> None:
        self._place_of[lane].busy[lane].orders.append((lane, Stop(force)))

    def close(self) -> None:
        calls = [host.actor.close.remote(host.orders) for host in self._hosts.values()]
        ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)
        for host in self._hosts.values():
            ray.kill(host.actor)
        for place in self._places:
            place.release()

    def obstacles(self) -> list[str]:
        long_ago = time.monotonic() - _PATIENCE_SECONDS
        waiting = Counter(
            place.request
            for place in self._places
            if place.grant and not place.grant.host and place.grant.asked < long_ago
        )
        return [f"Ray has no node with {r} free: {n} such slot(s) wait" for r, n in waiting.items()]

    def _hear_grant(self, place: _ClusterSlot, grant: _Grant) -> None:
        try:
            node_id, grant.gpus = ray.get(grant.call)
        except RayError as error:
            if grant.host is None:
                self._count_failed_start("a reservation", error)
            place.release()
            for lane, host in place.busy.items():  # Ray may hand their devices to others now.
                host.orders.append((lane, Stop(force=True)))
            return
        self._failed_starts["a reservation"] = 0
        grant.host, grant.call = self._host_on(node_id), grant.actor.hold.remote()
        if grant.host is None:
            place.release()

    def _host_on(self, node_id: str) -> _HostLink | None:
        if node_id not in self._hosts:
            nodes = [node for node in living_nodes() if node.id == node_id]
            if node_id not in self._cwd_on:  # It has joined since the sweep began.
                self._cwd_on |= check_nodes(nodes, self._out, self._setup.process.cwd)
            if not nodes or node_id not in self._cwd_on:
                return None
            process = replace(self._setup.process, cwd=self._cwd_on[node_id])
            actor = self._host.options(**nodes[0].placement).remote(
                replace(self._setup, process=process)
            )
            self._hosts[node_id] = _HostLink(nodes[0], actor)
        return self._hosts[node_id]

    def _hear_host(self, host: _HostLink, listener: Listener) -> None:
        call, host.call = host.call, None
        try:
            host.ready, news = ray.get(call)
        except RayTaskError as error:
            raise QdaqError(f"On the node {host.node.name}: {error.cause}") from error
        except RayError as error:
            self._lose(host, error, listener)
            return
        for lane, message in news:
            if isinstance(message, Outcome):
                place = self._place_of[lane]
                del place.busy[lane]
                is_evicted = place.grant is None and message.status == "interrupted"
                listener.on_outcome(lane, _lost(host.node) if is_evicted else message)
                host.orders.append((lane, Recorded()))
            else:
                verdict = deliver(listener, lane, message)
                if verdict:
                    host.orders.append((lane, verdict))
            if isinstance(message, Report):
                self._reports[lane] = max(self._reports[lane], message.index + 1)
            elif isinstance(message, Resumed) and message.count > self._reports[lane]:
                listener.on_progress(lane, Doubt(_GAP))

    def _lose(self, host: _HostLink, error: RayError, listener: Listener) -> None:
        del self._hosts[host.node.id]
        ray.kill(host.actor)
        if not host.ready:
            self._count_failed_start(f"a worker on the node {host.node.name}", error)
        for place in self._places:
            if place.grant and place.grant.host is host:
                place.release()
            for lane in [lane for lane, runner in place.busy.items() if runner is host]:
                del place.busy[lane]
                listener.on_outcome(lane, _lost(host.node))

    def _count_failed_start(self, what: str, error: RayError) -> None:
        self._failed_starts[what] += 1
        if self._failed_starts[what] >= MAX_FAILED_STARTS + len(self._places):
            raise QdaqError(f"Ray cannot start {what}: {error}") from error


def _lost(node: RayNode) -> Outcome:
    return Outcome("failed", error=f"The node {node.name}, or Ray's worker on it, was lost.")
