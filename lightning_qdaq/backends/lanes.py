"""The lanes of this machine's slots, and the leases behind them."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_qdaq.backends.base import Lane, LaneRequest
from lightning_qdaq.devices.leases import Claimant, Lease
from lightning_qdaq.devices.ledger import Ledger
from lightning_qdaq.devices.memory import SILENT_SECONDS
from lightning_qdaq.devices.slots import Slot, find_slots
from lightning_qdaq.errors import ArgumentError, DeviceError
from lightning_qdaq.options import Options

# Requests alternate: one trial may avoid a slot for which another is still waiting.
_UNWANTED_SECONDS = 1.0


@dataclass(eq=False)
class _LocalSlot:
    """A slot, with the lease of each lane that runs a trial.

    Attributes:
        is_filling: No trial has ended here since the slot was last won from the queue.
        wanted: When a trial that does not avoid it last asked for a lane.
    """

    slot: Slot
    lanes: list[Lane]
    leases: dict[int, Lease] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=lambda: Ledger(None))
    is_filling: bool = True
    wanted: float = -math.inf


def lane_count(slot: Slot, options: Options) -> int:
    """The most trials that can share ``slot``. Packing needs GPUs, whose memory it goes by."""
    return 1 if options.trials_per_device == "auto" and not slot.gpus else options.lanes_per_slot


class Lanes:
    """A slot is leased only while a trial runs on it."""

    def __init__(self, slots: Sequence[Slot], options: Options, claimant: Claimant) -> None:
        self._options = options
        self._claimant = claimant
        self._places: list[_LocalSlot] = []  # Also those given up, where trials may still run.
        self._place_of: dict[int, _LocalSlot] = {}
        self._in_use = [self._add(slot) for slot in slots]
        self._left_out: list[str] = []
        self._offer: tuple[Lease, LaneRequest] | None = None  # Between take and occupy.
        self.expects_answer = False  # Whether NVML, and nothing else, held up the last take.

    def use(self, devices: object) -> list[Slot]:
        """Give out lanes of these slots from now on. A slot that was used before keeps its own."""
        left_out: list[str] = []
        try:
            slots = find_slots(devices, say=left_out.append, patience=SILENT_SECONDS)
        except DeviceError as error:
            raise ArgumentError(str(error)) from error
        others = sorted(self._places, key=lambda place: not place.leases)
        self._in_use, self._left_out = [], [text.removesuffix(".") for text in left_out]
        for slot in slots:
            known = next((place for place in others if place.slot.devices == slot.devices), None)
            if known:
                others.remove(known)
            self._in_use.append(known or self._add(slot))
        for place in others:
            self._claimant.forgo(place.slot)
        slots = [place.slot for place in self._in_use]
        self._claimant.slots = slots
        return slots

    def take(self, request: LaneRequest) -> Lane | None:
        """Return a free lane, on the slot that runs the fewest trials."""
        self._drop_offer()
        for place in sorted(self._suitable(request), key=lambda place: len(place.leases)):
            lease = self._lease(place, request)
            if lease:
                self._offer = lease, request
                return next(lane for lane in place.lanes if lane.index not in place.leases)
            if self._claimant.inspector.expects_answer(place.slot.gpus):
                self.expects_answer = True
                break
        return None

    def occupy(self, lane: int) -> Lease:
        """Count the lane that ``take`` has just returned as running a trial."""
        assert self._offer is not None
        lease, request = self._offer
        self._offer = None
        place = self._place_of[lane]
        if not place.leases:
            place.ledger, place.is_filling = Ledger(lease.free), True
        place.leases[lane] = lease
        place.ledger.grant(lane, request.memory)
        return lease

    def is_retired(self, lane: int) -> bool:
        """Whether ``use`` has given up the lane's slot."""
        return self._place_of[lane] not in self._in_use

    def saw(self, lane: int, peak: int) -> None:
        """Note that the lane's trial has held so many bytes on a GPU."""
        self._place_of[lane].ledger.saw(lane, peak)

    def vacate(self, lane: int) -> None:
        place = self._place_of[lane]
        place.leases.pop(lane).release()
        place.ledger.revoke(lane)
        place.is_filling = False
        self._claimant.look_again(place.slot)

    def rest(self) -> None:
        self._drop_offer()
        self._claimant.withdraw()

    def close(self) -> None:
        for place in self._places:
            for lane in list(place.leases):
                self.vacate(lane)
        self.rest()

    def obstacles(self) -> list[str]:
        return [*self._left_out, *self._claimant.obstacles.values()]

    def _add(self, slot: Slot) -> _LocalSlot:
        first, gpus = len(self._place_of), tuple(gpu.uuid for gpu in slot.gpus)
        indices = range(first, first + lane_count(slot, self._options))
        place = _LocalSlot(slot, [Lane(index, slot.devices, gpus) for index in indices])
        self._places.append(place)
        self._place_of |= dict.fromkeys(indices, place)
        return place

    def _suitable(self, request: LaneRequest) -> list[_LocalSlot]:
        # Trials on CPU slots that were given up still take their cores.
        on_cpu = sum(len(place.leases) for place in self._places if not place.slot.gpus)
        has_cores = on_cpu < sum(len(place.lanes) for place in self._in_use if not place.slot.gpus)
        now, suitable = time.monotonic(), []
        for place in self._in_use:
            if tuple(place.slot.devices) not in request.avoid:
                place.wanted = now
                if len(place.leases) < len(place.lanes) and (place.slot.gpus or has_cores):
                    suitable.append(place)
            elif now - place.wanted > _UNWANTED_SECONDS:
                self._claimant.forgo(place.slot)
        return suitable

    def _lease(self, place: _LocalSlot, request: LaneRequest) -> Lease | None:
        if not place.leases:
            return self._claimant.try_take(place.slot)
        packs = self._options.trials_per_device == "auto"
        demand = place.ledger.demand(request.memory) if packs else 0
        # Overlapping trials could keep a slot for ever, so let it drain when others wait.
        if demand is None or (not place.is_filling and self._claimant.is_awaited(place.slot)):
            return None
        return self._claimant.try_join(list(place.leases.values()), demand)

    def _drop_offer(self) -> None:
        if self._offer:
            self._offer[0].release()
        self._offer, self.expects_answer = None, False
