"""The network that ``qdaq demo`` sweeps, and its trial."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from lightning_qdaq.callbacks.timer import Timer
from lightning_qdaq.datamodules.cifar import CIFARDataModule
from lightning_qdaq.errors import DataError
from lightning_qdaq.trial import Trial


def _block(convolution: nn.Conv2d, *, pool: bool = False) -> nn.Sequential:
    # Pooling comes before normalisation, which then has a quarter of the work.
    pooling = nn.MaxPool2d(2) if pool else nn.Identity()
    return nn.Sequential(convolution, pooling, nn.BatchNorm2d(convolution.out_channels), nn.ReLU())


class SmallNet(lightning.LightningModule):
    """Four convolutions, trained with AdamW on a one-cycle schedule."""

    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.layers = nn.Sequential(
            # A stride in the first layer saves a third of the time on a CPU.
            _block(nn.Conv2d(3, 16, 4, stride=2, padding=1, bias=False)),
            _block(nn.Conv2d(16, 32, 3, padding=1, bias=False), pool=True),
            _block(nn.Conv2d(32, 64, 3, padding=1, bias=False), pool=True),
            _block(nn.Conv2d(64, 128, 3, padding=1, bias=False)),
            nn.MaxPool2d(4),
            nn.Flatten(),
            nn.Linear(128, 10),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.layers(images.contiguous(memory_format=torch.channels_last))
        return logits

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels, label_smoothing=0.1)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        images, labels = batch
        self.log("val_acc", (self(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=0.05)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.lr, total_steps=steps, pct_start=0.2, anneal_strategy="linear"
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def prepare(root: Path, download: bool) -> None:
    """Check the data once, rather than let every trial fail. This runs no torch kernel."""
    try:
        CIFARDataModule(root, download=download).prepare_data()
    except DataError as error:
        raise DataError(str(error).replace("download=True", "--download")) from None


def train(trial: Trial, **data_options: Any) -> None:
    # In so few epochs augmentation has no time to pay off.
    data = CIFARDataModule(name=trial.params["data"], recipe="none", download=False, **data_options)
    trainer = trial.trainer(max_epochs=trial.params["epochs"], callbacks=[Timer()])
    trainer.fit(SmallNet(trial.params["lr"]), datamodule=data, ckpt_path=trial.checkpoint)
