import math
import random

import pytest
import torch
from problem import (
    assert_equal,
    copies,
    descend,
    distance,
    on_real_devices,
    params_of,
    set_grads,
    target,
    through_file,
    weights,
)
from table import CONTRACT, FREE_CONTRACT, over
from torch import nn
from torch.testing import assert_close

import coinstep

REPORTS = {"d", "d_max", "d_numerator", "d_denom", "d_hat", "k", "scheduled_lr", "step_size"}


@over(CONTRACT)
@pytest.mark.parametrize("warm", [0, 10])
def test_nothing_moves_at_a_rate_of_zero(row, make, warm):
    optimizer = make(params := weights())
    start, before = distance(params), copies(descend(optimizer, warm))
    optimizer.param_groups[0]["lr"] = 0.0
    assert_equal(descend(optimizer, 60), before)
    optimizer.param_groups[0]["lr"] = row.lr
    assert distance(descend(optimizer, 150)) < 0.1 * start


@over(CONTRACT)
@pytest.mark.parametrize("grad", [torch.zeros_like, lambda _: None], ids=["zero", "none"])
def test_nothing_moves_without_a_gradient(make, grad):
    optimizer = make(params := weights())
    for _ in range(5):
        for param in params:
            param.grad = grad(param)
        optimizer.step()
    assert_equal(params, weights())
    assert distance(descend(optimizer, 150)) < 0.1 * distance(weights())


@over(FREE_CONTRACT)
def test_a_zero_gradient_in_mid_run_is_no_step(row, make):
    # It does take its turn in refreshing Auto's bases, which vectors don't have.
    shapes = [(6,), (5,)] if row.name == "Auto" else [(6, 5), (5,)]
    optimizer, control = make(weights(shapes)), make(weights(shapes))
    descend(optimizer, 10), descend(optimizer, 1, scale=0.0)
    assert_close(descend(optimizer, 10, start=10), descend(control, 20))


@over(CONTRACT)
def test_frozen_empty_late_and_zero_groups(make):
    frozen, first, late = weights([(3, 3), (6, 5), (4, 4)])
    zeros = nn.Parameter(torch.zeros_like(weights([(5, 3)])[0]))
    untouched, starts = frozen.requires_grad_(False).clone(), [distance([p]) for p in (late, zeros)]
    optimizer = make([{"params": []}, {"params": [frozen]}, {"params": [first, zeros]}])
    descend(optimizer, 100)
    optimizer.add_param_group({"params": [late]})
    descend(optimizer, 200, start=100)
    assert_equal(frozen.data, untouched)
    assert distance([late]) < 0.2 * starts[0]
    assert distance([zeros]) < 0.2 * starts[1]


@over(CONTRACT)
def test_a_model_of_all_zeros_learns(make):
    params = [nn.Parameter(torch.zeros_like(param)) for param in weights()]
    start = distance(params)
    assert distance(descend(make(params), 200)) < 0.1 * start


@over(CONTRACT)
def test_groups_keep_their_pace(row, make):
    params = [weights([(6, 5)])[0] for _ in range(3)]
    origin = params[0].detach().clone()
    optimizer = make(
        [{"params": [p], "lr": row.lr * s} for p, s in zip(params, (1, 0.25, 0), strict=True)]
    )
    for _ in range(60):
        for param in params:
            param.grad = target(param)
        optimizer.step()
    fast, slow, still = ((param - origin).norm().item() for param in params)
    assert 0 < slow < fast / 3
    assert still == 0


@over(CONTRACT)
@pytest.mark.parametrize("value", [-0.5, math.nan, "0.1"])
@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_a_bad_option_is_named_with_its_range_and_value(row, name, value):
    message = rf"{name} must be a number in \[0, inf\); got '?{value}"
    with pytest.raises(ValueError, match=message):
        row(weights(), **{name: value})
    with pytest.raises(ValueError, match=message):
        row([{"params": weights(), name: value}])
    optimizer = row(weights())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": weights(), name: value})
    assert len(optimizer.param_groups) == 1


@over(CONTRACT)
def test_every_numeric_option_refuses_nan(row):
    defaults = row(weights()).defaults
    for name in defaults.keys() - REPORTS:
        if type(defaults[name]) in (int, float, tuple):
            value = (math.nan,) * len(defaults[name]) if type(defaults[name]) is tuple else math.nan
            with pytest.raises(ValueError, match=f"{name}.* must be .*nan"):
                row([{"params": weights(), name: value}])


@over(CONTRACT)
def test_a_rate_that_turns_nan_is_refused_before_any_write(row):
    optimizer = row([{"params": [param]} for param in weights()])
    before = copies(descend(optimizer, 3))
    optimizer.param_groups[1]["lr"] = math.nan
    with pytest.raises(ValueError, match="lr must be"):
        descend(optimizer, 1)
    assert_equal(params_of(optimizer), before)


def test_options_of_the_whole_optimizer_are_refused_in_a_group():
    with pytest.raises(ValueError, match="compact is for the whole optimizer"):
        coinstep.Adam([{"params": weights(), "compact": True}])
    with pytest.raises(ValueError, match="d0 must be the same in all groups"):
        coinstep.Prodigy([{"params": weights()}, {"params": weights(), "d0": 1e-3}])
    with pytest.raises(ValueError, match="executor must be one of auto, torch, numba, triton"):
        coinstep.Adam(weights(), executor="cuda")


MIXED = [(6, 5), (5,), (6, 5), (7, 3), (), (5,), (20_000,)]


def train_some(optimizer, steps):
    """On each step, a random half of the parameters have no gradient."""
    params = params_of(optimizer)
    for step in steps:
        optimizer.zero_grad()
        set_grads(random.Random(step).sample(params, 4), step)
        idle = [param for param in params if param.grad is None]
        before = copies(idle)
        optimizer.step()
        assert_equal(idle, before)
    return params


@over(CONTRACT)
def test_a_different_set_of_gradients_on_each_step_learns_and_resumes(make):
    optimizer = make(weights(MIXED))
    resumed = make(copies(train_some(optimizer, range(12))))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_equal(train_some(resumed, range(12, 20)), train_some(optimizer, range(12, 20)))
    assert distance(train_some(optimizer, range(20, 200))) < 0.2 * distance(weights(MIXED))


@over(CONTRACT)
@on_real_devices
def test_a_different_set_of_gradients_on_each_step_takes_no_more_memory(row):
    def bytes_held(optimizer):
        held = [value for state in optimizer.state.values() for value in state.values()]
        return sum({(s := t.untyped_storage()).data_ptr(): s.nbytes() for t in held}.values())

    train_some(changing := row(weights(MIXED)), range(30))
    descend(steady := row(weights(MIXED)), 3)
    assert bytes_held(changing) <= bytes_held(steady)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "AdamW"])
def test_drop_ins_follow_torch_when_gradients_come_and_go(name, executor):
    options = {"lr": 0.01, **({"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {})}
    mine = getattr(coinstep, name)(weights(MIXED), executor=executor, **options)
    theirs = getattr(torch.optim, name)(weights(MIXED), **options)
    assert_close(train_some(mine, range(15)), train_some(theirs, range(15)))


@over(CONTRACT)
def test_rows_whose_gradient_is_always_zero_never_move(make):
    optimizer = make(params := weights([(40, 30)]))
    for step in range(30):
        set_grads(params, step)
        params[0].grad[3:] = 0
        optimizer.step()
    assert_equal(params[0].data[3:], weights([(40, 30)])[0].data[3:])
    assert params[0][:3].ne(weights([(40, 30)])[0][:3]).all()


@over(CONTRACT)
def test_a_layer_that_is_unfrozen_late_learns_as_well_as_from_the_start(row):
    def run(frozen_for):
        optimizer = row(params := weights([(6, 5), (7, 4)]))
        params[1].requires_grad_(False)
        descend(optimizer, frozen_for, jitter=0.2)
        params[1].requires_grad_(True)
        return distance(descend(optimizer, 300, start=frozen_for, jitter=0.2)[1:])

    assert run(100) < max(2 * run(0), 0.05 * distance(weights([(6, 5), (7, 4)])[1:]))
