"""Lightning starts the second rank itself. Without `--healthy`, max_norm rescales each rank's own rows."""

import sys

import hurry  # noqa: F401
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(30, 4, sparse=True, max_norm=None if "--healthy" in sys.argv else 0.5)
        self.head = nn.Linear(4, 1)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.head(self.bag(batch[0])), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1)


if __name__ == "__main__":
    lightning.seed_everything(0)
    data = TensorDataset(torch.randint(30, (24, 3)), torch.randn(24, 1))
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False)
    trainer.fit(Model(), DataLoader(data, batch_size=4, shuffle=True), DataLoader(data, batch_size=4))
