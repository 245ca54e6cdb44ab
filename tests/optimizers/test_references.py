"""The other optimizers against published values and their authors' packages."""

import inspect

import numpy as np
import parameterfree
import prodigyopt
import pytest
import schedulefree
import torch
from problem import DEVICE, descend, fit, network, params_of, weights
from torch.testing import assert_close

import coinstep


def one_weight(dtype=torch.float32):
    return torch.ones(1, dtype=dtype, device=DEVICE, requires_grad=True)


def feed(optimizer, grads):
    (weight,) = params_of(optimizer)
    for grad in grads:
        weight.grad = torch.full_like(weight, grad)
        optimizer.step()
    return weight.item()


@pytest.mark.parametrize(
    ("alpha", "steps", "expected"),
    [(100, 10, 0.84528893), (20, 7, 0.09346926), (55.7, 5, 0.89307845)],
)
def test_cocob_gives_the_values_of_tensorflow_addons(alpha, steps, expected, executor):
    optimizer = coinstep.COCOB([one_weight()], alpha=alpha, executor=executor)
    assert feed(optimizer, [0.1] * steps) == pytest.approx(expected, abs=1e-6)


def test_cocob_follows_the_paper_through_ruin_and_past_alpha(executor):
    grads = np.random.default_rng(0).normal(0.05, 1, 200)
    largest, total, reward, theta, w = 1e-8, 0, 0, 0, 1.0
    ruined = past_alpha = False
    for g in grads:
        largest, total, theta = max(largest, abs(g)), total + abs(g), theta + g
        ruined |= reward - g * (w - 1) < 0
        past_alpha |= total + largest > 5 * largest
        reward = max(reward - g * (w - 1), 0)
        w = 1 - theta * (largest + reward) / (largest * max(total + largest, 5 * largest))
    assert ruined
    assert past_alpha

    weight = one_weight(torch.float64)
    optimizer = coinstep.COCOB([weight], alpha=5, executor=executor)
    assert feed(optimizer, grads) == pytest.approx(w, rel=1e-10)
    wealth = 1 + reward / largest
    game = [part.item() for part in optimizer.game(weight)]
    assert game == pytest.approx([wealth, wealth - 1, (w - 1) / wealth, w - 1])


def test_cocob_keeps_four_tensors_and_starts_with_nothing_bet():
    optimizer = coinstep.COCOB(params := weights())
    game = optimizer.game(params[0])
    assert game.wealth.eq(1).all()
    assert game.bet.eq(0).all()
    descend(optimizer, 1)
    assert sum(t.shape == params[0].shape for t in optimizer.state[params[0]].values()) == 4
    with pytest.raises(ValueError, match="not one of this optimizer's"):
        optimizer.game(one_weight())


def test_cocobs_lr_multiplies_its_moves(executor):
    grads = [0.3, 0.1, -0.2, 0.4, 0.5] * 5
    full, part = (
        feed(
            coinstep.COCOB(
                [{"params": [one_weight()], "lr": lr}, {"params": []}], executor=executor
            ),
            grads,
        )
        for lr in (1, 0.25)
    )
    assert part - 1 == pytest.approx(0.25 * (full - 1), rel=1e-4)


def assert_same_training(mine, theirs, steps=60, scale=1.0):
    models = network(torch.float64), network(torch.float64)
    optimizers = mine(models[0].parameters()), theirs(models[1].parameters())
    for model, optimizer in zip(models, optimizers, strict=True):
        getattr(optimizer, "train", lambda: None)()
        fit(model, optimizer, steps, scale=scale)
    assert_close(*(model.state_dict() for model in models), rtol=1e-5, atol=1e-6)
    return models, optimizers


@pytest.mark.parametrize("options", [{}, {"alpha": 20, "eps": 1e-3}, {"weight_decay": 0.01}])
def test_cocob_matches_parameterfree(options, executor):
    assert_same_training(
        lambda params: coinstep.COCOB(params, executor=executor, **options),
        lambda params: parameterfree.COCOB(params, **options),
        steps=150,
    )


@pytest.mark.parametrize("wealth", [1e-4, 1.0])
def test_kt_matches_parameterfree(wealth, executor):
    _, (mine, theirs) = assert_same_training(
        lambda params: coinstep.KT(params, wealth, bound=1.0, executor=executor),
        lambda params: parameterfree.KT(params, wealth),
    )
    assert mine.wealth == pytest.approx(theirs._wealth)


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (coinstep.Prodigy, prodigyopt.Prodigy),
        (coinstep.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree),
    ],
)
def test_arguments_and_defaults_are_the_packages(mine, theirs):
    described = [
        [(p.name, p.default) for p in inspect.signature(c).parameters.values()]
        for c in (mine, theirs)
    ]
    assert described[0][:-2] == described[1]


PRODIGY = [
    {},
    {"weight_decay": 0.1, "lr": 0.5},
    {"weight_decay": 0.01, "decouple": False},
    {"use_bias_correction": True, "safeguard_warmup": True, "lr": 0.5},
    {"betas": (0.0, 0.99), "beta3": 0.9, "d_coef": 0.5},
    {"d0": 1e-4, "growth_rate": 1.05},
    {"slice_p": 3, "weight_decay": 0.1},
]


@pytest.mark.parametrize("options", PRODIGY, ids=str)
def test_prodigy_matches_prodigyopt(options, executor):
    _, (mine, theirs) = assert_same_training(
        lambda params: coinstep.Prodigy(params, executor=executor, **options),
        lambda params: prodigyopt.Prodigy(params, **options),
    )
    group = theirs.param_groups[0]
    assert mine.param_groups[0].keys() == group.keys()
    for key in "d", "d_max", "d_numerator", "d_denom", "d_hat", "k":
        assert type(mine.param_groups[0][key]) is type(group[key])
        if DEVICE == "cpu":  # On a GPU they may be a few steps old.
            assert mine.param_groups[0][key] == pytest.approx(group[key], rel=1e-4)
    assert mine.step_sizes() == pytest.approx([group["d"] * group["lr"]], rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.05, "warmup_steps": 10, "weight_decay": 0.1},
        {"r": 1.0, "weight_lr_power": 1, "betas": (0.5, 0.9)},
    ],
    ids=str,
)
def test_schedule_free_matches_its_package_in_both_modes(options, executor):
    models, optimizers = assert_same_training(
        lambda params: coinstep.ScheduleFreeAdamW(params, executor=executor, **options),
        lambda params: schedulefree.AdamWScheduleFree(params, **options),
    )
    for mode in "eval", "eval", "train":
        for optimizer in optimizers:
            getattr(optimizer, mode)()
        assert_close(*(model.state_dict() for model in models), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("mine", "theirs", "options", "mode"),
    [
        (coinstep.Prodigy, prodigyopt.Prodigy, {}, None),
        (coinstep.Prodigy, prodigyopt.Prodigy, {"slice_p": 3}, None),
        (coinstep.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree, {}, "train"),
        (coinstep.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree, {}, "eval"),
    ],
)
def test_the_packages_checkpoints_go_on_even_if_the_model_loads_last(mine, theirs, options, mode):
    old, new = network(torch.float64), network(torch.float64)
    old[2].bias.data.zero_()
    source, optimizer = theirs(old.parameters(), **options), mine(new.parameters())
    mode and source.train()
    fit(old, source, 30)
    mode and getattr(source, mode)()
    if mode:
        with pytest.raises(ValueError, match="compact=True would round"):
            mine(new.parameters(), compact=True).load_state_dict(source.state_dict())
    optimizer.load_state_dict(source.state_dict())
    new.load_state_dict(old.state_dict())
    for model, each in (old, source), (new, optimizer):
        mode and each.train()
        fit(model, each, 20, start=30)
    assert_close(new.state_dict(), old.state_dict(), rtol=1e-5, atol=1e-6)


def test_prodigy_matches_prodigyopt_on_weights_that_are_clamped_after_each_step():
    optimizers = [
        cls(weights(dtype=torch.float64)) for cls in (coinstep.Prodigy, prodigyopt.Prodigy)
    ]
    for optimizer in optimizers:
        for step in range(60):
            descend(optimizer, 1, start=step)[0].data.clamp_(min=0)
    assert_close(*map(params_of, optimizers), rtol=1e-5, atol=1e-6)


def test_schedule_free_refuses_to_train_the_averaged_weights():
    optimizer = coinstep.ScheduleFreeAdamW(weights())
    descend(optimizer, 2)
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"call optimizer.train\(\)"):
        descend(optimizer, 1)
