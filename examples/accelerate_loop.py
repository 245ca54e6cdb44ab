"""Accelerate with gradient accumulation: `total_steps` counts updates, not batches."""

import math

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import coinstep

torch.manual_seed(0)
inputs = torch.randn(256, 4)
data = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=16)
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))
epochs, accumulation = 8, 2

accelerator = Accelerator(gradient_accumulation_steps=accumulation)
# Prepared first, since each process then sees only its share of the batches.
data = accelerator.prepare(data)
updates = epochs * math.ceil(len(data) / accumulation)
optimizer = coinstep.Auto(model.parameters(), total_steps=updates)
model, optimizer = accelerator.prepare(model, optimizer)

losses = []
for _ in range(epochs):
    for inputs, targets in data:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
accelerator.print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
