"""torch.compile: the model is compiled, and the optimizer's step stays its own fused kernel."""

import torch
from torch import nn

import coinstep

torch.manual_seed(0)
inputs = torch.randn(32, 4)
targets = inputs.sin().sum(1, keepdim=True)
model = torch.compile(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)))
optimizer = coinstep.Auto(model.parameters(), total_steps=60)

losses = []
for _ in range(60):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
