import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Net(lightning.LightningModule):
    def __init__(self, lr, on_batch):
        super().__init__()
        self.lr, self.on_batch = lr, on_batch
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

    def training_step(self, batch):
        self.on_batch(self.global_step)
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(points(), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(points(), batch_size=16)


def points():
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sum(1, keepdim=True))
