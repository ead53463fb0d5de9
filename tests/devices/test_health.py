"""A GPU that is lost, forbidden, exclusive, silent or full costs only itself."""

import os
import sys
from types import SimpleNamespace

import pynvml
import pytest

from lightning_qdaq import DeviceError, DeviceQueue, DeviceTimeoutError
from lightning_qdaq.devices import inspection, leases
from lightning_qdaq.devices.discovery import visible_gpus
from lightning_qdaq.devices.masks import cards
from lightning_qdaq.devices.memory import Memory, occupant
from lightning_qdaq.devices.nvml import is_being_asked
from lightning_qdaq.devices.slots import find_slots
from tests.fake_nvml import GIB, use_memory, uuid
from tests.processes import PATIENCE, wait_until


def take(devices="auto", timeout=0, **options):
    with DeviceQueue(devices, **options).acquire(timeout) as slot:
        return slot.devices


def fail_once(name):
    nvml = sys.modules["pynvml"]

    def fail(*arguments):
        delattr(nvml, name)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)

    setattr(nvml, name, fail)


@pytest.mark.parametrize("state", ["off_bus", "forbidden"])
@pytest.mark.parametrize("mask", [None, "0,1,2", ",".join(map(uuid, range(3)))])
def test_a_card_that_cannot_be_opened_is_named_and_the_others_keep_their_indices(
    fake_gpus, capsys, state, mask
):
    fake_gpus(3).set(**{state: [1]})
    if mask:
        os.environ["CUDA_VISIBLE_DEVICES"] = mask
    for devices in ("auto", [0, 1, 2]):
        slots = [(slot.devices, slot.gpus[0].uuid) for slot in find_slots(devices)]
        assert slots == [([0], uuid(0)), ([2], uuid(2))]
        assert "Going on without GPU 1." in capsys.readouterr().err
    assert take([[0, 1], 2]) == [2]
    with pytest.raises(DeviceError, match="GPU 1 does not answer"):
        take([1])


def test_with_every_card_lost_auto_is_not_the_cpu(fake_gpus):
    fake_gpus(1).set(off_bus=[0])
    with pytest.raises(DeviceError, match="GPU is lost"):
        find_slots("auto")


@pytest.mark.parametrize("call", ["nvmlInit", "nvmlDeviceGetCount", "nvmlDeviceGetUUID"])
def test_one_error_hides_no_gpu(fake_gpus, call):
    fake_gpus(1)
    fail_once(call)
    assert [gpu.uuid for gpu in visible_gpus()] == [uuid(0)]


def test_one_error_does_not_end_the_wait_for_the_only_gpu(fake_gpus):
    fake_gpus(1)
    fail_once("nvmlDeviceGetMemoryInfo")
    assert take(timeout=PATIENCE) == [0]


def test_the_wait_ends_when_every_gpu_keeps_failing(fake_gpus, monkeypatch):
    monkeypatch.setattr(leases, "GIVE_UP_SECONDS", 0.1)
    fake_gpus(2).set(lost=[0], prohibited=[1])
    with pytest.raises(DeviceError, match=r"GPU 0 does not answer: GPU is lost\. GPU 1 .*PROHIB"):
        take(timeout=None)


def test_a_script_passes_over_a_silent_gpu(fake_gpus, monkeypatch):
    monkeypatch.setattr(inspection, "SILENT_SECONDS", 0.1)
    machine = fake_gpus(2)
    machine.set(stuck=[0])
    assert take(timeout=PATIENCE) == [1]
    machine.set(stuck=[])
    assert take([0], timeout=PATIENCE) == [0]


@pytest.mark.parametrize("for_trials", [False, True])
def test_the_wait_ends_when_every_gpu_stays_silent(fake_gpus, monkeypatch, for_trials):
    monkeypatch.setattr(inspection, "SILENT_SECONDS", 0.05)
    monkeypatch.setattr(leases, "GIVE_UP_SECONDS", 0.1)
    machine = fake_gpus(2)
    machine.set(stuck=[0, 1])
    slots = find_slots("auto")
    claimant = leases.Claimant(slots, 0.9, "a test", for_trials=for_trials)
    try:
        with pytest.raises(DeviceError, match=r"GPU 0 does not answer.* GPU 1 does not answer"):
            wait_until(lambda: any(map(claimant.try_take, slots)))
    finally:
        machine.set(stuck=[])
        wait_until(lambda: not is_being_asked())


def test_a_card_under_wsl_is_used_without_a_name_or_a_utilization_figure(fake_gpus):
    def unknown(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)

    fake_gpus(1)
    nvml = sys.modules["pynvml"]
    nvml.nvmlDeviceGetUtilizationRates = unknown
    nvml.nvmlDeviceGetName = lambda handle: b"\xf8\x95\xa0".decode()
    assert take() == [0]
    assert [card.name for card in cards()] == ["NVIDIA GPU"]


@pytest.mark.parametrize(
    ("question", "answer"), [("nvmlDeviceGetNumaNodeId", 0), ("nvmlDeviceGetName", "GH200 480GB")]
)
def test_what_an_ended_process_leaves_on_a_numa_gpu_is_free(fake_gpus, question, answer):
    machine = fake_gpus(1)
    machine.set(hidden=[0])
    use_memory(0, 60)
    with pytest.raises(DeviceTimeoutError):
        take()
    setattr(sys.modules["pynvml"], question, lambda handle: answer)
    assert take() == [0]
    for hidden in ([], [0]):
        machine.set(busy=[0], hidden=hidden)
        with pytest.raises(DeviceTimeoutError, match="busy"):
            take()


def test_a_driver_that_hangs_at_the_start_is_an_error(fake_gpus):
    fake_gpus(1)
    nvml = sys.modules["pynvml"]
    nvml.nvmlInit = lambda: wait_until(lambda: "nvmlInit" not in vars(nvml))
    with pytest.raises(DeviceError, match="has not answered"):
        visible_gpus(patience=0.05)
    del nvml.nvmlInit


def test_any_other_process_blocks_a_gpu_in_exclusive_mode(fake_gpus):
    fake_gpus(1).set(exclusive=[0], busy=[0])
    with pytest.raises(DeviceTimeoutError, match="exclusive mode, and pid 4242"):
        take(min_free_fraction=0)


def test_a_full_gpu_is_busy_also_when_its_process_is_not_listed(fake_gpus):
    fake_gpus(1).set(busy=[0], hidden=[0])
    with pytest.raises(DeviceTimeoutError, match=r"busy with another program \(not listed here\)"):
        take()


@pytest.mark.parametrize("hidden", [[], [0]])
def test_a_desktop_does_not_block_its_card(fake_gpus, hidden):
    fake_gpus(1).set(desktop=[0], hidden=hidden)
    assert take() == [0]


def test_unlisted_memory_is_no_desktop_if_the_gpu_is_at_work(fake_gpus):
    fake_gpus(1)
    now = Memory(total=80, free=64, processes={}, is_at_work=True)
    assert "busy" in occupant(visible_gpus()[0], now, 0.9, for_trials=True)


@pytest.mark.parametrize("hidden", [[], [0]])
def test_a_script_does_not_wait_for_its_own_memory(fake_gpus, monkeypatch, hidden):
    fake_gpus(1).set(hidden=hidden)
    use_memory(0, 50)
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        get_device_properties=lambda index: SimpleNamespace(uuid=uuid(0).removeprefix("GPU-")),
        memory_reserved=lambda index: 49.5 * GIB,
    )
    slots = find_slots([0])
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    lease = leases.Claimant(slots, 0.9, "a test").try_take(slots[0])
    assert lease
    lease.release()
