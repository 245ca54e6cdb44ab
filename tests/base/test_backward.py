"""Stepping during the backward pass."""

import math
import weakref

import pytest
import torch
from problem import DEVICE, assert_equal, fit, loss_of, network
from table import TABLE, over
from torch import nn

import coinstep

NEED_ALL_GRADIENTS = ("Auto", "KT", "Prodigy")


@over([row for row in TABLE if row.name not in NEED_ALL_GRADIENTS])
def test_it_trains_as_an_ordinary_step_does_across_a_load(make):
    model, control = network(), network()
    optimizer = make(model.parameters())
    with optimizer.step_in_backward():
        fit(model, optimizer, 4)
        optimizer.load_state_dict(optimizer.state_dict())
        fit(model, optimizer, 4, start=4)
    fit(model, optimizer, 2, start=8)
    fit(control, make(control.parameters()), 10)
    torch.testing.assert_close(model.state_dict(), control.state_dict())


@over([row for row in TABLE if row.name in NEED_ALL_GRADIENTS])
def test_optimizers_that_need_all_gradients_refuse(row):
    with pytest.raises(RuntimeError, match="needs all the gradients"):
        row(network().parameters()).step_in_backward()


def test_a_loop_that_never_calls_step_trains_alike():
    model, control = network(), network()
    coinstep.ScheduleFreeAdamW(model.parameters()).step_in_backward()
    for step in range(5):
        model.zero_grad()
        loss_of(model, step).backward()
    fit(control, coinstep.ScheduleFreeAdamW(control.parameters()), 5)
    assert_equal(model.state_dict(), control.state_dict())


def test_only_one_gradient_is_held_at_a_time():
    model, grads, alive = network(), [], []

    def note(param):
        grads.append(weakref.ref(param.grad))
        alive.append(sum(grad() is not None for grad in grads))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    optimizer = coinstep.AdamW(model.parameters())
    optimizer.step_in_backward()
    fit(model, optimizer, 3)
    assert alive == [1] * 12


@pytest.mark.parametrize(
    "use",
    [
        lambda model, _: loss_of(model, 1).backward(),
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1.0),
    ],
    ids=["accumulation", "clip_norm", "clip_value"],
)
def test_uses_that_need_the_gradients_raise(use):
    model = network()
    optimizer = coinstep.AdamW(model.parameters())
    optimizer.step_in_backward()
    loss_of(model, 0).backward()
    before = [param.detach().clone() for param in model.parameters()]
    with pytest.raises(RuntimeError, match="already applied and freed"):
        use(model, optimizer)
    assert_equal([param.data for param in model.parameters()], before)


def test_a_grad_scaler_raises():
    model, scaler = network(), torch.amp.GradScaler(DEVICE)
    optimizer = coinstep.AdamW(model.parameters())
    optimizer.step_in_backward()
    scaler.scale(loss_of(model, 0)).backward()
    with pytest.raises(RuntimeError, match="already applied and freed"):
        scaler.step(optimizer)


def test_groups_added_and_weights_unfrozen_later_are_trained():
    model, control = network(), network()
    for each, early in (model, True), (control, False):
        each[0].bias.requires_grad_(False)
        optimizer = coinstep.SGD(each[0].parameters(), lr=0.1)
        if early:
            optimizer.step_in_backward()
        optimizer.add_param_group({"params": each[2].parameters()})
        each[0].bias.requires_grad_(True)
        fit(each, optimizer, 3)
    assert_equal(model.state_dict(), control.state_dict())


def test_cocob_still_skips_a_bad_batch():
    model, control = network(), network()
    optimizer = coinstep.COCOB(model.parameters())
    optimizer.step_in_backward()
    fit(model, optimizer, 5)
    with pytest.warns(UserWarning, match="skipped a step"):  # noqa: PT031  (late on a GPU)
        fit(model, optimizer, 1, scale=math.nan)
        fit(model, optimizer, 1, start=5)
    fit(control, coinstep.COCOB(control.parameters()), 6)
    assert_equal(model.state_dict(), control.state_dict())
