"""Random shapes, strides, dtypes, options and histories: the fused path follows the torch path."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problem import DEVICE, FUSED, assert_moves_alike, copies, descend, noise, through_file, weights
from table import TABLE, over
from torch import nn
from torch.testing import assert_close

from coinstep._engine import Table
from coinstep._engine.check import disagreement
from coinstep._engine.dispatch import lane_type
from coinstep._engine.interpreter import interpret

FENCE = 7.0
OPTIONS = {
    "SGD": {"nesterov": True, "maximize": True},
    "Adam": {"amsgrad": True, "betas": (0.3, 0.9)},
    "AdamW": {"maximize": True},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "Prodigy": {"decouple": False, "d0": 0.01, "slice_p": 2},
    "COCOB": {"alpha": 5.0},
    "Muon": {"nesterov": False},
}


@st.composite
def layouts(draw):
    shape = draw(st.one_of(st.lists(st.integers(0, 5), max_size=4), st.just([16384 + 9])))
    order = draw(st.permutations(range(len(shape))))
    return shape, order, draw(st.sampled_from([1, 1, 2])), draw(st.integers(1, 5))


def fenced(layout, dtype, seed):
    """A strided view into a buffer whose other elements must stay as they are."""
    shape, order, gap, offset = layout
    strides, stride = [0] * len(shape), gap
    for dim in order:
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    buffer = torch.full((stride + offset + 40,), FENCE, dtype=dtype, device=DEVICE)
    return buffer, buffer.as_strided(shape, strides, offset).copy_(noise(shape, seed, dtype))


@over(TABLE)
@settings(max_examples=20)
@given(
    tensors=st.lists(layouts(), min_size=1, max_size=4),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    unusual=st.booleans(),
    history=st.lists(
        st.sampled_from(["step", "skip one", "save", "load", "edit", "move"]), max_size=8
    ),
)
def test_the_fused_path_follows_the_torch_path(row, tensors, dtype, unusual, history):
    options = {**OPTIONS.get(row.name, {}), "weight_decay": 0.01} if unusual else {}
    results = []
    for executor in FUSED, "torch":
        held = [fenced(layout, dtype, seed) for seed, layout in enumerate(tensors)]
        params = [nn.Parameter(view) for _, view in held]
        optimizer = row(params, executor=executor, **options)
        saved = through_file(optimizer.state_dict())
        for turn, action in enumerate(["step", *history, "step"]):
            if action in ("step", "skip one"):
                for i, (param, layout) in enumerate(zip(params, tensors, strict=True)):
                    skip = action == "skip one" and i == turn % len(params)
                    param.grad = None if skip else fenced(layout, dtype, 100 * turn + i + 50)[1]
                optimizer.step()
            elif action == "save":
                saved = through_file(optimizer.state_dict())
            elif action == "load":
                optimizer.load_state_dict(saved)
            elif action == "edit":
                params[0].data.mul_(0.5)
            else:
                held.append(fenced(tensors[-1], dtype, 0))
                params[-1].data = held[-1][1].copy_(params[-1].data)
        results.append([param.detach().clone() for param in params])
        for buffer, view in held:
            view.fill_(FENCE)
            assert buffer.eq(FENCE).all()
    # Sixteen-bit weights may round the other way on any step, as may bfloat16 matrix products.
    # For them this checks the layouts alone, and a test below checks the size of the steps.
    rounding = 2 * math.sqrt(len(history) + 2) * torch.finfo(dtype).eps
    tolerance = max(
        rounding,
        5e-3
        if row.name in ("Muon", "Auto")
        else 100 * torch.finfo(dtype).eps * (dtype.itemsize > 2),
    )
    assert_close(*results, rtol=tolerance, atol=tolerance)


FORMULAS = [
    lambda ops, a, b, c, s: a + s * b,
    lambda ops, a, b, c, s: a - s * (b * c),
    lambda ops, a, b, c, s: s * a + b / (ops.abs(c) + 1),
    lambda ops, a, b, c, s: ops.maximum(a, b) - ops.minimum(c, s),
    lambda ops, a, b, c, s: ops.lerp(a, b, s),
    lambda ops, a, b, c, s: ops.lerp(a, 2.0, s) + ops.lerp(s, b, 0.25) * ops.lerp(1.0, s, s),
    lambda ops, a, b, c, s: (1 - a) * s**2,
    lambda ops, a, b, c, s: b,
    lambda ops, a, b, c, s: s ** ops.minimum(ops.abs(a), 3.0),
    lambda ops, a, b, c, s: ops.where(s > 0, a, b),
    lambda ops, a, b, c, s: ops.where(s > 1, a, s) + 0 * a,
    lambda ops, a, b, c, s: ops.where(a > 9, b, c),
    lambda ops, a, b, c, s: ops.where((a > 0) & (b <= s) | (c >= 1), -a, ops.exp(-ops.abs(b))),
    lambda ops, a, b, c, s: a * (b * c > 0),
]
names = st.sampled_from("abc")


EXAMPLES = {FUSED: 30, "triton": 10, "torch": 300}


@pytest.mark.parametrize("executor", EXAMPLES)
def test_any_rule_means_what_the_interpreter_says(executor):
    """The torch executor works in place where it can, which must never show."""

    @settings(max_examples=EXAMPLES[executor])
    @given(
        st.lists(
            st.tuples(st.sampled_from(FORMULAS), names, names, names, names), min_size=1, max_size=6
        )
    )
    def check(lines):
        def rule(ops, x, *, s):
            first = x.a * x.b
            for formula, result, *operands in lines:
                setattr(x, result, formula(ops, *(getattr(x, name) for name in operands), s))
            return first, x.c * x.a

        row = {name: noise((19,), i, torch.float64) for i, name in enumerate("abc")}
        expected, totals = interpret(rule, {k: v.clone() for k, v in row.items()}, s=0.3)
        sums = Table({k: [v] for k, v in row.items()}, executor).run(rule, {"s": 0.3})
        assert list(map(float, sums)) == pytest.approx(list(map(float, totals)))
        assert_close(row, expected, check_stride=False)

    check()


def test_the_interpreter_does_plain_arithmetic():
    def rule(ops, x, *, s):
        x.a, x.b = ops.lerp(x.a, x.b, s), ops.where(x.a > 1, 2**x.a, ops.minimum(x.b, s))
        return (ops.exp(0 * x.a),)

    row = {"a": torch.tensor([1.0, 3.0]), "b": torch.tensor([5.0, 7.0])}
    new, totals = interpret(rule, row, s=0.25)
    assert (new["a"].tolist(), new["b"].tolist(), totals) == ([2, 4], [0.25, 8], [2])


@over(TABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_pass_of_every_optimizer_agrees_with_the_interpreter(row, dtype, monkeypatch):
    faults = []

    def run(lane, program, columns, numbers, gate, *rest):
        faults.append(disagreement(originals[type(lane)], lane, program, numbers, gate))
        return originals[type(lane)](lane, program, columns, numbers, gate, *rest)

    executors = dict.fromkeys([FUSED, "torch"])
    kinds = {lane_type(executor, torch.device(DEVICE), ()) for executor in executors}
    originals = {kind: kind.run for kind in kinds}
    for kind in kinds:
        monkeypatch.setattr(kind, "run", run)
    for executor in executors:
        descend(row(weights(dtype=dtype), executor=executor), 2)
    assert set(faults) == {None}


@over(TABLE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_sixteen_bits_the_executors_move_alike(row, dtype):
    start, options = (
        weights([(40, 20), (50,)], dtype),
        {"d0": 0.01} if row.name == "Prodigy" else {},
    )
    runs = [descend(row(copies(start), executor=e, **options), 4) for e in (FUSED, "torch")]
    assert_moves_alike(*runs, start, 0.1)


def add(ops, x):
    x.weight = x.weight + x.grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@settings(max_examples=40)
@given(exponent=st.integers(-26, 14), mantissa=st.floats(-2, 2), step=st.integers(0, 2**40))
def test_rounding_picks_a_neighbour_without_bias(dtype, executor, exponent, mantissa, step):
    value = torch.tensor(mantissa * 2.0**exponent if abs(mantissa) > 1e-3 else 0.0, device=DEVICE)
    weight = torch.zeros(20_000, dtype=dtype, device=DEVICE)
    counter = torch.tensor(step, dtype=torch.float64, device=DEVICE)
    Table({"weight": [weight], "grad": [value.repeat(20_000)], "step": [counter]}, executor).run(
        add, {}
    )
    low, high = torch.aminmax(weight)
    assert high <= torch.nextafter(low, low.new_tensor(math.inf))
    spacing = max(abs(value.item()), torch.finfo(dtype).tiny) * torch.finfo(dtype).eps
    assert weight.double().mean().item() == pytest.approx(value.item(), abs=0.02 * spacing)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_nan_and_infinity(dtype, executor):
    special = torch.tensor(
        [0x7FFFFFFF, -1, 0x7F800000, -0x800000], dtype=torch.int32, device=DEVICE
    ).view(torch.float32)
    weight = torch.zeros(4, dtype=dtype, device=DEVICE)
    Table({"weight": [weight], "grad": [special], "step": [special.new_ones(())]}, executor).run(
        add, {}
    )
    assert_close(weight.float(), special, equal_nan=True)
