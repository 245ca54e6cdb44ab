"""float16 autocast with GradScaler, under one of torch's own schedulers."""

import torch
from torch import nn

import coinstep

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
inputs = torch.randn(256, 4, device=device)
targets = inputs.sin().sum(1, keepdim=True)
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)

# Without `total_steps`, Auto leaves the decay to the scheduler.
optimizer = coinstep.Auto(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=60)
scaler = torch.amp.GradScaler(device, init_scale=1024)

losses = []
for _ in range(60):
    optimizer.zero_grad()
    with torch.autocast(device, torch.float16):
        loss = nn.functional.mse_loss(model(inputs), targets)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    losses.append(loss.item())
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
