"""A tiny training run that draws from every generator, for tests of seeding and resuming."""

import importlib
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


def noise():
    return random.gauss(0, 1) + float(np.random.randn()) + float(torch.randn(()))


class NoisyData(Dataset):
    def __init__(self, amplitude=0.1):
        self.amplitude = amplitude

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((4,), index / 16 + self.amplitude * noise())


def loader(amplitude=0.1, **options):
    if options.get("num_workers"):  # The test processes' default would import torch again.
        options["multiprocessing_context"] = "fork"
    return DataLoader(NoisyData(amplitude), **{"batch_size": 4, "shuffle": True, **options})


def noisy_model(package="lightning.pytorch", scheduler=None):
    class Noisy(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(
                torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1)
            )

        def on_train_start(self):
            noise()

        def on_train_epoch_start(self):
            self.target = noise()

        def on_train_epoch_end(self):
            noise()

        def training_step(self, batch, batch_idx):
            self.log("train_rising", float(self.current_epoch), on_step=False, on_epoch=True)
            return (self.net(batch).tanh() - self.target).square().mean()

        def validation_step(self, batch, batch_idx):
            self.log("val_rising", float(self.current_epoch))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
            if scheduler is None:
                return optimizer
            return {"optimizer": optimizer, "lr_scheduler": scheduler(optimizer)}

    return Noisy()


def quiet_trainer(package="lightning.pytorch", **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return importlib.import_module(package).Trainer(**{**defaults, **options})


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
