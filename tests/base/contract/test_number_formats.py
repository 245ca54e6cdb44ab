import platform
from functools import cache
from statistics import median

import pytest
import torch
from problem import (
    DEVICE,
    FUSED,
    assert_equal,
    descend,
    distance,
    fit,
    network,
    noise,
    on_real_devices,
    weights,
)
from table import CONTRACT, over
from torch import nn
from torch.testing import assert_close

import coinstep

HALVES = [torch.bfloat16, torch.float16]


@cache
def ones_after(cls, grad, dtype, steps=1000, **options):
    weight = nn.Parameter(torch.ones(2000, dtype=dtype, device=DEVICE))
    optimizer = cls([weight], **options)
    weight.grad = torch.full_like(weight, grad)
    for _ in range(steps):
        optimizer.step()
    return weight.float().mean().item()


@cache
def typical_loss(row, executor, dtype=torch.float32, compact=False):
    def loss_from(start):
        optimizer = row((model := network(dtype)).parameters(), executor=executor, compact=compact)
        return fit(model, optimizer, 100, start=start, decay=True)

    return median(map(loss_from, (0, 1000, 2000)))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop", "Adagrad", "ScheduleFreeAdamW"])
def test_no_small_update_is_lost(name, dtype, executor):
    cls, options = getattr(coinstep, name), {"lr": 1e-4, "executor": executor}
    exact = ones_after(cls, 1.0, torch.float64, **options)
    assert 1 - ones_after(cls, 1.0, dtype, **options) == pytest.approx(1 - exact, rel=0.05)


@pytest.mark.parametrize("dtype", HALVES)
def test_decay_alone_is_not_lost(dtype, executor):
    mean = ones_after(coinstep.AdamW, 0.0, dtype, lr=1e-3, weight_decay=0.1, executor=executor)
    assert mean == pytest.approx(0.9999**1000, abs=0.003)


@over(CONTRACT)
@pytest.mark.parametrize(
    ("dtype", "compact"), [*((d, False) for d in HALVES), (torch.float32, True)]
)
def test_sixteen_bits_train_about_as_well_as_thirty_two(row, executor, dtype, compact):
    assert typical_loss(row, executor, dtype, compact) < 1.25 * typical_loss(row, FUSED) + 0.0005


@over(CONTRACT)
@on_real_devices
def test_float16_survives_the_ends_of_its_range(row, make):
    (weight,) = weights([(4, 4)], torch.float16)
    start, optimizer = (
        weight.detach().clone(),
        make([weight], **({"lr": 1e-6} if row.name == "SGD" else {})),
    )
    for _ in range(20):
        weight.grad = torch.tensor([0, 1e-6, 6e4, -6e4], device=DEVICE).half().repeat(4, 1)
        optimizer.step()
    assert all(t.isfinite().all() for t in [weight, *optimizer.state[weight].values()])
    assert (weight - start)[:, 2].mean() < 0 < (weight - start)[:, 3].mean()


def state_bytes(optimizer):
    return sum(
        t.nbytes for state in optimizer.state.values() for t in state.values() if t.numel() > 64
    )


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop", "Adagrad", "Muon"])
def test_bfloat16_state_is_no_larger_than_torchs(name):
    options = {"momentum": 0.9} if name == "SGD" else {}
    pair = [
        getattr(m, name)(weights([(20, 20)], torch.bfloat16), **options)
        for m in (coinstep, torch.optim)
    ]
    for optimizer in pair:
        descend(optimizer, 1)
    assert state_bytes(pair[0]) == state_bytes(pair[1]) > 0


@over([row for row in CONTRACT if row.name != "Auto"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compact_state_takes_half_the_bytes(row, dtype):
    full, compact = (row(weights([(20, 20), (90,)], dtype), compact=c) for c in (False, True))
    descend(full, 2), descend(compact, 2)
    assert 0 < 2 * state_bytes(compact) <= state_bytes(full)


def test_centered_rmsprop_stays_finite_in_bfloat16(executor):
    options = {"lr": 1e-4, "centered": True, "executor": executor}
    assert 0 < ones_after(coinstep.RMSprop, 0.37, torch.bfloat16, steps=600, **options) < 1


@over(CONTRACT)
def test_rounding_neither_reads_nor_moves_the_global_generator(make):
    results = []
    for seed in 1, 2:
        before = torch.manual_seed(seed).get_state()
        results.append(descend(make(weights(dtype=torch.bfloat16)), 5))
        assert_equal(torch.get_rng_state(), before)
    assert_equal(*results)


@over(CONTRACT)
def test_float64_keeps_its_digits(make):
    params = weights(dtype=torch.float64)
    nudged = [nn.Parameter(param.detach() + 1e-11) for param in params]
    for each in params, nudged:
        optimizer = make(each)
        for param in each:
            param.grad = noise(param.shape, 5, torch.float64).to(param.device)
        optimizer.step()
    assert_close(nudged[1] - params[1], torch.full_like(params[1], 1e-11), rtol=0.2, atol=0)


@over(CONTRACT)
@on_real_devices
def test_complex_weights_train_as_their_real_view(make):
    params = weights([(6, 5), (4, 3)], torch.complex64)
    reals = [nn.Parameter(torch.view_as_real(param.detach()).clone()) for param in params]
    optimizers = make(params), make(reals)
    for step in range(5):
        for param, real in zip(params, reals, strict=True):
            # Autograd can hand back a lazy conjugate.
            param.grad = noise(param.shape, step, param.dtype).conj()
            real.grad = torch.view_as_real(param.grad.resolve_conj())
        for optimizer in optimizers:
            optimizer.step()
    assert_close([torch.view_as_real(param) for param in params], reals)


@over(CONTRACT)
def test_dtypes_can_be_mixed_in_a_group(make):
    params = [weights([(6, 5)], dtype)[0] for dtype in (torch.float32, torch.float64, *HALVES)]
    before = [distance([param]) for param in params]
    descend(make(params), 100)
    assert all(distance([param]) < 0.5 * d for param, d in zip(params, before, strict=True))


@pytest.mark.skipif(
    DEVICE != "cpu" or platform.machine() != "x86_64", reason="only x86 is slow on subnormals"
)
def test_decaying_state_never_turns_subnormal(two_threads):
    optimizer = coinstep.Adam(weights([(100_000,)]), betas=(0.9, 0.9))
    (weight,) = descend(optimizer, 1)
    weight.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    # Left alone, an average sticks for ever at a few times the smallest subnormal.
    average = optimizer.state[weight]["exp_avg"].abs()
    assert not ((average > 0) & (average < torch.finfo().tiny)).any()
    assert (torch.full((200_000,), 1e-30) * 1e-10).gt(0).all(), "the caller's threads still flush"
