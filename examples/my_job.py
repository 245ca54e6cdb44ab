"""A task of your own. Race optimizers on it with `coinstep compare examples/my_job.py:task`."""

import torch
from torch import nn

import coinstep

x = torch.rand(5000, 2) * 6 - 3
y = x[:, :1].sin() * x[:, 1:].cos() + 0.05 * torch.randn(5000, 1)


def model():
    return nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
    )


task = coinstep.Task(model, data=(x, y), loss=nn.functional.mse_loss, steps=500, batch_size=64)
