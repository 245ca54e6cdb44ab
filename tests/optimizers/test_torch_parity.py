"""The drop-ins against torch.optim, over torch's own grids of options."""

import copy
import inspect

import pytest
import torch
from hypothesis import settings
from problem import DEVICE, copies, descend, noise, through_file, weights
from torch.optim._muon import _zeropower_via_newtonschulz as torchs_iteration
from torch.testing import assert_close
from torch.testing._internal.common_optimizers import optim_db

import coinstep
from coinstep.directions.newton_schulz import orthogonalize

# Importing torch's grids has replaced our profile with torch's own.
settings.load_profile("quick")

NAMES = ("SGD", "Adagrad", "RMSprop", "Adam", "AdamW")
SHAPES = ((7, 5), (33,), (), (2, 3, 4))


def grid(*names):
    return [
        pytest.param(info.optim_cls, case.kwargs, id=f"{name}-{case.desc}")
        for info in optim_db
        if (name := info.optim_cls.__name__) in names
        for case in info.optim_inputs_func(device="cpu", dtype=torch.float32)
    ]


def ours(peer):
    return getattr(coinstep, peer.__name__)


def step_both(first, second, steps):
    for step in steps:
        for optimizer in first, second:
            for i, param in enumerate(optimizer.param_groups[0]["params"]):
                # Missing gradients make the step counts differ.
                skip = (step + i) % 4 == 3
                param.grad = None if skip else noise(param.shape, 10 * step + i, param.dtype)
            optimizer.step()


def assert_same_run(mine, theirs):
    assert_close(mine.param_groups[0]["params"], theirs.param_groups[0]["params"])
    assert_close(mine.state_dict()["state"], theirs.state_dict()["state"], check_device=False)


@pytest.mark.parametrize("name", [*NAMES, "Muon"])
def test_arguments_and_defaults_are_torchs(name):
    def described(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    peer, params = getattr(torch.optim, name), weights([(2, 2)])
    assert described(ours(peer))[:-2] == described(peer)
    assert (
        ours(peer)(params).state_dict()["param_groups"] == peer(params).state_dict()["param_groups"]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize(("peer", "options"), grid(*NAMES))
def test_weights_and_state_match(peer, options, dtype, executor):
    params = weights(SHAPES, dtype)
    mine = ours(peer)(params, executor=executor, **copy.deepcopy(options))
    theirs = peer(copies(params), foreach=False, **copy.deepcopy(options))
    step_both(mine, theirs, range(8))
    assert_same_run(mine, theirs)


@pytest.mark.parametrize(("peer", "options"), grid(*NAMES))
def test_checkpoints_cross_in_both_directions(peer, options):
    options = {**options, "foreach": False}
    mine, theirs = ours(peer)(weights(SHAPES), **options), peer(weights(SHAPES), **options)
    step_both(mine, theirs, range(4))
    from_mine, from_theirs = through_file(mine.state_dict()), through_file(theirs.state_dict())
    mine = ours(peer)(mine.param_groups[0]["params"])
    unbroken, theirs = theirs, peer(copies(theirs.param_groups[0]["params"]))
    mine.load_state_dict(from_theirs)
    theirs.load_state_dict(from_mine)
    step_both(mine, theirs, range(4, 8))
    step_both(unbroken, peer(weights()), range(4, 8))
    assert_same_run(mine, unbroken)
    assert_same_run(theirs, unbroken)


@pytest.mark.parametrize("name", NAMES)
def test_hints_are_accepted_and_differentiable_is_refused(name):
    cls = getattr(coinstep, name)
    plain = descend(cls(weights()), 3)
    for hint in {"foreach", "fused", "capturable"} & inspect.signature(cls).parameters.keys():
        assert_close(descend(cls(weights(), **{hint: True}), 3), plain)
    with pytest.raises(ValueError, match="differentiable=True is not supported"):
        cls(weights(), differentiable=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_parameter_listed_twice_is_stepped_twice(name, executor):
    (mine,), (theirs,) = weights([(40000,)]), weights([(40000,)])
    with pytest.warns(UserWarning, match="duplicate"):
        pair = (
            getattr(coinstep, name)([mine, mine], executor=executor),
            getattr(torch.optim, name)([theirs, theirs], foreach=False),
        )
    for optimizer in pair:
        descend(optimizer, 3)
    assert_close(mine, theirs)


def test_muon_takes_the_unclamped_rate_of_later_torches():
    start = weights([(4, 36)])
    usual, unclamped = (
        descend(coinstep.Muon(copies(start), 0.1, 0, adjust_lr_fn=rule), 1)[0] - start[0]
        for rule in (None, "spectral_unclamped")
    )
    assert_close(unclamped, usual / 3)


def test_options_can_be_switched_on_in_mid_run(executor):
    mine = coinstep.SGD(weights(), lr=0.1, dampening=0.5, executor=executor)
    theirs = torch.optim.SGD(weights(), lr=0.1, dampening=0.5)
    for optimizer in mine, theirs:
        descend(optimizer, 3)
        optimizer.param_groups[0].update(momentum=0.9, weight_decay=0.1)
        descend(optimizer, 3)
    assert_same_run(mine, theirs)


@pytest.mark.parametrize(("peer", "options"), grid("Muon"))
def test_muon_matches_within_the_error_of_bfloat16_products(peer, options, executor):
    start = weights([(24, 16), (16, 64), (48, 8), (24, 16)])
    mine = coinstep.Muon(copies(start), executor=executor, **options)
    theirs = peer(copies(start), **options)
    step_both(mine, theirs, range(5))
    assert_close(mine.state_dict()["state"], theirs.state_dict()["state"])
    pairs = zip(
        mine.param_groups[0]["params"], theirs.param_groups[0]["params"], start, strict=True
    )
    for a, b, origin in pairs:
        assert (a - b).norm() <= 0.04 * (b - origin).norm()
    mine.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(mine.state_dict())


@pytest.mark.parametrize("shape", [(16, 4), (2, 300), (64, 64), (128, 512), (192, 384), (600, 200)])
@pytest.mark.parametrize("decades", [0, 3, 100])
def test_orthogonalising_is_as_near_the_exact_iteration_as_torchs(shape, decades):
    (a, b, c), rank = (3.4445, -4.775, 2.0315), min(shape)
    spectrum = torch.logspace(0, -decades, rank, device=DEVICE)
    stack = noise((6, shape[0], rank), 0) * spectrum @ noise((6, rank, shape[1]), 1)
    # Outlier channels put the weight of a matrix on a few of its lines.
    for matrix, lines, factor in zip(stack, (1, 3, 40, 60), (30, 10, 30, 3), strict=False):
        (matrix if shape[0] < shape[1] else matrix.T)[:lines] *= factor
    stack = stack.bfloat16()
    u, s, vh = torch.linalg.svd(stack.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = a * s + b * s**3 + c * s**5
    exact, size = u * s[:, None] @ vh, torch.linalg.matrix_norm
    mine = orthogonalize(stack, (a, b, c), 5, 1e-7).double()
    theirs = torch.stack([torchs_iteration(x.clone(), (a, b, c), 5, 1e-7) for x in stack]).double()
    assert (size(mine - exact) <= 1.5 * size(theirs - exact) + 0.04 * size(exact)).all()
    assert size(mine, 2).max() < 1.25


def test_muon_takes_convolutions_as_matrices_and_vectors_by_adamw(executor):
    kernel, bias, table = weights([(8, 3, 2, 2), (8,), (9, 4)])
    flat, *others = copies([kernel.reshape(8, 12), bias, table])
    groups = [{"params": [kernel, bias]}, {"params": [table], "orthogonalize": False}]
    optimizers = (
        coinstep.Muon(groups, lr=0.02, executor=executor),
        coinstep.Muon([flat], lr=0.02, executor=executor),
        torch.optim.AdamW(others, lr=0.02, betas=(0.95, 0.99), weight_decay=0.1),
    )
    for step in range(4):
        for param in kernel, bias, table, flat, *others:
            param.grad = noise(param.numel(), step).view_as(param)
        for optimizer in optimizers:
            optimizer.step()
    assert_close([kernel.reshape(8, 12), bias, table], [flat, *others])
