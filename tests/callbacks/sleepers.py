"""Models and loaders that sleep in each phase, and ledgers of how long the sleeps took."""

import time
from collections import defaultdict
from functools import partial

import lightning.pytorch
import torch

from lightning_qdaq.callbacks.timing import clocks, phases

BATCH_SIZE = 4
_VALIDATING = ("validate", "sanity_check")
NAPS = {
    "data": 0.016,
    "forward": 0.03,
    "backward": 0.022,
    "optimizer": 0.026,
    "validation": 0.02,
    "other": 0.018,
}


class Ledger:
    def __init__(self, naps=NAPS):
        self.naps = naps
        self.slept = defaultdict(float)

    def sleep(self, phase):
        started = time.perf_counter()
        time.sleep(self.naps.get(phase, 0))
        self.slept[phase] += time.perf_counter() - started


class Simulation(Ledger):
    """Stands in for the clock and for CUDA. Time passes only in sleeps and in waits for the GPU.

    With ``gpu``, each sleep is a kernel instead: it is queued, and the host goes on at once.
    """

    def __init__(self, monkeypatch, naps=NAPS, gpu=False):
        super().__init__(naps)
        self.gpu, self.broken = gpu, False
        self.now = self.busy_until = 0.0
        self.waits = self.events = 0
        for module in (clocks, phases):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)
        if gpu:
            monkeypatch.setattr(phases, "clock_for", clocks.StreamClock)
            monkeypatch.setattr(clocks, "_gpus_in_use", lambda: [0])
            monkeypatch.setattr(torch.cuda, "Event", partial(_Event, self))
            monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "stream")
            monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: self.wait())

    def sleep(self, phase):
        self.slept[phase] += self.naps.get(phase, 0)
        (self.launch if self.gpu else self.advance)(self.naps.get(phase, 0))

    def advance(self, seconds):
        self.now += seconds

    def launch(self, seconds):
        self.busy_until = max(self.now, self.busy_until) + seconds

    def wait(self, until=None):
        until = self.busy_until if until is None else until
        self.waits += until > self.now
        self.now = max(self.now, until)


class _Event:
    def __init__(self, simulation, *, enable_timing):
        assert enable_timing
        self.simulation = simulation
        simulation.events += 1

    def record(self, stream):
        if self.simulation.broken:
            raise RuntimeError("CUDA error: device-side assert triggered")
        self.at = max(self.simulation.now, self.simulation.busy_until)

    def query(self):
        return self.at <= self.simulation.now

    def synchronize(self):
        self.simulation.wait(self.at)

    def elapsed_time(self, end):
        assert self.query(), "CUDA refuses to read an event that has not happened"
        assert end.query(), "CUDA refuses to read an event that has not happened"
        return 1000 * (end.at - self.at)

    def __reduce__(self):
        raise TypeError("cannot pickle an event")


class Stream:
    """A loader with no length, from which Lightning fetches one batch ahead."""

    def __init__(self, ledger, phase="data", batches=4):
        self.sleep, self.batches = partial(ledger.sleep, phase), batches
        self.batch = torch.ones(BATCH_SIZE, 1)

    def __iter__(self):
        for _ in range(self.batches):
            self.sleep()
            yield self.batch


class Loader(Stream):
    def __len__(self):
        return self.batches


class SlowOptimizer(torch.optim.Optimizer):
    """Sleeps before and after each of its calls of the closure."""

    def __init__(self, parameters, ledger, closures=1):
        super().__init__(parameters, {"lr": 0.1})
        self.ledger, self.closures = ledger, closures

    def step(self, closure=None):
        for _ in range(self.closures):
            self.ledger.sleep("optimizer")
            if closure is not None:
                closure()
        self.ledger.sleep("optimizer")


class Sleeping:
    """A model for either import name. Its hooks outside the steps sleep as ``"other"``."""

    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger
        self.weight = torch.nn.Parameter(torch.ones(1))

    def loss(self, batch):
        self.ledger.sleep("forward")
        return (self.weight * batch).pow(4).sum()

    def training_step(self, batch):
        return self.loss(batch)

    def test_step(self, batch):
        return self.loss(batch)

    def predict_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.ledger.sleep("validation")

    def backward(self, loss):
        self.ledger.sleep("backward")
        loss.backward()

    def configure_optimizers(self):
        return SlowOptimizer(self.parameters(), self.ledger)

    def configure_gradient_clipping(self, optimizer, **_):
        self.ledger.sleep("optimizer")

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        self.ledger.sleep("validation" if self.trainer.state.stage in _VALIDATING else "data")
        return batch

    def _elsewhere(self, *_):
        self.ledger.sleep("other")

    on_fit_start = on_train_start = on_train_epoch_start = on_train_batch_end = _elsewhere
    on_train_epoch_end = on_validation_end = on_test_epoch_end = on_predict_start = _elsewhere


class Sleeper(Sleeping, lightning.pytorch.LightningModule):
    pass


def make_trainer(*callbacks, package=lightning.pytorch, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **defaults | options)
