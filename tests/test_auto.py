"""What is particular to Auto. The contract, host and distributed tests cover the rest."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problem import (
    DEVICE,
    assert_equal,
    copies,
    descend,
    distance,
    fit,
    network,
    noise,
    through_file,
    weights,
)
from torch import nn
from torch.testing import assert_close

import coinstep
from coinstep.optimizers.auto_factors import Blocks, factor_shapes, iterated_inverse_root


def step_with(optimizer, param, grad):
    """The move that one step makes."""
    before, param.grad = param.detach().clone(), grad
    optimizer.step()
    return param.detach() - before


def minimize(loss, param, steps):
    optimizer = coinstep.Auto([param], total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return loss().item()


def test_the_first_step_size_is_a_share_of_the_typical_matrix():
    params = [
        nn.Parameter(torch.full((8, 8), size, device=DEVICE)) for size in (1e-9, 0.1, 0.1, 9.0)
    ]
    optimizer = coinstep.Auto([*params, nn.Parameter(torch.zeros(8, 8, device=DEVICE))])
    assert optimizer.step_sizes() == [0]
    descend(optimizer, 1)
    assert optimizer.step_sizes() == pytest.approx([0.035], rel=0.01)


def test_a_matrix_moves_by_a_quarter_of_the_step_size_and_downhill():
    (param,) = weights([(12, 20)])
    grad = noise((12, 20), 1)
    move = step_with(coinstep.Auto([param], max_step_size=0.01), param, grad)
    assert move.square().mean().sqrt().item() == pytest.approx(0.0025, rel=1e-3)
    assert (move * grad).sum() < 0


def test_a_larger_model_starts_with_smaller_steps_but_a_longer_table_does_not():
    def first(shapes):
        optimizer = coinstep.Auto(weights(shapes))
        descend(optimizer, 1)
        return optimizer.step_sizes()[0]

    assert first([(300, 300)] * 8) == pytest.approx(first([(300, 300)]) / 8**0.72, rel=0.02)
    assert first([(50_000, 8)]) == pytest.approx(first([(500, 8)]), rel=0.05)


def test_a_table_of_large_weights_takes_longer_steps():
    table, layer = weights([(600, 4), (8, 8)])
    table.data *= 100
    before = copies([table, layer])
    descend(coinstep.Auto([table, layer]), 1)
    moves = [(p - b).square().mean().sqrt() for p, b in zip((table, layer), before, strict=True)]
    assert (moves[0] / moves[1]).item() == pytest.approx(8, rel=1e-2)


@pytest.mark.parametrize("dim", [1, 2])
def test_a_side_whitens_as_numpy_does(dim):
    samples = (torch.eye(40) + 0.1 * noise((40, 40), 0).cpu()) @ noise((40, 500), 1).cpu()
    x = samples[None] if dim == 1 else samples.T[None]
    side = Blocks(dim, torch.zeros(1, 2, 20, 20), torch.zeros(1, 2, 20, 20), torch.ones(1, 2, 20))
    side.observe(x, 1.0)
    side.refresh(x, True)
    found = side.apply(x)[0].numpy()
    halves = np.split(samples.double().numpy(), 2)
    mean = np.mean([np.diag(half @ half.T) for half in halves])
    expected, damping = [], 0.03 * (20 / 128) ** 1.5
    for half in halves:
        covariance = half @ half.T / mean
        values, vectors = np.linalg.eigh(covariance + damping * np.diag(np.diag(covariance)))
        expected.append(vectors / np.sqrt(values) @ vectors.T @ half)
    np.testing.assert_allclose(found if dim == 1 else found.T, np.vstack(expected), atol=1e-4)


@pytest.mark.parametrize("lowest", [1e-1, 1e-4, 1e-8])
def test_the_root_by_products_is_the_root_by_eigenvectors(lowest):
    vectors = torch.linalg.qr(noise((3, 24, 24), 0).double())[0]
    values = torch.logspace(math.log10(lowest), 2, 24, dtype=torch.float64, device=DEVICE)
    found = iterated_inverse_root(vectors * values @ vectors.mT, lowest, 100)
    assert_close(found, vectors * values.rsqrt() @ vectors.mT, rtol=0, atol=1e-5 / lowest**0.5)


@given(st.integers(2, 10**5), st.integers(1, 10**5))
def test_factors_cover_their_side_and_grow_only_in_proportion_to_it(length, other):
    shape = factor_shapes(length, other)["root"]
    assert math.prod(shape[:2]) == length
    assert math.prod(shape) <= length * (512 if length <= 512 else 128)


@settings(max_examples=25)
@given(st.lists(st.sampled_from([1, 2, 3, 7]), max_size=3), st.sampled_from([1, 5, 131, 256, 523]))
def test_weights_of_any_shape_learn(leading, last):
    params = weights([(*leading, last)])
    start = distance(params)
    assert distance(descend(coinstep.Auto(params, total_steps=60), 60)) < 0.1 * start + 0.01


def test_stacking_equal_shapes_changes_nothing():
    together, apart = (weights([(6, 5)] * 3, torch.float64) for _ in range(2))
    descend(coinstep.Auto(together), 20)
    descend(coinstep.Auto([{"params": [param]} for param in apart]), 20)
    assert_close(together, apart)


def test_large_matrices_resume_to_the_bit():
    shapes = [(256, 128), (256, 128), (600, 64)]
    unbroken, broken = coinstep.Auto(weights(shapes)), coinstep.Auto(weights(shapes))
    resumed = coinstep.Auto(copies(descend(broken, 9)))
    resumed.load_state_dict(through_file(broken.state_dict()))
    assert_equal(descend(resumed, 8, start=9), descend(unbroken, 17))


def test_a_matrix_whose_gradients_stop_comes_to_rest():
    idle, busy = params = weights([(6, 5), (4, 4)])
    optimizer = coinstep.Auto(params, max_step_size=0.01)
    descend(optimizer, 5)
    moves = []
    for step in range(120):
        busy.grad = noise((4, 4), step)
        moves.append(step_with(optimizer, idle, torch.zeros_like(idle)).norm())
    assert moves[-1] < 0.05 * moves[0]


@pytest.mark.parametrize("distance", [1e-2, 1, 1e2])
def test_the_bettor_finds_the_scale_of_the_problem(distance):
    (param,) = weights([(6, 5)])
    goal = param.detach() + distance * noise((6, 5), 1)
    assert minimize(lambda: (param - goal).square().mean(), param, 400) < 1e-3 * distance**2


def test_it_beats_every_rate_of_adam_on_inputs_of_unequal_scale_that_are_correlated():
    x = (noise((256, 6), 0) + 2 * noise((256, 1), 1)) * torch.logspace(-1, 2, 6, device=DEVICE)
    y = x @ (noise((6, 3), 2) / x.std(0)[:, None])

    def loss(param):
        return (x @ param - y).square().mean()

    def adam(lr):
        optimizer = torch.optim.Adam(params := weights([(6, 3)]), lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
        for _ in range(300):
            optimizer.zero_grad()
            loss(*params).backward()
            optimizer.step()
            scheduler.step()
        return loss(*params).item()

    (param,) = weights([(6, 3)])
    assert minimize(lambda: loss(param), param, 300) < min(map(adam, (0.01, 0.03, 0.1, 0.3, 1)))


def test_a_classifier_that_starts_sure_of_wrong_answers_recovers():
    x = 1000 * noise((4096, 20), 0)
    labels = (x @ noise((20, 5), 1) + 3000 * noise((4096, 5), 2)).argmax(1)
    optimizer = coinstep.Auto(params := weights([(20, 5)]), total_steps=400)
    for step in range(400):
        rows = slice(step % 32, None, 32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(x[rows] @ params[0], labels[rows]).backward()
        optimizer.step()
    assert nn.functional.cross_entropy(x @ params[0], labels) < math.log(5)


def test_the_schedule_rises_holds_falls_and_warns_past_its_end():
    optimizer, multipliers = coinstep.Auto(weights(), total_steps=100), []

    def step(number):
        descend(optimizer, 1, start=number)
        multipliers.append(
            optimizer.step_sizes()[0] / float(optimizer.param_groups[0]["step_size"])
        )

    for number in range(100):
        step(number)
    with pytest.warns(UserWarning, match="past total_steps=100") as caught:
        step(100), step(101)
    assert len(caught) == 1
    expected = np.interp(range(1, 103), [0, 4, 30, 99], [0.2, 1, 1, 1 / 70])
    assert multipliers == pytest.approx(expected)


def test_without_total_steps_there_is_no_decay():
    optimizer = coinstep.Auto(weights())
    descend(optimizer, 50)
    assert optimizer.step_sizes() == [float(optimizer.param_groups[0]["step_size"])]


@pytest.mark.parametrize("lr", [1.0, torch.tensor(1.0)])
def test_a_scheduler_on_top_of_total_steps_gets_one_warning(lr):
    optimizer = coinstep.Auto(weights(), total_steps=50, lr=lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def run():
        for _ in range(5):
            descend(optimizer, 1)
            scheduler.step()

    with pytest.warns(UserWarning, match="decay applies twice") as caught:
        run()
    assert len(caught) == 1


def test_a_cap_holds_for_its_group_and_does_not_inflate_the_others():
    capped, free = weights([(6, 5), (4, 4)])
    optimizer = coinstep.Auto([{"params": [capped], "max_step_size": 1e-3}, {"params": [free]}])
    before = capped.detach().clone()
    descend(optimizer, 200)
    assert (capped - before).square().mean().sqrt() <= 200 * 0.25e-3 * 1.001
    sizes = [float(group["step_size"]) for group in optimizer.param_groups]
    assert sizes[0] == 1e-3
    assert 1e-3 < sizes[1] < 0.5


def test_lifting_a_cap_releases_no_stored_wealth():
    optimizer = coinstep.Auto(weights(), max_step_size=1e-4)
    descend(optimizer, 100)
    optimizer.param_groups[0]["max_step_size"] = None
    descend(optimizer, 1, start=100)
    assert 1e-4 < optimizer.step_sizes()[0] < 2e-4


def test_weight_decay_is_decoupled():
    plain, decayed = weights([(6, 5)]), weights([(6, 5)])
    start = plain[0].detach().clone()
    descend(coinstep.Auto(plain, max_step_size=0.01), 1)
    descend(coinstep.Auto(decayed, max_step_size=0.01, weight_decay=2), 1)
    assert_close(decayed[0] - plain[0], -0.02 * start)


def test_a_root_is_found_even_if_eigh_fails(monkeypatch):
    def fail(_):
        raise torch.linalg.LinAlgError

    expected = fit(model := network(), coinstep.Auto(model.parameters()), 10)
    monkeypatch.setattr(torch.linalg, "eigh", fail)
    found = fit(model := network(), coinstep.Auto(model.parameters()), 10)
    assert found == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    ("option", "value"), [("total_steps", 0), ("total_steps", 1e-3), ("max_step_size", 0)]
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(ValueError, match=option):
        coinstep.Auto(weights(), **{option: value})
