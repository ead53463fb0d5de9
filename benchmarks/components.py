"""What ``MeanAccumulator`` and ``Timer`` cost, and how true the Timer is on a GPU.

``MeanAccumulator.update`` and ``MeanMetric.update`` take turns at a run of updates with one scalar
tensor. On a GPU the clock stops when the GPU has finished.

The Timer's cost is the time of a minimal Lightning step (one linear layer, SGD, ready-made batches,
no logger, no progress bar), beside that with a callback that does nothing. The two take turns at
many short fits, and the pair of the median ratio counts: a machine's speed drifts by more than the
difference. Steps are timed from the start to the end of training, so the table that the Timer
prints once is left out.

The Timer's accuracy on a GPU is its seconds per phase for a model whose phases are long kernels,
beside the same steps in a plain loop that synchronises after each phase.
"""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric

from benchmarks.measure import Figure, interleaved
from lightning_qdaq import MeanAccumulator, Timer

_UPDATES = 2000
_STEPS = 50
_PAIRS = 201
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


def run() -> list[Figure]:
    cpu = torch.device("cpu")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # More threads only slow so small a step, and would flatter the Timer.
    try:
        return [_update_cost(cpu), _timer_cost(cpu)]
    finally:
        torch.set_num_threads(threads)


def run_gpu() -> list[Figure]:
    gpu = torch.device("cuda", 0)
    return [_update_cost(gpu), _timer_cost(gpu), *_timer_accuracy(gpu)]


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
    return Figure(work, "µs", ours, "MeanMetric", theirs, at_most=0.333)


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


def _fit(model: _Model, batches: list[Tensor], callback: Callback, device: torch.device) -> None:
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            Trainer(
                accelerator=device.type,
                devices=1,
                max_epochs=1,
                callbacks=[callback],
                logger=False,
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
