"""A model that remembers the batches that it was given, for either of Lightning's packages."""

import lightning.pytorch
import torch

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Recording:
    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Linear(3, 10)
        self.seen = {"train": [], "val": [], "test": []}

    def forward(self, images):
        return self.head(images.mean((2, 3)))

    def training_step(self, batch):
        self.seen["train"].append(batch)
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.seen["val"].append(batch)

    def test_step(self, batch):
        self.seen["test"].append(batch)

    def predict_step(self, batch):
        return batch[1]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Recorder(Recording, lightning.pytorch.LightningModule):
    pass


def trainer(package=lightning.pytorch, **options):
    return package.Trainer(**{**QUIET, "max_epochs": 2, "num_sanity_val_steps": 0, **options})


def fitted(data, ckpt_path=None, **options):
    """Return the training batches of a fit."""
    model = Recorder()
    trainer(**options).fit(model, data, ckpt_path=ckpt_path)
    return model.seen["train"]
