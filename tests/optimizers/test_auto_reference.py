"""The whole algorithm against its independent float64 oracle."""

import math

import numpy as np
import pytest
import torch
from auto_reference import Reference
from hypothesis import given, settings
from hypothesis import strategies as st
from problem import DEVICE, FUSED, descend, noise, target, weights
from torch import nn

import coinstep


def array(tensor):
    return tensor.detach().cpu().numpy().copy()


def towards_target(params, n, step):
    """Lines of unequal scale, so that the bases and their scaling have work to do."""
    param = params[n].detach()
    units = noise(param.shape[-1:], n).exp().reshape(param.shape[-1:])
    return units * (param - target(param) + noise(param.shape, 7 + step))


def assert_same_run(
    params, steps, executor=FUSED, scale=None, lr=None, joins=None, field=towards_target, **options
):
    start = list(map(array, params))
    reference = Reference(list(map(array, params)), **options)
    config = coinstep.AutoConfig(sampled_from=reference.huge)
    optimizer = coinstep.Auto(params, executor=executor, config=config, **options)
    for step in range(steps):
        optimizer.zero_grad()
        rate = optimizer.param_groups[0]["lr"] = lr(step) if lr else 1.0
        for n, param in enumerate(params):
            if step >= (joins or {}).get(n, 0):
                param.grad = field(params, n, step) * (scale or {}).get(step, 1)
        grads = {n: array(p.grad) for n, p in enumerate(params) if p.grad is not None}
        optimizer.step()
        reference.step(grads, rate)
    for n, track in reference.tracks.items():
        close = {"rtol": 0, "atol": 1e-5 * np.abs(track.w - start[n]).max()}
        np.testing.assert_allclose(array(params[n]), track.w, **close)
        assert optimizer.state[params[n]]["step_size"].item() == pytest.approx(track.size, 1e-5)
        with optimizer.averaged():
            np.testing.assert_allclose(array(params[n]), track.average, **close)
    return reference


def doubles(*shapes):
    return weights(shapes, torch.float64)


SHAPES = {
    "layers": [(6, 5), (6,), (6, 5), (1, 9), ()],
    "orthogonalised": [(48, 70), (130, 128)],
    "blocks of a prime side": [(131, 40), (20, 139)],
    "a table": [(600, 4)],
    "convolutions": [(5, 3, 2, 2), (7, 1, 3, 3), (1, 4, 6), (17, 16, 3, 3)],
    "experts": [(3, 16, 25), (2, 24, 24)],
    "factored": [(260, 256), (4100, 16), (100, 90), (131, 140)],
    "loose numbers": [(), (4,), (40,)],
}


@pytest.mark.parametrize("shapes", SHAPES)
def test_every_kind_of_tensor(shapes, executor):
    assert_same_run(doubles(*SHAPES[shapes]), 24, executor, total_steps=40)


@pytest.mark.parametrize("shape", [(260, 256), (257, 600), (1100, 64), (3, 150, 160)], ids=str)
def test_matrices_that_are_multiplied_in_place_by_slabs(shape, monkeypatch):
    monkeypatch.setattr("coinstep._base.matrices.HUGE_ON_CPU", 1 << 16)
    monkeypatch.setattr("coinstep._base.matrices.HUGE", 1 << 16)
    assert_same_run(doubles(shape), 4, total_steps=40)


@pytest.mark.parametrize("products", [torch.float32, torch.bfloat16])
def test_slabs_in_bfloat16_follow_float64_whichever_way_they_are_multiplied(products, monkeypatch):
    (wide,), (narrow,) = doubles((600, 520)), weights([(600, 520)])
    descend(coinstep.Auto([wide]), 1)
    monkeypatch.setattr("coinstep._base.matrices.HUGE_ON_CPU", 1 << 16)
    monkeypatch.setattr("coinstep._base.matrices.product_dtype", lambda device: products)
    descend(coinstep.Auto([narrow]), 1)
    assert (narrow - wide).norm() < 0.05 * (wide - weights([(600, 520)])[0]).norm()


@pytest.mark.filterwarnings("ignore:Auto (skipped|limited)")
@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"total_steps": 900, "weight_decay": 0.5},
        {"total_steps": 90, "epochs": 3},
        {"max_step_size": 0.01},
        {"total_steps": 90, "lr": lambda step: 0.9 ** min(step, 5)},
        {"total_steps": 90, "joins": {0: 30}},
        {"scale": {0: 1e4, 20: 1e4, 30: math.nan, 40: 1e-5}},
        {"scale": dict.fromkeys(range(50, 80), 300)},
    ],
    ids=["open", "decay", "epochs", "cap", "scheduler", "late", "spikes", "new task"],
)
def test_every_option_and_event(setting):
    assert_same_run(doubles((6, 5), (5,)), 80, **setting)


@pytest.mark.filterwarnings("ignore:Auto skipped")
@pytest.mark.parametrize("setting", [{}, {"joins": {2: 19}, "scale": {18: math.nan}}])
def test_huge_matrices_are_read_only_on_sampled_steps(setting, executor, monkeypatch):
    monkeypatch.setattr(Reference, "huge", 40)
    assert_same_run(doubles((8, 6), (6, 5), (9, 5), (50,)), 42, executor, **setting)


def test_a_game(executor, monkeypatch):
    def bilinear(params, n, step):
        """Neighbours play each other."""
        return (-1) ** n * params[n ^ 1].detach() + 0.05 * noise(params[n].shape, 9 * step + n)

    monkeypatch.setattr(Reference, "huge", 40)
    params = doubles((6, 5), (6, 5), (9, 5), (9, 5), (5,), (5,))
    assert assert_same_run(params, 120, executor, field=bilinear, total_steps=130).in_game


def test_trained_weights_and_a_new_head():
    body = noise((64, 3), 0) @ noise((3, 64), 1) + noise((64, 64), 2)
    params = [nn.Parameter(body.double() / 20), *doubles((64,), (8, 64), (2, 64))]
    assert_same_run(params, 10)


@settings(max_examples=15)
@given(st.lists(st.sampled_from([1, 2, 3, 17]), max_size=2), st.sampled_from([1, 5, 129, 523]))
def test_any_shape(leading, last):
    assert_same_run(doubles((*leading, last)), 8, "torch" if DEVICE == "cpu" else FUSED)
