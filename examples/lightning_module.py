"""Lightning: return the optimizer from `configure_optimizers`. The trainer counts the steps."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import coinstep

losses = []


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch):
        inputs, targets = batch
        loss = nn.functional.mse_loss(self.net(inputs), targets)
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return coinstep.Auto(self.parameters(), total_steps=self.trainer.estimated_stepping_batches)


torch.manual_seed(0)
inputs = torch.randn(256, 4)
data = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=32)
lightning.Trainer(max_epochs=8, devices=1, barebones=True).fit(Regression(), data)
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
