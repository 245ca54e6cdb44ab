"""Small problems that the optimizer tests share."""

import io
import os
from functools import cache

import pytest
import torch
from torch import nn

DEVICE = os.environ.get("COINSTEP_TEST_DEVICE", "cpu")
SPLIT = bool(os.environ.get("COINSTEP_TEST_TWO_DEVICES"))
"""Whether `weights` puts its tensors on two devices in turn."""
FUSED = {"cpu": "numba", "cuda": "triton"}.get(DEVICE, "torch")
if DEVICE == "sim":
    import stand_in

    stand_in.Factory().__enter__()
on_real_devices = pytest.mark.skipif(
    DEVICE == "sim", reason="a wrapper tensor can't stand in for a real device here"
)
if os.environ.get("COINSTEP_TEST_NO_BFLOAT16"):
    # As on a processor without bfloat16 instructions, where matrix products are float32.
    _found = {k: v for k, v in torch.cpu.get_capabilities().items() if "bf16" not in k}
    torch.cpu.get_capabilities = lambda: _found


def noise(shape, seed, dtype=torch.float32):
    wide = dtype if dtype.is_complex else torch.float32
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=wide)
    return drawn.to(DEVICE, dtype)


def weights(shapes=((6, 5), (5,)), dtype=torch.float32, seed=0):
    drawn = [0.5 * noise(shape, seed + i, dtype) for i, shape in enumerate(shapes)]
    return [nn.Parameter(x.to(f"{DEVICE}:{i % 2}") if SPLIT else x) for i, x in enumerate(drawn)]


def copies(params):
    return [nn.Parameter(param.detach().clone()) for param in params]


def target(param):
    return 0.5 * noise(param.shape, 1000 + param.numel(), param.dtype).to(param.device)


def distance(params):
    with torch.no_grad():
        return sum(
            (param - target(param)).abs().cpu().double().square().sum().item() for param in params
        )


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(params, step, scale=1.0, jitter=0.02):
    """Noisy gradients of a bowl, in the layout of each parameter."""
    for param in params:
        jolt = jitter * noise(param.shape, step, param.dtype).to(param.device)
        grad = param.detach() - target(param) + jolt
        param.grad = torch.empty_like(param).copy_(scale * grad)


def descend(optimizer, steps, start=0, **options):
    params = params_of(optimizer)
    for step in range(start, start + steps):
        set_grads([param for param in params if param.requires_grad], step, **options)
        optimizer.step()
    return params


def network(dtype=torch.float32):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(DEVICE, dtype)


@cache
def batch(step):
    x = noise((32, 8), step)
    return x, (x @ noise((8, 4), 999) / 3).tanh()


def loss_of(model, step):
    (x, y), dtype = batch(step), next(model.parameters()).dtype
    return (model(x.to(dtype)).float() - y).square().mean()


def lower_rate(optimizer, steps_left):
    """Once a step, for a linear decay. At a constant rate the last loss is mostly noise."""
    for group in optimizer.param_groups:
        group["lr"] *= steps_left / (steps_left + 1)


def fit(model, optimizer, steps, start=0, scale=1.0, decay=False):
    """Train, and return the loss on a batch that is never trained on."""
    for step in range(start, start + steps):
        if decay:
            lower_rate(optimizer, steps - (step - start))
        optimizer.zero_grad()
        (scale * loss_of(model, step)).backward()
        optimizer.step()
    return loss_of(model, 10**6).item()


def through_file(thing):
    buffer = io.BytesIO()
    torch.save(thing, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_moves_alike(mine, theirs, start, tolerance):
    """The two differ by at most a share of the distance that `theirs` has come."""
    moves = [
        torch.cat([(p.double() - s.double()).flatten() for p, s in zip(ps, start, strict=True)])
        for ps in (mine, theirs)
    ]
    assert (moves[0] - moves[1]).norm() <= tolerance * moves[1].norm()
