"""The trial that every launcher runs: 100 steps of a small network, on one thread."""

from __future__ import annotations

from typing import Any

import lightning
import torch
import torch._dynamo  # An optimizer imports it. Here, no launcher pays for that once per trial.
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 100
RATES = [0.001 * (n + 1) for n in range(24)]


class Net(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.lr)


def fit(lr: float) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(32 * STEPS, 32), torch.randint(10, (32 * STEPS,)))
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Net(lr), DataLoader(data, batch_size=32))
    return trainer.callback_metrics["loss"].item()
