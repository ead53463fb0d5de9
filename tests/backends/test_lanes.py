"""Which lane a trial gets on this machine, with real locks and no trials."""

import os

import pytest

from lightning_qdaq import DeviceQueue
from lightning_qdaq.backends.base import LaneRequest
from lightning_qdaq.backends.lanes import Lanes
from lightning_qdaq.devices import inspection
from lightning_qdaq.devices.hold import Hold
from lightning_qdaq.devices.leases import Claimant
from lightning_qdaq.devices.lock_folder import LockFolder
from lightning_qdaq.devices.slots import find_slots
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.options import Options
from tests.fake_nvml import GIB, uuid
from tests.processes import PATIENCE, wait_until

ANY = LaneRequest()


@pytest.fixture
def lanes_of(monkeypatch):
    monkeypatch.setattr(inspection, "_GLANCE_SECONDS", PATIENCE)  # However slow the machine is.
    made = []

    def make(devices, trials_per_device=1):
        slots, options = find_slots(devices), Options(print, trials_per_device=trials_per_device)
        made.append(Lanes(slots, options, Claimant(slots, 0.9, "a test", for_trials=True)))
        return made[-1]

    yield make
    for lanes in made:
        lanes.close()


def fill(lanes, request=ANY):
    """Occupy every lane that can be had, and return the slot of each by its index."""
    taken = {}
    while lane := lanes.take(request):
        lanes.occupy(lane.index)
        taken[lane.index] = lane.slot
    return taken


def test_slots_can_be_added_and_given_up_while_trials_run(fake_gpus, lanes_of):
    fake_gpus(3)
    lanes = lanes_of([0, 1])
    assert fill(lanes) == {0: [0], 1: [1]}
    assert [slot.devices for slot in lanes.use("1,2")] == [[1], [2]]
    assert fill(lanes) == {2: [2]}
    assert len(LockFolder().notes("hold")) == 3
    lanes.vacate(0)
    assert fill(lanes) == {}
    assert len(LockFolder().notes("hold")) == 2
    lanes.use([0])
    assert fill(lanes) == {0: [0]}


def test_a_new_group_waits_for_the_sweeps_own_trial_on_one_of_its_gpus(fake_gpus, lanes_of):
    fake_gpus(2)
    lanes = lanes_of([0])
    fill(lanes)
    lanes.use([[0, 1]])
    assert fill(lanes) == {}
    lanes.vacate(0)
    assert fill(lanes) == {1: [0, 1]}


def test_fewer_cpu_slots_run_no_more_trials_than_they_are(lanes_of):
    lanes = lanes_of(["cpu"] * 3)
    fill(lanes)
    lanes.use(["cpu"])
    lanes.vacate(0)
    assert fill(lanes) == {}
    lanes.vacate(1)
    assert fill(lanes) == {}
    lanes.vacate(2)
    assert len(fill(lanes)) == 1


@pytest.mark.parametrize("devices", ["7", "cuda", []])
def test_bad_devices_change_nothing(fake_gpus, lanes_of, devices):
    fake_gpus(2)
    lanes = lanes_of([0])
    with pytest.raises(ArgumentError):
        lanes.use(devices)
    assert fill(lanes) == {0: [0]}


def test_an_avoided_slot_is_neither_held_nor_queued_for(fake_gpus, lanes_of):
    fake_gpus(2)
    lanes = lanes_of([0, 1])
    with DeviceQueue([0]).acquire():
        assert lanes.take(ANY).slot == [1]
        assert len(LockFolder().notes("wait")) == 1
        neither = LaneRequest(avoid=frozenset({(0,), (1,)}))
        wait_until(lambda: lanes.take(neither) or not LockFolder().notes("wait"))
        assert (len(LockFolder().notes("hold")), lanes.obstacles()) == (1, [])


def needing(gib):
    return LaneRequest(memory=gib * GIB)


@pytest.mark.parametrize(("gib", "count"), [(1, 4), (17, 4), (19, 3), (30, 2), (39, 1), (200, 1)])
def test_as_many_trials_are_packed_as_fit_with_a_margin(fake_gpus, lanes_of, gib, count):
    fake_gpus(1)
    assert len(fill(lanes_of([0], "auto"), needing(gib))) == count


def test_a_trial_of_unknown_size_has_its_gpu_to_itself(fake_gpus, lanes_of):
    fake_gpus(1)
    lanes = lanes_of([0], "auto")
    assert (fill(lanes), fill(lanes, needing(1))) == ({0: [0]}, {})
    lanes.vacate(0)
    lanes.occupy(lanes.take(needing(1)).index)
    assert fill(lanes) == {}


def test_a_grant_grows_with_what_the_trial_is_seen_to_use(fake_gpus, lanes_of):
    fake_gpus(1)
    lanes = lanes_of([0], "auto")
    lanes.occupy(lanes.take(needing(10)).index)
    lanes.saw(0, 55 * GIB)
    assert len(fill(lanes, needing(10))) == 1


def test_packing_leaves_the_memory_of_a_program_that_came_later(fake_gpus, lanes_of):
    machine = fake_gpus(1)
    lanes = lanes_of([0], "auto")
    lanes.occupy(lanes.take(needing(12)).index)
    machine.set(busy=[0])
    assert fill(lanes, needing(12)) == {}
    assert "too little free memory" in lanes.obstacles()[0]


def test_packing_counts_what_a_desktop_holds(fake_gpus, lanes_of):
    fake_gpus(1).set(desktop=[0])
    assert len(fill(lanes_of([0], "auto"), needing(17))) == 3


@pytest.mark.parametrize(
    ("state", "devices", "trials_per_device"),
    [({}, ["cpu"], "auto"), ({"mig": [0]}, [0], "auto"), ({"exclusive": [0]}, [0], 2)],
)
def test_where_trials_cannot_be_packed_one_runs(
    fake_gpus, lanes_of, state, devices, trials_per_device
):
    fake_gpus(1).set(**state)
    assert len(fill(lanes_of(devices, trials_per_device), needing(1))) == 1


def test_a_packed_gpu_drains_for_someone_who_waits(fake_gpus, lanes_of):
    fake_gpus(1)
    lanes, waiter = lanes_of([0], "auto"), lanes_of([0])
    first, *others = fill(lanes, needing(1))
    lanes.vacate(first)
    for lane in others:
        assert fill(waiter) == fill(lanes, needing(1)) == {}
        lanes.vacate(lane)
    assert (fill(lanes, needing(1)), fill(waiter)) == ({}, {0: [0]})


def test_no_trial_joins_a_gpu_that_has_passed_to_another_sweep_unnoticed(fake_gpus, lanes_of):
    fake_gpus(1)
    ours, theirs = lanes_of([0], 2), lanes_of([0], 2)
    terms, descriptors = ours.occupy(ours.take(ANY).index).hold.hand_over()
    Hold.adopt(terms, list(map(os.dup, descriptors))).end()  # As its supervisor does.
    theirs.occupy(theirs.take(ANY).index)
    assert fill(ours) == {}


def test_a_silent_gpu_is_not_waited_for_and_is_used_once_it_answers(
    fake_gpus, lanes_of, monkeypatch
):
    monkeypatch.setattr(inspection, "_GLANCE_SECONDS", 0)
    machine = fake_gpus(2)
    machine.set(stuck=[0])
    lanes = lanes_of([0, 1])
    lanes.occupy(wait_until(lambda: lanes.take(ANY)).index)
    assert [note.uuids for note in LockFolder().notes("hold")] == [{uuid(1)}]
    wait_until(lambda: lanes.take(ANY) or lanes.obstacles())
    assert lanes.obstacles() == ["GPU 0 does not answer: the driver is silent about it"]
    assert LockFolder().notes("wait") == []
    machine.set(stuck=[])
    assert wait_until(lambda: lanes.take(ANY)).slot == [0]
