import pytest
import torch
from problem import (
    FUSED,
    assert_equal,
    copies,
    descend,
    distance,
    lower_rate,
    on_real_devices,
    set_grads,
    target,
    weights,
)
from table import CONTRACT, FREE_CONTRACT, over
from torch.testing import assert_close

import coinstep


@over(CONTRACT)
@pytest.mark.parametrize("through_data", [False, True])
def test_an_edit_survives_the_next_step(make, through_data):
    edited, control = make(weights()), make(weights())
    params, others = descend(edited, 10), descend(control, 10)
    set_grads(params, 10), set_grads(others, 10)
    with torch.no_grad():
        (params[0].data if through_data else params[0])[2] += 3
    edited.step(), control.step()
    shift = torch.zeros_like(params[0])
    shift[2] = 3
    # Auto's learned decay scales a whole matrix, edit and all, by a percent or so in a step.
    tolerance = 0.02 * 3 if isinstance(edited, coinstep.Auto) else 0.01
    assert_close(params[0] - others[0], shift, rtol=0, atol=tolerance)


@over(CONTRACT)
def test_weights_held_down_on_every_step_do_not_spoil_the_rest(row, make):
    optimizer = make(params := weights())
    start = distance(params)
    # Like its package, Prodigy needs an undisturbed start to find its step size.
    descend(optimizer, 30 if row.name == "Prodigy" else 0)
    for step in range(600):
        if step >= 450:
            lower_rate(optimizer, 600 - step)
        descend(optimizer, 1, start=step)
        params[0].data[0] = 0
        params[0].data[1].clamp_(min=0)
    assert getattr(optimizer, "skipped_steps", 0) == 0
    assert all(tensor.isfinite().all() for tensor in optimizer.state[params[0]].values())
    assert (params[0] - target(params[0]))[2:].square().sum() < 0.1 * start


@over(FREE_CONTRACT)
@pytest.mark.parametrize("dummy_step", [False, True])
def test_training_starts_from_weights_loaded_later(make, dummy_step):
    optimizer = make(params := weights(), weight_decay=0.01)
    if dummy_step:
        for param in params:
            param.grad = torch.zeros_like(param)
        optimizer.param_groups[0]["lr"] = 0.0
        optimizer.step()
        assert len(optimizer.state) == len(params)
        optimizer.param_groups[0]["lr"] = 1.0
    pretrained = weights(seed=50)
    for param, value in zip(params, pretrained, strict=True):
        param.data.copy_(value)
    assert_close(descend(optimizer, 20), descend(make(pretrained, weight_decay=0.01), 20))


@over(CONTRACT)
@on_real_devices
def test_new_memory_is_trained_and_the_old_left_alone(make):
    optimizer, control = make(weights()), make(weights())
    params = descend(optimizer, 4)
    old, before = [param.data for param in params], copies(params)
    for param in params:
        param.data = param.data.clone()
    assert_equal(descend(optimizer, 4, start=4), descend(control, 8))
    assert_equal(old, [param.data for param in before])


@over(CONTRACT)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@on_real_devices
def test_state_follows_a_change_of_dtype(make, dtype):
    optimizer, control = make(weights()), make(weights())
    for param in descend(optimizer, 4):
        param.grad, param.data = None, param.data.to(dtype)
    moved = [param.float() for param in descend(optimizer, 4, start=4)]
    assert_close(moved, descend(control, 8), rtol=0.03, atol=0.03)


@over(CONTRACT)
@on_real_devices
def test_a_resized_parameter_is_refused_before_any_write(make):
    optimizer = make([{"params": [param]} for param in weights()])
    params = descend(optimizer, 3)
    params[1].grad, params[1].data = None, params[1].data[:3]
    before = copies(params)
    with pytest.raises(ValueError, match=r"has shape \(5,\), but its parameter of shape \(3,\)"):
        descend(optimizer, 1)
    assert_equal(params, before)


@over(CONTRACT)
@on_real_devices
def test_freed_memory_is_refused(row):
    optimizer = row(params := weights(), executor=FUSED)
    descend(optimizer, 3)
    params[1].grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="'grad' tensor has been freed"):
        optimizer.step()
    descend(optimizer, 1)
