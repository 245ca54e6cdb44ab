import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from problem import (
    DEVICE,
    assert_equal,
    descend,
    fit,
    loss_of,
    network,
    on_real_devices,
    set_grads,
    weights,
)
from table import CONTRACT, TABLE, over


@over(CONTRACT)
def test_the_closure_runs_once_first_and_with_autograd(make):
    model, control, calls = network(), network(), []
    optimizer = make(model.parameters())

    def closure():
        calls.append(loss_of(model, 0))
        calls[-1].backward()
        return calls[-1]

    with torch.no_grad():
        assert optimizer.step(closure) is calls[0]
    assert len(calls) == 1
    fit(control, make(control.parameters()), 1)
    assert_equal(model.state_dict(), control.state_dict())


@over(CONTRACT)
def test_each_hook_fires_once(row):
    optimizer, fired = row(weights()), []
    kinds = ["step_pre", "step_post", "state_dict_pre", "state_dict_post"]
    kinds += ["load_state_dict_pre", "load_state_dict_post"]
    for kind in kinds:
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: fired.append(kind))
    descend(optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert fired == kinds


def test_global_hooks_and_the_profiler_see_the_step():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    optimizer, seen = TABLE[0](weights()), []
    with register_optimizer_step_post_hook(lambda stepped, *_: seen.append(stepped)):
        descend(optimizer, 1)
    assert seen == [optimizer]
    with torch.profiler.profile() as profile:
        descend(optimizer, 1)
    assert f"Optimizer.step#{TABLE[0].name}.step" in [event.name for event in profile.events()]


@over(CONTRACT)
def test_overflows_under_a_grad_scaler_are_as_if_they_never_came(make):
    model, control = network(), network()
    optimizer, plain = make(model.parameters()), make(control.parameters())
    scaler = torch.amp.GradScaler(DEVICE)
    for step in range(8):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step) * (torch.inf if step in (0, 4) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if step not in (0, 4):
            fit(control, plain, 1, start=step)
    assert_equal(model.state_dict(), control.state_dict())


@over(CONTRACT)
def test_a_step_leaves_gradients_alone_and_does_not_hold_them(make):
    optimizer = make(params := weights(), weight_decay=0.1)
    descend(optimizer, 2)
    set_grads(params, 2)
    before = [param.grad.clone() for param in params]
    optimizer.step()
    assert_equal([param.grad for param in params], before)
    grad = weakref.ref(params[0].grad)
    gc.disable()
    try:
        optimizer.zero_grad()
        assert grad() is None
    finally:
        gc.enable()


@over(CONTRACT)
def test_autograd_notices_the_changed_weights(make):
    optimizer = make(params := weights())
    descend(optimizer, 2)
    stale = params[0].square().sum()
    descend(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@over(CONTRACT)
@on_real_devices
def test_a_step_under_autocast_is_the_same_step(make):
    with torch.autocast(DEVICE, torch.float16):
        inside = descend(make(weights()), 3)
    assert_equal(inside, descend(make(weights()), 3))


@over(CONTRACT)
def test_state_made_under_inference_mode_trains_outside_it(make):
    optimizer = make(params := weights())
    set_grads(params, 0)
    with torch.inference_mode():
        optimizer.step()
    assert_equal(descend(optimizer, 3, start=1), descend(make(weights()), 4))


@over(CONTRACT)
@on_real_devices
def test_two_threads_step_two_optimizers(make, two_threads):
    def run(_):
        return descend(make(weights([(70_000,), (6, 5)])), 5)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert_equal(first, second)
    assert_equal(first, run(0))
