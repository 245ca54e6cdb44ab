import pytest
import torch
from problem import DEVICE, assert_equal, copies, descend, noise, weights
from table import FREE_CONTRACT, over
from torch import nn

import coinstep


def pretrained():
    """A wide network that has learned a task well, and the loss of a task that is close to it."""
    torch.manual_seed(0)
    layers = nn.Linear(64, 384), nn.LayerNorm(384), nn.GELU(), nn.Linear(384, 384), nn.GELU()
    model = nn.Sequential(*layers, nn.Linear(384, 8)).to(DEVICE)

    def loss(step, shift):
        x = noise((256, 64), step)
        return (model(x) - (x @ noise((64, 8), -1) / 8 + shift).tanh()).square().mean()

    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for step in range(150):
        optimizer.zero_grad()
        loss(step, 0).backward()
        optimizer.step()
    return model, lambda step: loss(step, 0.5)


@pytest.fixture(scope="module")
def trained():
    model, loss = pretrained()
    return model, loss, {name: value.clone() for name, value in model.state_dict().items()}


def losses_of(trained, build, steps):
    model, loss, start = trained
    model.load_state_dict(start)
    optimizer, losses = build(model.parameters()), [loss(10**6).item()]
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()
        losses.append(loss(10**6).item())
    return losses


@over(FREE_CONTRACT)
def test_the_first_steps_lower_a_pretrained_models_loss(row, trained):
    start, *later = losses_of(trained, row.cls, 30)
    assert max(later) < start


def test_cocob_looks_at_the_weights_again_once_its_state_is_cleared():
    descend(optimizer := coinstep.COCOB(params := weights([(64, 48)])), 1)
    params[0].data.pow_(3)
    optimizer.state.clear()
    descend(optimizer, 1)
    assert optimizer.state[params[0]]["initial_wealth"].item() == pytest.approx(8 / 48)


def test_the_published_wealth_would_wreck_that_model(trained):
    start, after = losses_of(trained, lambda params: coinstep.COCOB(params, wealth=1), 1)
    assert after > 3 * start


def test_cocob_judges_small_tensors_by_the_rest_when_it_steps_in_the_backward_pass(trained):
    def early(params):
        optimizer = coinstep.COCOB(params)
        hooks.append(optimizer.step_in_backward())
        return optimizer

    hooks = []
    losses = losses_of(trained, early, 3)
    hooks[0].remove()
    assert losses == pytest.approx(losses_of(trained, coinstep.COCOB, 3), rel=1e-4)


def test_cocobs_wealth_is_one_on_fresh_weights_and_scales_its_moves(executor):
    shapes = [(64, 48), (48,)]
    default, one = (descend(coinstep.COCOB(weights(shapes), **o), 9) for o in ({}, {"wealth": 1}))
    assert_equal(default, one)
    before = copies(params := weights(shapes))
    descend(optimizer := coinstep.COCOB(params, wealth=0.25, executor=executor), 1)
    for param, old in zip(params, before, strict=True):
        torch.testing.assert_close((param - old).abs(), torch.full_like(old, 0.0025))
        assert optimizer.game(param).wealth.eq(0.25).all()
