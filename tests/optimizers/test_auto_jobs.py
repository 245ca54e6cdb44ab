"""Kinds of job on which one step size for the whole model, or one that is slow to move, fails."""

import math

import pytest
import torch
from problem import DEVICE, noise, weights
from torch import nn
from torch.testing import assert_close

import coinstep
from coinstep.directions import Caution, Momentum
from coinstep.step_sizes import Bettor, LearnedDecay


def minimize(loss, params, steps, make=None):
    optimizer = make(params) if make else coinstep.Auto(params, total_steps=steps)
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()
    return loss(steps).item()


def first_step_sizes(tensors):
    params = [nn.Parameter(tensor.to(DEVICE)) for tensor in tensors]
    optimizer = coinstep.Auto(params)
    for param in params:
        param.grad = noise(param.shape, 0)
    optimizer.step()
    return [optimizer.state[param] for param in params]


FRESH = {
    "normal": lambda w: nn.init.normal_(w, std=0.02),
    "truncated": nn.init.trunc_normal_,
    "kaiming": nn.init.kaiming_uniform_,
    "orthogonal": nn.init.orthogonal_,
    "zero": nn.init.zeros_,
    "constant": lambda w: nn.init.constant_(w, 3.3),
}


@pytest.mark.parametrize("init", FRESH)
def test_no_usual_initialisation_is_taken_for_trained(init):
    torch.manual_seed(0)
    shapes = [(4, 4), (2, 700), (32, 32), (64, 3, 3, 3), (300, 200), (3000, 16), (4, 20, 20)]
    states = first_step_sizes([FRESH[init](torch.empty(shape)) for shape in shapes])
    assert [state["trained"].item() for state in states] == [0] * len(shapes)


def test_trained_layers_start_gently_and_a_new_head_does_not():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.Linear(128, 4))
    x = torch.randn(512, 8) @ torch.randn(8, 64)
    fresh = first_step_sizes([param.detach().clone() for param in model.parameters()])

    def loss(_):
        return (model(x) - x[:, :4].abs()).square().mean()

    minimize(loss, model.parameters(), 200, lambda params: torch.optim.Adam(params, 1e-2))
    model[-1].reset_parameters()
    later = first_step_sizes([param.detach() for param in model.parameters()])
    ratios = [(b["step_size"] / a["step_size"]).item() for a, b in zip(fresh, later, strict=True)]
    assert max(ratios[:4]) < 0.2
    assert ratios[4] == pytest.approx(1, rel=0.1)


def test_the_start_does_not_depend_on_the_size_of_the_model():
    few, many = (first_step_sizes([noise((40, 40), n) for n in range(k)]) for k in (1, 50))
    assert few[0]["step_size"] == many[0]["step_size"]


def test_a_tensor_that_joins_late_warms_up_on_its_own():
    early, late = weights([(6, 5), (6, 5)])
    config = coinstep.AutoConfig(decay=LearnedDecay(rate=0))
    optimizer, moves = coinstep.Auto([early, late], max_step_size=1e-3, config=config), []
    for step in range(105):
        before = late.detach().clone()
        early.grad, late.grad = noise((6, 5), step), noise((6, 5), 0) if step >= 100 else None
        optimizer.step()
        moves.append((late - before).square().mean().sqrt().item())
    assert moves[100] == pytest.approx(0.25e-3 / 5, rel=1e-2)
    assert moves[104] > 3 * moves[100]


@pytest.mark.parametrize("far", [1e-2, 1, 1e2])
def test_the_bettor_finds_the_scale_of_each_tensor(far):
    params = weights([(6, 5), (4, 4)])
    goals = [p.detach() + d * noise(p.shape, 9) for p, d in zip(params, (far, 1), strict=True)]

    def errors():
        return [(p - goal).square().mean() for p, goal in zip(params, goals, strict=True)]

    minimize(lambda _: sum(errors()), params, 400)
    assert errors()[0] < 1e-3 * far**2
    assert errors()[1] < 1e-3


@pytest.mark.parametrize("shape", [(), (3,), (60,), (40, 2)], ids=str)
def test_numbers_that_start_at_zero_go_far_in_a_short_run(shape):
    param, goal = nn.Parameter(torch.zeros(shape, device=DEVICE)), 100 + 30 * noise(shape, 0)
    assert minimize(lambda _: (param - goal).square().mean(), [param], 100) < 1


@pytest.mark.parametrize("joined", [False, True], ids=["scalars", "one vector"])
@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
@pytest.mark.parametrize("guess", [(3000, 0.001, 10), (9000, 0.006, 0)])
def test_a_curve_fit_reaches_its_noise_in_any_units(joined, unit, guess):
    t = torch.linspace(0, 1500 * unit, 200, device=DEVICE)
    y = 5000 * torch.exp(-0.003 / unit * t) + 20 + 10 * noise((200,), 0)
    start = torch.tensor([guess[0], guess[1] / unit, guess[2]], device=DEVICE)
    params = [nn.Parameter(x.clone()) for x in ([start] if joined else start)]

    def loss(_):
        height, fading, offset = params[0] if joined else params
        return (height * torch.exp(-fading * t) + offset - y).square().mean()

    assert minimize(loss, params, 500) < 2 * 10**2


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("scale", [0, 1e-8, 1e-5, 1e-2])
def test_a_layer_that_starts_tiny_hardly_matters(layer, scale):
    def run(scale):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3)).to(DEVICE)
        for param in model[layer].parameters():
            param.data *= scale

        def loss(step):
            x = noise((64, 8), step)
            return (model(x) - (x @ noise((8, 3), 999) / 3).tanh()).square().mean()

        return minimize(loss, model.parameters(), 300)

    # The targets' variance is about 0.4.
    assert run(scale) < max(3 * run(1), 0.004)


MASKS = {
    "rows": lambda shape: (noise((shape[0], 1), 5) > 1).expand(shape),
    "columns": lambda shape: (noise((1, shape[1]), 5) > 0).expand(shape),
    "pruned": lambda shape: noise(shape, 5) > 0,
}


@pytest.mark.parametrize("shape", [(30, 26), (1000, 8), (300, 256)])
@pytest.mark.parametrize("mask", MASKS)
def test_weights_whose_gradient_is_always_zero_never_move(shape, mask):
    (param,), free = weights([shape]), MASKS[mask](shape)
    start, goal = param.detach().clone(), param.detach() + 0.1 * noise(shape, 3)
    left = minimize(lambda _: (param - goal)[free].square().mean(), [param], 60)
    assert left < 0.05 * 0.1**2
    assert torch.equal(param[~free], start[~free])


@pytest.mark.parametrize("shape", [(8, 64, 64), (3, 16, 40)])
def test_muon_steps_each_expert_as_torch_steps_a_matrix(shape):
    grad = noise((*shape[:2], 4), 0) @ noise((shape[0], 4, shape[2]), 1) + 0.3 * noise(shape, 2)
    stacked, apart = nn.Parameter(0 * grad), [nn.Parameter(0 * matrix) for matrix in grad]
    for param, value in zip([stacked, *apart], [grad, *grad], strict=True):
        param.grad = value
    coinstep.Muon([stacked], lr=0.02).step(), torch.optim.Muon(apart, lr=0.02).step()
    assert (stacked - torch.stack(apart)).norm() < 0.05 * stacked.norm()


@pytest.mark.parametrize("cls", [coinstep.Muon, coinstep.Auto])
def test_a_group_can_say_that_its_tensors_are_not_stacks(cls):
    (kernel,), (flat,) = weights([(4, 16, 16)], torch.float64), weights([(4, 256)], torch.float64)
    flat.data = kernel.detach().flatten(1).clone()
    kernel.grad, flat.grad = noise((4, 16, 16), 1).double(), noise((4, 256), 1).double()
    cls([{"params": [kernel], "stacked": False}]).step(), cls([flat]).step()
    assert_close(kernel.flatten(1), flat)


def test_an_expert_is_whitened_apart_from_the_others():
    def first_experts_move(others):
        (stack,) = weights([(3, 16, 16)], torch.float64)
        # The momentum and the decay are the whole tensor's.
        alone = {"momentum": Momentum(0, adaptivity=0), "decay": LearnedDecay(0)}
        optimizer = coinstep.Auto([stack], config=coinstep.AutoConfig(**alone))
        for step in range(9):
            before, stack.grad = stack[0].detach().clone(), noise((3, 16, 16), step).double()
            stack.grad[1:] = others(stack.grad[1:])
            optimizer.step()
        return nn.functional.normalize((stack[0] - before).flatten(), dim=0)

    assert_close(first_experts_move(torch.clone), first_experts_move(lambda g: g.mT.clone()))


def test_it_keeps_near_the_best_rate_of_adam_on_correlated_inputs_of_unequal_scale():
    x = (noise((256, 6), 0) + 2 * noise((256, 1), 1)) * torch.logspace(-1, 2, 6, device=DEVICE)
    y = x @ (noise((6, 3), 2) / x.std(0)[:, None])

    def run(make=None):
        (param,) = weights([(3, 6)])
        return minimize(lambda _: (x @ param.T - y).square().mean(), [param], 300, make)

    def adam(params, lr):
        optimizer = torch.optim.Adam(params, lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    assert run() < 1.5 * min(run(lambda p, lr=lr: adam(p, lr)) for lr in (0.01, 0.03, 0.1, 0.3, 1))


def test_a_classifier_that_starts_sure_of_wrong_answers_recovers():
    x = 1000 * noise((4096, 20), 0)
    labels = (x @ noise((20, 5), 1) + 3000 * noise((4096, 5), 2)).argmax(1)
    (param,) = weights([(20, 5)])

    def loss(step):
        rows = slice(step % 32, None, 32) if step < 400 else slice(None)
        return nn.functional.cross_entropy(x[rows] @ param, labels[rows])

    assert minimize(loss, [param], 400) < math.log(5)


@pytest.mark.parametrize("period", [2, 3, 50])
@pytest.mark.parametrize("first", [0, 1])
def test_large_gradients_that_recur_are_learned_from(period, first):
    """One loss in every `period` is in far larger units, and it alone sees the second row."""
    (param,), goal = weights([(2, 8)]), noise((2, 8), 3)

    def loss(step):
        rare = step % period == first
        x = noise((16, 8), step)
        return (x @ (param - goal)[int(rare)]).square().mean() * (1000 if rare else 1)

    minimize(loss, [param], 40 * period + 300)
    assert (param - goal)[1].square().mean() < 0.01


@pytest.mark.parametrize("period", [2, 3, 5, 8])
def test_no_period_of_the_losses_hides_one_from_the_samples(period):
    soap, steps = coinstep.directions.Soap(), range(16, 16 + 100 * period)
    sampled = [step % period for step in steps if soap.samples(step + 1) > soap.samples(step)]
    assert all(30 < sampled.count(phase) < 46 for phase in range(period))


@pytest.mark.parametrize(("sign", "least", "most"), [(-1, -1, -0.7), (1, 0.7, 1)])
def test_the_momentum_notices_whether_gradients_zigzag_or_keep_their_course(sign, least, most):
    optimizer = coinstep.Auto(params := weights([(6, 5)]))
    for step in range(100):
        params[0].grad = sign**step * noise((6, 5), 0) + 0.01 * noise((6, 5), 1 + step)
        optimizer.step()
    assert least < optimizer.state[params[0]]["alignment"] <= most


def test_a_narrow_valley_is_crossed_faster_with_a_momentum_that_adapts():
    x = (noise((64, 40), 0) * torch.logspace(-2, 0, 40, device=DEVICE)) @ noise((40, 40), 1)

    def run(momentum):
        config = coinstep.AutoConfig(momentum=momentum)
        (param,), goal = weights([(40,)]), 0.1 * noise((40,), 2)

        def make(params):
            return coinstep.Auto(params, 300, config=config)

        return minimize(lambda _: (x @ (param - goal)).square().mean(), [param], 300, make)

    assert run(Momentum()) < 0.8 * run(Momentum(adaptivity=0))


def test_weights_that_start_too_large_shrink_as_a_whole():
    def run(decay):
        torch.manual_seed(0)
        layer = nn.Linear(400, 10).to(DEVICE)

        def loss(step):
            x = 100 * noise((64, 400), step)
            return nn.functional.cross_entropy(layer(x), x[:, :10].argmax(1))

        def make(params):
            return coinstep.Auto(params, 100, config=coinstep.AutoConfig(decay=decay))

        return minimize(loss, layer.parameters(), 100, make)

    assert run(LearnedDecay()) < 0.7 * run(LearnedDecay(rate=0))


def test_the_learned_decay_never_grows_weights_past_what_it_took():
    def run(decay):
        (param,) = weights([(6, 5)], torch.float64)
        optimizer = coinstep.Auto([param], weight_decay=1, config=coinstep.AutoConfig(decay=decay))
        for _ in range(50):
            param.grad = -param.detach()
            optimizer.step()
        return param

    assert_close(run(LearnedDecay()), run(LearnedDecay(rate=0)))


def step_size_after(bettor, signs):
    """For a vector whose gradients are one direction, times each of `signs` in turn."""
    weight = nn.Parameter(noise((50,), 0))
    optimizer = coinstep.Auto([weight], config=coinstep.AutoConfig(step_size=bettor))
    for sign in signs:
        weight.grad = sign * noise((50,), 1)
        optimizer.step()
    return float(optimizer.state[weight]["step_size"])


def test_the_step_size_falls_while_gradients_zigzag():
    signs = [1, -1] * 100
    assert step_size_after(Bettor(), signs) < step_size_after(Bettor(zigzag=0), signs) / 10


def test_the_step_size_comes_back_once_gradients_keep_their_course():
    signs = [1, -1] * 100 + [1] * 60
    assert step_size_after(Bettor(), signs) > step_size_after(Bettor(recovery=0), signs) * 10


@pytest.mark.parametrize("seed", [0, 5, 9])
def test_the_players_of_a_bilinear_game_reach_its_equilibrium(seed):
    def run(caution):
        first, second = weights([(8, 6), (8, 6)], seed=seed)
        config = coinstep.AutoConfig(caution=caution)
        players = [coinstep.Auto([param], 300, config=config) for param in (first, second)]
        for _ in range(300):
            first.grad = second.detach().clone()
            players[0].step()
            second.grad = -first.detach()
            players[1].step()
        return first.norm() + second.norm()

    assert run(Caution()) < 0.01 < 5 < run(Caution(math.inf))


@pytest.mark.parametrize(("players", "cautious"), [(2, False), (4, True), (6, True)])
def test_a_game_takes_most_of_the_matrices_and_then_holds_for_all_groups(players, cautious):
    def bystander(caution):
        params = weights([(8, 6)] * (players + 2))
        groups = [{"params": [param]} for param in params]
        optimizer = coinstep.Auto(groups, config=coinstep.AutoConfig(caution=caution))
        for step in range(120):
            for n, param in enumerate(params):
                rival = (-1) ** n * params[n ^ 1].detach()
                param.grad = rival if n < players else noise((8, 6), step)
            optimizer.step()
        assert optimizer.state[params[0]]["cycling"] > Caution().threshold
        return params[-1]

    assert torch.equal(bystander(Caution()), bystander(Caution(math.inf))) != cautious


def test_late_in_a_game_a_pull_of_one_halves_a_steady_drift():
    def drift(pull):
        config = coinstep.AutoConfig(caution=Caution(pull=pull), step_size=Bettor(stake=0))
        optimizer = coinstep.Auto(params := weights([(8, 6)]), config=config)
        params[0].grad = noise((8, 6), 1)
        for step in range(1000):
            optimizer.step()
            optimizer.state[params[0]]["cycling"].fill_(1)
            if step == 900:
                before = params[0].detach().clone()
        return (params[0] - before).norm().item()

    assert drift(1) / drift(0) == pytest.approx(1 / 2, rel=0.1)


@pytest.mark.parametrize("change_at", [400, math.inf])
def test_neither_noise_nor_a_late_new_task_is_taken_for_a_game(change_at):
    (param,) = weights([(8, 6)])
    start, optimizer = param.detach().clone(), coinstep.Auto([param])
    for step in range(500):
        # The second task lies behind the start.
        goal = start + (0.3 if step < change_at else -1) * noise((8, 6), 1)
        param.grad = param.detach() - goal + 0.03 * noise((8, 6), 2 + step)
        optimizer.step()
    assert optimizer.state[param]["cycling"] < Caution().threshold
