import os

from lightning_qdaq import DeviceQueue


def test_each_gpu_is_listed_with_its_memory_and_who_uses_it(qdaq, fake_gpus):
    fake_gpus(3).set(busy=[2])
    with DeviceQueue([1]).acquire():
        free, held, busy = qdaq("devices").out.splitlines()[2:]
    assert free.split()[-5:] == ["79.0", "of", "80.0", "GiB", "free"]
    assert "held by" in held
    assert str(os.getpid()) in held
    assert "20.0 of 80.0 GiB  computing: pid 4242" in busy


def test_a_machine_without_a_gpu_is_no_error(qdaq, fake_gpus):
    fake_gpus(0)
    result = qdaq("devices")
    assert result.status == 0
    assert "No GPU" in result.out


def test_a_broken_driver_is_not_taken_for_a_machine_without_a_gpu(qdaq, fake_gpus):
    fake_gpus(2).set(broken=True)
    result = qdaq("devices")
    assert (result.status, result.out) == (2, "")
    assert "driver" in result.err
