"""A regression small enough to train many times, and the plain loop that hosts are held to."""

import io

import torch
from torch import nn

STEPS = 40
HALF = STEPS // 2
_inputs = torch.randn(STEPS, 32, 4, generator=torch.Generator().manual_seed(0))
BATCHES = [(inputs, inputs.sin().mean(1, keepdim=True)) for inputs in _inputs]


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))


def loss_of(model, batch):
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)


def plain_run(row, batches=BATCHES):
    model = network()
    optimizer = row(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_learned(model):
    ratio = loss_of(model, BATCHES[0]) / loss_of(network(), BATCHES[0])
    assert ratio < 0.7, f"the loss is {ratio:.2f} of what it was"


def assert_same_weights(model, other):
    torch.testing.assert_close(list(model.parameters()), list(other.parameters()), rtol=0, atol=0)
