import copy
import pickle
import random
import sys
import time
from contextlib import suppress
from itertools import count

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
    through_file,
    weights,
)
from processes import Forked, finish
from safetensors.torch import load, save
from table import CONTRACT, TABLE, over
from torch.testing import assert_close

import coinstep

FORMATS = [
    (torch.float32, False),
    (torch.bfloat16, False),
    (torch.float16, False),
    (torch.float32, True),
]


def state_of(optimizer):
    return through_file(optimizer.state_dict()["state"])


@over(CONTRACT)
@pytest.mark.parametrize(("dtype", "compact"), FORMATS)
def test_a_resumed_run_is_bit_equal_and_keeps_its_dtypes(make, dtype, compact):
    unbroken = make(weights(dtype=dtype), compact=compact)
    resumed = make(copies(descend(unbroken, 7)), compact=compact)
    resumed.load_state_dict(through_file(unbroken.state_dict()))
    assert_equal(state_of(resumed), state_of(unbroken))
    assert_equal(descend(resumed, 14, start=7), descend(unbroken, 14, start=7))
    assert_equal(state_of(resumed), state_of(unbroken))


@over(CONTRACT)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@on_real_devices
def test_a_copy_goes_on_alike_and_apart(make, duplicate):
    original = make(weights(), compact=True)
    descend(original, 5)
    twin = duplicate(original)
    expected = copies(descend(original, 5, start=5))
    assert_equal(descend(twin, 5, start=5), expected)
    assert_equal(params_of(original), expected)


@over(CONTRACT)
def test_an_older_checkpoint_rewinds_a_used_optimizer(make):
    optimizer = make(params := weights())
    then, saved = copies(descend(optimizer, 5)), through_file(optimizer.state_dict())
    expected = copies(descend(optimizer, 9, start=5))
    optimizer.load_state_dict(saved)
    for param, old in zip(params, then, strict=True):
        param.data.copy_(old)
    assert_equal(descend(optimizer, 9, start=5), expected)


@over(CONTRACT)
def test_clearing_the_state_starts_afresh(make):
    optimizer = make(weights())
    fresh = make(copies(descend(optimizer, 5)))
    optimizer.state.clear()
    assert_equal(descend(optimizer, 5), descend(fresh, 5))


@over(CONTRACT)
@on_real_devices
def test_saved_state_tensors_share_no_memory_with_each_other(row):
    descend(optimizer := row(weights([(6, 5), (6, 5), (5,)])), 3)
    held = [value for state in optimizer.state_dict()["state"].values() for value in state.values()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in held}) == len(held)
    named = {str(number): tensor.cpu() for number, tensor in enumerate(held)}
    assert_equal(load(save(named)), named)


@over(CONTRACT)
@pytest.mark.parametrize("steps", [0, 7])
def test_state_that_a_wrapper_added_is_kept(row, steps):
    optimizer = row(params := weights())
    for param in params:
        optimizer.state[param].update(slow=param.detach().clone(), laps=3, log=[1.0])
    resumed = row(copies(descend(optimizer, steps)))
    resumed.load_state_dict(through_file(optimizer.state_dict()))
    assert_equal(descend(resumed, 5), descend(optimizer, 5))
    assert_equal(descend(row(weights()), 5) if not steps else params, params)
    for state, start in zip(resumed.state.values(), weights(), strict=True):
        assert_equal([state["slow"], state["laps"], state["log"]], [start.data, 3, [1.0]])


def step_until(optimizer, calls):
    """Interrupt a step at coinstep's call number `calls`. False if the step had fewer."""
    counter = count()

    def watch(frame, event, arg):
        ours = frame.f_globals.get("__name__", "").startswith("coinstep.")
        if ours and not frame.f_code.co_flags & 0x20 and next(counter) == calls:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.settrace(watch)
        try:
            optimizer.step()
        finally:
            sys.settrace(None)
        return False
    return True


@over(CONTRACT)
@pytest.mark.parametrize("before", [0, 3])
def test_what_is_saved_after_an_interrupt_at_any_point_loads_and_trains(row, before):
    descend(row(weights()), 4)
    for calls in count(0, 11 if row.name == "Auto" else 3):
        set_grads(descend(optimizer := row(weights()), before), before)
        if not step_until(optimizer, calls):
            break
        resumed = row(params := copies(params_of(optimizer)))
        resumed.load_state_dict(through_file(optimizer.state_dict()))
        start = distance(params)
        assert distance(descend(resumed, 6)) < start, calls
    assert calls > 5


@pytest.mark.parametrize("first", [40, None])
def test_a_script_that_now_asks_for_more_steps_gets_them(first):
    optimizer = coinstep.Auto(weights(), first)
    if not first:
        optimizer.finish(40)
    params, saved = descend(optimizer, 40), optimizer.state_dict()
    for asked, multiplier in (400, 1), (None, 1 / (20 if first else 40)):
        resumed = coinstep.Auto(params, asked)
        resumed.load_state_dict(saved)
        assert resumed.multipliers() == pytest.approx([multiplier])


@over(CONTRACT)
def test_loaded_state_shares_no_memory_with_its_source(make):
    a, b = make(weights()), make(weights())
    descend(a, 3)
    b.load_state_dict(a.state_dict())
    before = state_of(b)
    descend(a, 3)
    assert_equal(state_of(b), before)


def assert_refused(optimizer, saved, message):
    before, groups = state_of(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_equal(state_of(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


@over(CONTRACT)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(row):
    def trained(optimizer):
        descend(optimizer, 2)
        return optimizer.state_dict()

    optimizer = row(weights())
    good = through_file(trained(optimizer))
    assert_refused(optimizer, trained(row(weights([(6, 5), (4,)]))), r"has shape \(4,\)")
    assert_refused(optimizer, trained(row(weights([(6, 5)]))), r"hold \[1\] parameters")
    assert_refused(optimizer, {**good, "coinstep_format": 99}, "format 99.*upgrade coinstep")
    assert_refused(optimizer, {"0.weight": torch.ones(1)}, "has 'state' and 'param_groups'")
    for other in [*TABLE, torch.optim.NAdam, torch.optim.Adadelta]:
        names = {row.name, getattr(other, "name", "torch")}
        if len(names) == 2 and names != {"Adam", "AdamW"}:
            assert_refused(optimizer, trained(other(weights())), f"not from {row.name}")


@over(CONTRACT)
def test_a_checkpoint_moves_between_executors(row, executor):
    first = row(weights(dtype=torch.float64), executor=executor)
    second = row(copies(descend(first, 5)), executor="auto" if executor == "torch" else "torch")
    second.load_state_dict(through_file(first.state_dict()))
    assert_close(descend(second, 5, start=5), descend(first, 5, start=5), rtol=1e-4, atol=1e-4)


@over(CONTRACT)
@on_real_devices
def test_a_tensor_rate_stays_the_same_tensor(row, make):
    rate = torch.tensor(row.lr, device=weights()[0].device)
    optimizer, plain = make(weights(), lr=rate), make(weights())
    for each in optimizer, plain:
        scheduler = torch.optim.lr_scheduler.StepLR(each, 1, gamma=0.5)
        descend(each, 3)
        scheduler.step()
        descend(each, 3)
    assert_close(params_of(optimizer), params_of(plain), rtol=1e-3, atol=1e-3)
    saved = through_file(optimizer.state_dict())
    rate.fill_(7)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] is rate
    assert rate.item() == pytest.approx(row.lr / 2)


RUN = """
    import os, sys, time, torch
    from problem import descend, weights
    from table import TABLE

    path, steps = sys.argv[1], int(sys.argv[2])
    runs = [row(weights(dtype=dtype)) for row in TABLE for dtype in (torch.float32, torch.bfloat16)]
    done = 0
    if os.path.exists(path):
        done, saved = torch.load(path, weights_only=True)
        for run, (params, state) in zip(runs, saved):
            run.load_state_dict(state)
            for param, value in zip(run.param_groups[0]["params"], params):
                param.data.copy_(value)
    while done < steps:
        saved = [(descend(run, 3, start=done), run.state_dict()) for run in runs]
        done += 3
        torch.save((done, saved), path + ".part")
        os.replace(path + ".part", path)
"""


@on_real_devices
def test_a_run_killed_at_random_moments_ends_like_an_unbroken_one(tmp_path):
    path, steps, moments = tmp_path / "run.pt", 90, random.Random(0)

    def steps_saved():
        return torch.load(path)[0] if path.exists() else 0

    for _ in range(2):
        before, process = steps_saved(), Forked(RUN, path, steps)
        while steps_saved() == before:
            assert process.returncode is None, process.communicate(0)
            time.sleep(0.05)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
    assert 0 < steps_saved() < steps
    finish(Forked(RUN, path, steps))
    runs = [row(weights(dtype=dtype)) for row in TABLE for dtype in (torch.float32, torch.bfloat16)]
    assert_equal([params for params, _ in torch.load(path)[1]], [descend(r, steps) for r in runs])


def test_state_can_be_loaded_into_another_precision():
    full = coinstep.AdamW(weights())
    compact = coinstep.AdamW(copies(descend(full, 5)), compact=True)
    compact.load_state_dict(full.state_dict())
    assert {state["exp_avg"].dtype for state in compact.state.values()} == {torch.bfloat16}
    assert_close(descend(compact, 5), descend(full, 5), rtol=0, atol=1e-4)
