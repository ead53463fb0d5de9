"""What ``MeanAccumulator`` and ``Timer`` cost, and how true the Timer is.

``MeanAccumulator.update`` and ``MeanMetric.update`` take turns at a run of updates with one scalar
tensor. On a GPU the clock stops when the GPU has finished.

The Timer's cost is the time of a minimal Lightning step (one linear layer, SGD, ready-made batches,
no progress bar), beside that with a callback that does nothing. Both have a logger that keeps
nothing, so the Timer works out its recent figures. The two take turns at many short fits, and the
pair of the median ratio counts: a machine's speed drifts by more than the difference. Steps are
timed from the start to the end of training, so the table that the Timer prints once is left out.

The Timer's accuracy on the CPU is its seconds per phase for a model and a loader that sleep, beside
the time that the sleeps took. The phase that is furthest off counts.

The Timer's accuracy on a GPU is its seconds per phase for a model whose phases are long kernels,
beside the same steps in a plain loop that synchronises after each phase. Timed blocks of such
kernels stand beside the time from one synchronisation before them to one after.
"""

from __future__ import annotations

import logging
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric

from benchmarks.measure import Figure, interleaved
from lightning_qdaq import MeanAccumulator, Timer

_UPDATES = 2000
_STEPS = 50  # Lightning's log_every_n_steps.
_PAIRS = 201
_NAP_SECONDS = 0.03
_COMPUTE_PHASES = ("forward", "backward", "optimizer")


class _Model(LightningModule):
    def __init__(self, net: nn.Module, optimizer: type[torch.optim.SGD | torch.optim.Adam]) -> None:
        super().__init__()
        self.net = net
        self.optimizer_class = optimizer
        self.seconds = 0.0

    def training_step(self, batch: Tensor) -> Tensor:
        return self.net(batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer_class(self.parameters(), lr=1e-6)

    def on_train_start(self) -> None:
        self.seconds = -_now(self.device)

    def on_train_end(self) -> None:
        self.seconds += _now(self.device)


class _Sleeper(_Model):
    def __init__(self) -> None:
        super().__init__(nn.Linear(4, 1), torch.optim.SGD)
        self.slept: defaultdict[str, float] = defaultdict(float)

    def sleep(self, phase: str) -> None:
        started = time.perf_counter()
        time.sleep(_NAP_SECONDS)
        self.slept[phase] += time.perf_counter() - started

    def batches(self) -> Iterator[Tensor]:
        for batch in torch.rand(_STEPS, 8, 4):
            self.sleep("data")
            yield batch

    def training_step(self, batch: Tensor) -> Tensor:
        self.sleep("forward")
        return super().training_step(batch)

    def backward(self, loss: Tensor, *_: object, **__: object) -> None:
        self.sleep("backward")
        loss.backward()

    def configure_gradient_clipping(self, *_: object, **__: object) -> None:
        self.sleep("optimizer")


def run() -> list[Figure]:
    cpu = torch.device("cpu")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # More threads only slow so small a step, and would flatter the Timer.
    try:
        return [_update_cost(cpu), _timer_cost(cpu), _sleep_accuracy(cpu)]
    finally:
        torch.set_num_threads(threads)


def run_gpu() -> list[Figure]:
    gpu = torch.device("cuda", 0)
    return [_update_cost(gpu), _timer_cost(gpu), *_timer_accuracy(gpu), _block_accuracy(gpu)]


def _update_cost(device: torch.device) -> Figure:
    value = torch.rand((), device=device)

    def microseconds(metric: Metric) -> float:
        started = _now(device)
        for _ in range(_UPDATES):
            metric.update(value)
        return (_now(device) - started) / _UPDATES * 1e6

    ours, theirs = interleaved(
        {
            "ours": partial(microseconds, MeanAccumulator().to(device)),
            "theirs": partial(microseconds, MeanMetric().to(device)),
        },
        rounds=15,
    ).values()
    work = f"MeanAccumulator.update of a scalar tensor ({device.type})"
    return Figure(work, "µs", ours, "MeanMetric", theirs, at_most=0.2)


def _timer_cost(device: torch.device) -> Figure:
    batches = [torch.rand(8, 4, device=device)] * _STEPS

    def microseconds(callback: Callback) -> float:
        model = _Model(nn.Linear(4, 1), torch.optim.SGD)
        _fit(model, batches, callback, device)
        return model.seconds / _STEPS * 1e6

    timer, empty = Timer(print_summary=False), Callback()
    pairs = [(microseconds(timer), microseconds(empty)) for _ in range(_PAIRS)]
    ours, theirs = sorted(pairs, key=lambda pair: pair[0] / pair[1])[_PAIRS // 2]
    work = f"A minimal Lightning step with Timer ({device.type})"
    return Figure(work, "µs", ours, "an empty callback", theirs, at_most=1.03)


def _sleep_accuracy(device: torch.device) -> Figure:
    timer = Timer(print_summary=False)
    for _ in range(2):  # The first round pays for imports.
        model = _Sleeper()
        _fit(model, model.batches(), timer, device)
    phases, slept = timer.phases(), model.slept
    worst = max(slept, key=lambda phase: abs(phases[phase] / slept[phase] - 1))
    work = f"Timer's least exact phase, {worst} ({device.type})"
    return Figure(work, "s", phases[worst], "its sleeps", slept[worst], at_least=1, at_most=1.05)


def _block_accuracy(device: torch.device, width: int = 8192, steps: int = 30) -> Figure:
    matrix = torch.rand(width, width, device=device)
    for _ in range(2):  # The first round pays for loading kernels and for allocations.
        timer, started = Timer(log_fn=lambda *_: None), _now(device)
        for _ in range(steps):
            with timer("block"):
                matrix @ matrix
        theirs = _now(device) - started
    work, ours = f"A block in Timer ({device.type})", timer.transcript()[0]["total"]
    return Figure(work, "s", ours, "synchronised timing", theirs, at_least=0.95, at_most=1.05)


def _timer_accuracy(device: torch.device, width: int = 8192, steps: int = 30) -> list[Figure]:
    model = _Model(nn.Sequential(*(nn.Linear(width, width) for _ in range(4))), torch.optim.Adam)
    batches = [torch.rand(width // 2, width, device=device)] * steps
    timer = Timer(print_summary=False)
    for _ in range(2):  # The first round pays for loading kernels and for allocations.
        _fit(model, batches, timer, device)
        reference = _synchronised_phases(model.to(device), batches, device)
    return [
        Figure(
            f"Timer's {phase} phase ({device.type})",
            "s",
            timer.phases()[phase],
            "synchronised timing",
            reference[phase],
            at_least=0.95,
            at_most=1.05,
        )
        for phase in _COMPUTE_PHASES
    ]


def _synchronised_phases(
    model: _Model, batches: list[Tensor], device: torch.device
) -> dict[str, float]:
    optimizer = model.configure_optimizers()
    seconds = dict.fromkeys(_COMPUTE_PHASES, 0.0)

    @contextmanager
    def timed(phase: str) -> Iterator[None]:
        started = _now(device)
        yield
        seconds[phase] += _now(device) - started

    for batch in batches:
        with timed("forward"):
            loss = model.training_step(batch)
        with timed("backward"):
            loss.backward()
        with timed("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
    return seconds


def _fit(
    model: _Model, batches: Iterable[Tensor], callback: Callback, device: torch.device
) -> None:
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            Trainer(
                accelerator=device.type,
                devices=1,
                max_epochs=1,
                callbacks=[callback],
                logger=DummyLogger(),
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(model, iter(batches))
    finally:
        logging.disable(logging.NOTSET)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
