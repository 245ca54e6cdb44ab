"""The curve against exact arithmetic, torch, transformers and timm; the scheduler on resume.

Keras's curves are checked in test_keras.py, which already pays for importing Keras.
"""

import copy
import importlib.util
import io
import itertools
import math
import sys
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from coinstep.schedules import CosineDecay, Scheduler

CURVE = CosineDecay(8, floor=0.1, warmup_steps=3, restarts=2, growth=1.5, peak_decay=0.7)


def sgd(*rates):
    groups = [{"params": [torch.ones(1, requires_grad=True)], "lr": rate} for rate in rates]
    return torch.optim.SGD(groups)


def run(scheduler, steps):
    """The rates that each step of the optimizer really uses, as (steps, groups)."""
    optimizer, used = scheduler.optimizer, []
    for _ in range(steps):
        optimizer.step()
        used.append([float(group["lr"]) for group in optimizer.param_groups])
        scheduler.step()
    return np.array(used)


def through_disk(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same_curve(curve, rates, first=0):
    steps = first + np.arange(len(rates))
    np.testing.assert_allclose(curve(steps), np.ravel(rates), atol=1e-9)


def walk_cycles(curve, step):
    """The curve after its warm-up, found by walking from cycle to cycle in exact fractions."""
    time, length, cycle = Fraction(step - curve.warmup_steps), Fraction(curve.decay_steps), 0
    while time >= length and cycle != curve.restarts:
        time, length, cycle = time - length, length * Fraction(str(curve.growth)), cycle + 1
    progress = time / length if curve.after == "oscillate" else min(time / length, 1)
    height = curve.peak_decay**cycle * math.cos(math.pi * progress / 2) ** 2
    return curve.floor + (1 - curve.floor) * height


curves = st.builds(
    CosineDecay,
    decay_steps=st.integers(1, 100),
    floor=st.floats(0, 1),
    warmup_steps=st.integers(0, 20),
    restarts=st.none() | st.integers(0, 6),
    growth=st.sampled_from([1, 1.001, 1.1, 1.5, 2, 3, 10]),
    peak_decay=st.floats(0, 1),
    after=st.sampled_from(["hold", "oscillate"]),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(curves, st.lists(st.integers(20, 400), min_size=1, max_size=5))
def test_numbers_arrays_and_tensors_follow_exact_arithmetic(curve, steps):
    expected = pytest.approx([walk_cycles(curve, step) for step in steps], abs=1e-9)
    assert [curve(step) for step in steps] == expected
    assert curve(np.array(steps)).tolist() == expected
    assert curve(torch.tensor(steps)).tolist() == expected


@pytest.mark.parametrize(
    ("first", "growth", "cycles"),
    [(1, 3, 24), (7, 2, 34), (1, 10, 11), (1000, 1.1, 4), (64, 0.5, 6)],
)
def test_no_restart_is_missed_or_early(first, growth, cycles):
    curve = CosineDecay(first, restarts=None, growth=growth)
    lengths = [first * Fraction(str(growth)) ** cycle for cycle in range(cycles)]
    for begins in itertools.accumulate(lengths):
        assert curve(int(begins)) == pytest.approx(1)
        assert curve(int(begins) - 0.25) < 0.2


def test_shrinking_cycles_run_out_and_hold_the_floor():
    curve = CosineDecay(64, floor=0.1, restarts=None, growth=0.5)
    assert curve([129, 1e9]).tolist() == [0.1, 0.1]


@pytest.mark.parametrize(("decay", "warmup"), [(10, 0), (0, 10), (1, 0), (1, 1), (0, 1), (7, 3)])
@pytest.mark.parametrize("floor", [0.0, 0.1])
def test_odd_lengths_stay_in_range_and_end_on_the_floor(decay, warmup, floor):
    total = decay + warmup
    rates = run(Scheduler(sgd(1.0), CosineDecay(decay, floor, warmup)), 4 * total).ravel()
    assert ((rates[:total] > 0) & (rates[:total] <= 1)).all()
    assert (rates[total:] == floor).all()


def test_the_first_step_of_a_warm_up_moves_the_weights():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1.0)
    Scheduler(optimizer, CosineDecay(100, warmup_steps=9))
    weight.grad = torch.ones(1)
    optimizer.step()
    assert weight.item() == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("decay_steps", 0),
        ("decay_steps", -1),
        ("decay_steps", None),
        ("decay_steps", math.inf),
        ("floor", 1.5),
        ("floor", math.nan),
        ("warmup_steps", "10"),
        ("restarts", 1.5),
        ("restarts", -1),
        ("growth", 0),
        ("peak_decay", 2),
        ("after", "wrap"),
        ("warmup_start", -0.1),
    ],
)
def test_a_bad_option_is_named_with_its_value(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* got {value!r}"):
        CosineDecay(**{"decay_steps": 10, name: value})


@pytest.mark.parametrize("step", [-1, math.nan, math.inf, [3, -1], np.array([math.nan])])
def test_a_bad_step_is_refused(step):
    with pytest.raises(ValueError, match="step must be"):
        CURVE(step)


def test_numpy_options_do_not_lower_the_precision():
    assert CosineDecay(np.int64(7), floor=np.float32(0.5))(3) == CosineDecay(7, floor=0.5)(3)


def test_torch_cosine_annealing():
    theirs = lr_scheduler.CosineAnnealingLR(sgd(2.0), T_max=70, eta_min=0.2)
    assert_same_curve(CosineDecay(70, floor=0.2 / 2.0, after="oscillate"), run(theirs, 300) / 2)


@pytest.mark.parametrize("growth", [1, 2, 3])
def test_torch_warm_restarts(growth):
    theirs = lr_scheduler.CosineAnnealingWarmRestarts(sgd(1.0), 7, T_mult=growth, eta_min=0.1)
    assert_same_curve(CosineDecay(7, floor=0.1, restarts=None, growth=growth), run(theirs, 300))


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("cosine", {}, {"decay_steps": 96, "after": "oscillate"}),
        (
            "cosine_with_min_lr",
            {"min_lr_rate": 0.1},
            {"decay_steps": 96, "floor": 0.1, "after": "oscillate"},
        ),
        ("cosine_with_restarts", {"num_cycles": 4}, {"decay_steps": 96 / 4, "restarts": 3}),
    ],
)
def test_transformers(name, theirs, ours):
    from transformers import get_scheduler

    scheduler = get_scheduler(name, sgd(1.0), 10, 106, scheduler_specific_kwargs=theirs)
    assert_same_curve(CosineDecay(warmup_steps=10, warmup_start=0, **ours), run(scheduler, 300))


@pytest.fixture(scope="module")
def timm_rates():
    """Runs timm's scheduler subpackage alone, since `import timm` needs torchvision."""
    timm = importlib.util.find_spec("timm")
    assert timm, "install it with: pip install --no-deps timm"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "timm", importlib.util.module_from_spec(timm))
        module = importlib.import_module("timm.scheduler")

    def rates(**options):
        optimizer = sgd(1.0)
        scheduler = module.CosineLRScheduler(optimizer, **options)
        for step in range(300):
            scheduler.step(step)
            yield optimizer.param_groups[0]["lr"]

    return lambda **options: list(rates(**options))


def test_timm_with_its_warm_up_as_a_prefix(timm_rates):
    theirs = timm_rates(
        t_initial=21, lr_min=0.1, cycle_mul=1.5, cycle_limit=4,
        warmup_t=10, warmup_lr_init=0.01, warmup_prefix=True,
    )  # fmt: skip
    ours = CosineDecay(21, floor=0.1, growth=1.5, restarts=3, warmup_steps=10, warmup_start=0.01)
    assert_same_curve(ours, theirs)


def test_timm_with_shrinking_peaks(timm_rates):
    theirs = timm_rates(t_initial=50, cycle_decay=0.5, cycle_limit=3)
    assert_same_curve(CosineDecay(50, peak_decay=0.5, restarts=2), theirs)


def test_timm_with_its_warm_up_laid_over_the_cosine(timm_rates):
    cosine = CosineDecay(100, floor=0.1)
    ours = Scheduler(sgd(1.0), lambda step: step / 10 if step < 10 else cosine(step))
    theirs = timm_rates(t_initial=100, lr_min=0.1, warmup_t=10)
    np.testing.assert_allclose(run(ours, 300).ravel(), theirs)


@pytest.mark.parametrize(
    "order",
    [
        ("build", "load optimizer", "load scheduler"),
        ("build", "load scheduler", "load optimizer"),
        ("load optimizer", "build", "load scheduler"),
        ("build", "load scheduler"),
        ("build at step",),
        ("build at step", "load optimizer"),
        ("load optimizer", "build at step"),
    ],
    ids=", ".join,
)
@pytest.mark.parametrize("stop", [0, 2, 11, 50])
def test_any_order_of_building_and_loading_gives_the_unbroken_rates(order, stop):
    unbroken = Scheduler(sgd(1e-3, 1e-5), CURVE)
    run(unbroken, stop)
    saved = through_disk([unbroken.optimizer.state_dict(), unbroken.state_dict()])
    optimizer = sgd(1e-3, 1e-5)
    for action in order:
        if action.startswith("build"):
            resumed = Scheduler(optimizer, CURVE, stop - 1 if action == "build at step" else -1)
        elif action == "load optimizer":
            optimizer.load_state_dict(saved[0])
        else:
            resumed.load_state_dict(saved[1])
    assert resumed.get_last_lr() == unbroken.get_last_lr()
    np.testing.assert_array_equal(run(resumed, 30), run(unbroken, 30))


def test_groups_keep_their_ratio_down_to_the_floor():
    rates = run(Scheduler(sgd(1e-3, 1e-5), CURVE), 60)
    np.testing.assert_allclose(rates, np.outer(CURVE(range(60)), [1e-3, 1e-5]))
    np.testing.assert_allclose(rates[-1], [1e-4, 1e-6])


@pytest.mark.parametrize("as_rate", [float, torch.tensor])
@pytest.mark.parametrize(("options", "peak"), [({"lr": 0.25}, 0.25), ({}, 0.5)])
def test_a_group_added_later_is_scheduled_from_its_first_step(as_rate, options, peak):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=as_rate(0.5))
    scheduler = Scheduler(optimizer, CURVE)
    run(scheduler, 9)
    optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)], **options})
    expected = np.outer(CURVE(range(9, 59)), [0.5, peak])
    np.testing.assert_allclose(run(scheduler, 50), expected, rtol=1e-6)


def test_a_saved_peak_waits_for_its_group_to_be_added_again():
    unbroken, resumed = Scheduler(sgd(1e-3, 1e-5), CURVE), Scheduler(sgd(1e-3), CURVE)
    run(unbroken, 9)
    resumed.load_state_dict(unbroken.state_dict())
    resumed.optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    np.testing.assert_array_equal(run(resumed, 5), run(unbroken, 5))


def test_a_tensor_rate_stays_the_same_tensor():
    rate = torch.tensor(0.5)
    scheduler = Scheduler(sgd(rate), CURVE)
    run(scheduler, 5)
    saved = through_disk(scheduler.state_dict())
    run(scheduler, 5)
    scheduler.load_state_dict(saved)
    assert scheduler.optimizer.param_groups[0]["lr"] is rate
    assert rate.item() == pytest.approx(0.5 * CURVE(5))


def test_it_does_not_keep_the_optimizer_alive():
    optimizer = weakref.ref(Scheduler(sgd(1.0), CURVE).optimizer)
    assert optimizer() is None


def test_a_deep_copy_goes_on_alone():
    original = Scheduler(sgd(1.0), CURVE)
    run(original, 5)
    twin = copy.deepcopy(original)
    twin.optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)], "lr": 0.5})
    np.testing.assert_allclose(run(twin, 20), np.outer(CURVE(range(5, 25)), [1, 0.5]))
    assert_same_curve(CURVE, run(original, 20), first=5)


@pytest.mark.parametrize("stop", [2, 9])
def test_it_takes_its_turn_in_a_sequence_and_resumes_there(stop):
    def build():
        optimizer = sgd(1.0)
        parts = [lr_scheduler.ConstantLR(optimizer, 0.5, 5), Scheduler(optimizer, CURVE)]
        return lr_scheduler.SequentialLR(optimizer, parts, milestones=[5])

    first, second = build(), build()
    before = run(first, stop)
    second.load_state_dict(through_disk(first.state_dict()))
    rates = np.concatenate([before, run(second, 30 - stop)]).ravel()
    np.testing.assert_allclose(rates, [0.5] * 5 + CURVE(range(25)).tolist())


def test_the_first_format_of_its_state_opens():
    scheduler = Scheduler(sgd(1.0), CosineDecay(10))
    scheduler.load_state_dict({"version": 1, "last_epoch": 5, "base_lrs": [0.5]})
    assert scheduler.optimizer.param_groups[0]["lr"] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"version": 2, "last_epoch": 5, "base_lrs": [0.5]}, "upgrade coinstep"),
        ({"version": 1, "last_epoch": None, "base_lrs": [0.5]}, "saved last_epoch"),
        (lr_scheduler.StepLR(sgd(0.5), 3).state_dict(), "not the state of a coinstep.Scheduler"),
    ],
)
def test_a_foreign_state_is_refused_and_changes_nothing(state, message):
    scheduler = Scheduler(sgd(1.0), CURVE)
    with pytest.raises(ValueError, match=message):
        scheduler.load_state_dict(state)
    assert_same_curve(CURVE, run(scheduler, 5))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="optimizer must be"):
        Scheduler(CURVE, sgd(1.0))
    with pytest.raises(TypeError, match="curve must be"):
        Scheduler(sgd(1.0), 1000)
    with pytest.raises(ValueError, match="last_epoch must be"):
        Scheduler(sgd(1.0), CURVE, -2)
    with pytest.raises(ValueError, match="got nan at step 0"):
        Scheduler(sgd(1.0), lambda step: math.nan)
