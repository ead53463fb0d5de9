"""CUDA events: first with stand-ins on the CPU, then on a real GPU."""

import pickle
import time
from collections import defaultdict

import pytest
import torch

from lightning_qdaq import Timer
from lightning_qdaq.callbacks.timing import clocks
from tests.callbacks.sleepers import NAPS, Loader, Simulation, Sleeper, make_trainer
from tests.processes import in_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def gpu(monkeypatch):
    return Simulation(monkeypatch, gpu=True)


def test_the_host_waits_once_an_epoch_and_once_at_the_end(gpu):
    timer = Timer()
    make_trainer(timer, max_epochs=2).fit(Sleeper(gpu), Loader(gpu, batches=100))
    assert gpu.waits == 3
    assert timer.phases()["backward"] == pytest.approx(200 * NAPS["backward"])


def test_loading_that_overlaps_the_gpus_work_costs_nothing(gpu):
    loader = Loader(gpu, batches=10)
    loader.sleep = lambda: gpu.advance(0.05)
    gpu.naps = {"forward": 0.1}
    timer = Timer()
    make_trainer(timer).fit(Sleeper(gpu), loader)
    assert timer.phases() == pytest.approx(dict.fromkeys(NAPS, 0) | {"data": 0.05, "forward": 1})


def test_events_are_reused(gpu):
    clock = clocks.StreamClock("cuda")
    for _ in range(5000):
        gpu.launch(1)
        clock.lap("forward")
        gpu.advance(0.999)
    assert gpu.events < 300
    assert gpu.waits == 0
    clock.settle(wait=True)
    assert clock.seconds == pytest.approx({"forward": 5000})


@pytest.mark.parametrize("broken", [False, True])
def test_after_an_error_a_stuck_or_broken_gpu_is_not_waited_for(gpu, broken):
    class Model(Sleeper):
        def training_step(self, batch):
            with timer("block"):
                gpu.launch(1000 if self.global_step == 2 else 1)
            if self.global_step == 2:
                gpu.broken, gpu.waits = broken, 0
                raise ZeroDivisionError
            return self.loss(batch)

    timer = Timer()
    with pytest.raises(ZeroDivisionError):
        make_trainer(timer).fit(Model(gpu), Loader(gpu))
    assert gpu.waits == 0
    assert sum(timer.phases().values()) == pytest.approx(gpu.now)


def test_a_block_includes_its_kernels_and_waits_only_when_it_logs(gpu):
    timer = Timer()
    for _ in range(100):
        gpu.launch(5)
        with timer("block"):
            gpu.launch(2)
    assert gpu.waits == len([1, 2, 4, 8, 16, 32, 64])
    (entry,) = pickle.loads(pickle.dumps(timer)).transcript()
    assert (entry["instances"], entry["mean"]) == (100, pytest.approx(2))


def test_a_block_on_the_host_is_not_shortened_by_a_busy_gpu(gpu):
    timer = Timer()
    gpu.launch(10)
    with timer("host"):
        gpu.advance(3)
    assert timer.transcript()[0]["total"] == 3


def test_a_block_that_is_the_first_to_use_the_gpu_includes_its_kernels(gpu, monkeypatch):
    in_use, timer = [], Timer()
    monkeypatch.setattr(clocks, "_gpus_in_use", lambda: in_use)
    with timer("first"):
        in_use.append(0)
        gpu.launch(2)
    assert timer.transcript()[0]["total"] == 2


def test_a_running_stream_clock_can_be_pickled(gpu):
    assert isinstance(pickle.loads(pickle.dumps(clocks.StreamClock("cuda"))), clocks.HostClock)


def test_timing_a_block_does_not_start_cuda():
    def run():
        with Timer()("block"):
            return torch.cuda.is_initialized()

    assert in_process(run) is False


class Kernels:
    """Launches a long kernel in place of each sleep, between two events of its own.

    The Timer's events enclose these, so the tests below hold on a slow or shared GPU too.
    """

    def __init__(self):
        self.matrix = torch.rand(8192, 8192, device="cuda")
        self.events = defaultdict(list)

    def sleep(self, phase):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self.matrix @ self.matrix
        end.record()
        self.events[phase].append((start, end))

    def seconds(self, phase):
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in self.events[phase]) / 1000


@pytest.mark.gpu
def test_each_phase_includes_its_real_kernels():
    def run():
        kernels, timer = Kernels(), Timer()
        loader = Loader(kernels, batches=20)
        loader.batch = loader.batch.cuda()
        started = time.perf_counter()
        make_trainer(timer, accelerator="cuda", devices=1).fit(Sleeper(kernels), loader)
        expected = {phase: kernels.seconds(phase) for phase in NAPS}
        return timer.phases(), expected, time.perf_counter() - started

    phases, expected, wall = in_process(run)
    for phase in ("data", "forward", "backward", "optimizer"):
        assert phases[phase] >= 0.99 * expected[phase] > 0, phase
    assert sum(phases.values()) <= wall


@pytest.mark.gpu
def test_a_block_includes_its_real_kernels():
    def run():
        kernels, timer = Kernels(), Timer()
        started = time.perf_counter()
        for _ in range(7):
            with timer("block"):
                kernels.sleep("block")
        expected = kernels.seconds("block")
        return expected, timer.transcript()[0]["total"], time.perf_counter() - started

    expected, total, wall = in_process(run)
    assert 0 < 0.99 * expected <= total <= wall
