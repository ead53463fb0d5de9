"""Sweeps in a launcher process of their own, and small trials for them."""

import hashlib
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_qdaq import run_sweep
from tests.processes import Call, wait_until

TERMINAL = Path("terminal.txt")


def launcher(fn, grid=None, *, output=TERMINAL, **options):
    """Start a sweep into ``out`` on two CPU slots, with its output in ``TERMINAL``."""
    options = {"devices": ["cpu", "cpu"], "out": "out", "threads": 1, "mode": "min", **options}
    return Call(run_sweep, fn, grid, output=output, **options)


def sweep(fn, grid=None, **options):
    return launcher(fn, grid, **options).result()


def sweep_until_stuck(fn, grid=None, **options):
    """A sweep whose supervisors' clocks stand still until a trial calls ``announce("stuck")``."""

    def main():
        from lightning_qdaq.process import supervisor

        supervisor.time = SimpleNamespace(
            monotonic=lambda: time.monotonic() * os.path.exists("stuck.pid")
        )
        return run_sweep(fn, grid, **{"devices": ["cpu"], "out": "out", "threads": 1, **options})

    return Call(main, output=TERMINAL).result()


def statuses(results):
    return [trial.status for trial in results]


def announce(name):
    """In a trial: tell the test that this process has come so far."""
    draft = Path(f"draft-{os.getpid()}")
    draft.write_text(str(os.getpid()))
    draft.replace(f"{name}.pid")


def announced(name):
    """The process that has called ``announce(name)``, once it has."""
    wait_until(Path(f"{name}.pid").exists)
    return int(Path(f"{name}.pid").read_text())


def hold(name, until="go"):
    """In a trial: announce, then wait for the test to create a file."""
    announce(name)
    while not os.path.exists(until):
        time.sleep(0.01)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Net(lightning.LightningModule):
    """Its weights depend on the seed through their start, dropout and shuffling."""

    def __init__(self, lr=0.1, on_epoch=None):
        super().__init__()
        self.lr, self.on_epoch = lr, on_epoch
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

    def on_train_batch_start(self, batch, index):
        if self.on_epoch and index == 1:
            self.on_epoch(self.current_epoch)

    def training_step(self, batch):
        loss = self._loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self._loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self._loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

    def train_dataloader(self):
        return DataLoader(points(), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(points(), batch_size=8)

    test_dataloader = val_dataloader

    def _loss(self, batch):
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])


def points():
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sum(1, keepdim=True))


def weights(model):
    data = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(data).hexdigest()


def train(trial, on_epoch=None, **options):
    model = Net(trial.params.get("lr", 0.1), on_epoch)
    trial.trainer(**{"max_epochs": 3, **options}).fit(model, ckpt_path=trial.checkpoint)
    return {"weights": weights(model)}


def train_but_die_once(trial, **options):
    """Is killed in the middle of its first attempt's third epoch."""
    return train(trial, lambda epoch: epoch == 2 and trial.attempt == 1 and die(), **options)
