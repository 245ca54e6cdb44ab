import math
import statistics
import warnings
from functools import cache, partial

import prodigyopt
import pytest
import torch
from problem import (
    DEVICE,
    assert_equal,
    batch,
    copies,
    fit,
    loss_of,
    lower_rate,
    network,
    noise,
    weights,
)
from table import FREE_CONTRACT, over
from torch import nn

import coinstep

SPIKES = pytest.mark.filterwarnings("ignore:.*limited the influence")
ADAM = partial(torch.optim.Adam, lr=1e-2)


@cache
def once(job, *args):
    """A baseline's result, which several tests share."""
    return job(*args)


@pytest.fixture(autouse=True)
def ordinary_training_is_silent(request):
    marked = request.node.get_closest_marker("filterwarnings")
    with warnings.catch_warnings(action=None if marked else "error", category=UserWarning):
        yield


@over(FREE_CONTRACT)
@pytest.mark.parametrize(("when", "scale"), [(0, math.nan), (60, math.nan), (60, math.inf)])
def test_a_batch_that_is_not_finite_is_as_if_it_never_came(row, make, when, scale):
    model, control = network(), network()
    optimizer = make(model.parameters())
    fit(model, optimizer, when)
    with pytest.warns(UserWarning, match="skipped a step") as caught:  # noqa: PT031
        before = copies(model.parameters())
        fit(model, optimizer, 1, scale=scale)
        assert_equal(list(model.parameters()), before)
        fit(model, optimizer, 40, start=when)
        fit(model, optimizer, 1, scale=scale)
    assert (len(caught), optimizer.skipped_steps) == (1, 2)
    fit(control, unbroken := make(control.parameters()), when + 40)
    if row.name != "Auto":
        assert_equal(model.state_dict(), control.state_dict())
        return

    def final_loss(first, skip):
        optimizer = make((model := network()).parameters())
        with warnings.catch_warnings(action="ignore"):
            fit(model, optimizer, int(skip), scale=scale)
            fit(model, optimizer, 40, start=first)
        return fit(model, optimizer, 60, start=100, decay=True)

    # The skipped step has taken its turn in refreshing the bases. At the very start, any change
    # in those turns moves this loss by a factor of two either way, so it takes several runs.
    ratios = [
        fit(model, optimizer, 60, 100, decay=True) / fit(control, unbroken, 60, 100, decay=True)
    ]
    for first in range(200, 700, 100) if when == 0 else ():
        ratios.append(final_loss(first, skip=True) / final_loss(first, skip=False))
    assert statistics.geometric_mean(ratios) < 1.3


@over(FREE_CONTRACT)
def test_a_resumed_run_does_not_warn_of_old_bad_batches(row):
    optimizer = row((model := network()).parameters())
    with pytest.warns(UserWarning, match="skipped|limited"):  # noqa: PT031
        for scale in 1, 1, 1, math.nan, 1e4:
            fit(model, optimizer, 1, scale=scale)
    (resumed := row(model.parameters())).load_state_dict(optimizer.state_dict())
    fit(model, resumed, 2)
    assert resumed.skipped_steps == 1


def loss_after_a_spike(row, when=0, steps=0, scale=1):
    optimizer = row((model := network()).parameters())
    fit(model, optimizer, when)
    fit(model, optimizer, steps, start=when, scale=scale)
    fit(model, optimizer, 200 - when - steps, start=when + steps)
    assert optimizer.skipped_steps == 0
    return fit(model, optimizer, 60, start=200, scale=scale if steps > 1 else 1, decay=True)


@over(FREE_CONTRACT)
@pytest.mark.parametrize(("when", "steps"), [(0, 1), (1, 1), (3, 1), (60, 1), (3, 197)])
def test_a_spike_or_a_change_of_scale_does_no_lasting_harm(row, when, steps):
    with pytest.warns(UserWarning, match="limited the influence") as caught:
        loss = loss_after_a_spike(row, when, steps, 1e4)
    assert len(caught) == 1
    assert loss < max(2 * once(loss_after_a_spike, row), 0.002 * loss_of(network(), 10**6))


@over([row for row in FREE_CONTRACT if row.name != "Auto"])
@SPIKES
def test_a_first_spike_counts_as_twice_the_second_gradient(row, make):
    def run(first):
        optimizer = make(params := weights(dtype=torch.float64))
        for step, size in enumerate([first, *[1] * 20]):
            for param in params:
                param.grad = size * noise(param.shape, max(step, 1), param.dtype).to(param.device)
            optimizer.step()
        return params

    # Prodigy's estimate of d sits out the step that finds the spike.
    tolerance = 1e-3 if row.name == "Prodigy" else 1e-5
    torch.testing.assert_close(run(1e4), run(2), rtol=0, atol=tolerance)


def two_tasks(optimizer_of, loss_weights):
    """The loss of the task with the larger weight, over its loss before training."""

    def error(model, step, task):
        x, y = batch(step)
        return (model(x) - y).chunk(2, 1)[task].square().mean()

    optimizer = optimizer_of((model := network()).parameters())
    for step in range(300):
        lower_rate(optimizer, 300 - step)
        optimizer.zero_grad()
        (loss_weights[step % 2] * error(model, step, step % 2)).backward()
        optimizer.step()
    assert getattr(optimizer, "skipped_steps", 0) == 0
    large = loss_weights.index(max(loss_weights))
    return (error(model, 10**6, large) / error(network(), 10**6, large)).item()


@over(FREE_CONTRACT)
@SPIKES
@pytest.mark.parametrize("loss_weights", [(1e3, 1), (1, 1e3), (1e6, 1), (1, 1e6)], ids=str)
def test_two_losses_in_turn_are_learned_from(row, loss_weights):
    adam = once(two_tasks, ADAM, loss_weights)
    assert two_tasks(row, loss_weights) < (0.15 if row.name == "KT" else 3 * adam)


@over(FREE_CONTRACT)
@SPIKES
def test_a_rare_class_with_a_large_weight_is_learned_from(row):
    peer = prodigyopt.Prodigy if row.name == "Prodigy" else ADAM
    assert area_under_the_curve(row) > once(area_under_the_curve, peer) - 0.04


def area_under_the_curve(optimizer_of):
    optimizer = optimizer_of((model := network()).parameters())
    shift = 2.0 * (torch.arange(8, device=DEVICE) < 3)
    for step in range(1500):
        lower_rate(optimizer, 1500 - step)
        rare = step % 50 == 49
        logits = model(
            noise((32, 8), step) + rare * shift * (torch.arange(32) < 1)[:, None].to(DEVICE)
        )
        common, first = nn.functional.softplus(logits[1:, 0]), logits[0, 0]
        optimizer.zero_grad()
        (common.sum() + rare * 1600 * nn.functional.softplus(-first)).div(32).backward()
        optimizer.step()
    positive, negative = (model(noise((500, 8), -1 - n) + n * shift)[:, :1] for n in (1, 0))
    return (positive > negative.T).float().mean()


@over(FREE_CONTRACT)
@pytest.mark.filterwarnings("ignore:.*skipped a step")
@pytest.mark.parametrize(("named", "name"), [(True, "'2.weight'"), (False, "2 of group 0")])
def test_a_nan_on_every_step_is_an_error_that_names_the_parameter(row, named, name):
    model = network()
    optimizer = row(model.named_parameters() if named else model.parameters())
    fit(model, optimizer, 5)
    before = copies(model.parameters())
    with model[2].weight.register_hook(lambda grad: grad * math.nan):
        fit(model, optimizer, 40)
        with pytest.raises(FloatingPointError, match=rf"in a row.*{name}, of shape \(4, 16\)"):
            fit(model, optimizer, 60)
    assert_equal(list(model.parameters()), before)
    start = loss_of(model, 10**6)
    assert fit(model, optimizer, 60) < start


@over(FREE_CONTRACT)
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_scale_of_the_loss_does_not_matter(make, scale):
    model, control = network(), network()
    expected = fit(control, make(control.parameters()), 100, decay=True)
    assert fit(model, make(model.parameters()), 100, scale=scale, decay=True) == pytest.approx(
        expected, rel=0.1
    )


@over(FREE_CONTRACT)
def test_a_bias_before_batch_norm_does_not_run_away(row):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3)).to(
        DEVICE
    )
    optimizer = row(model.parameters())
    x = noise((1280, 8), 0)
    y = (x @ noise((8, 3), 1)).argmax(1)
    for _ in range(100):
        for rows in torch.randperm(640).to(DEVICE).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    wrong = (model.eval()(x).argmax(1) != y).float()
    assert wrong[:640].mean() < 0.06
    assert wrong[640:].mean() < 0.1


def losses_over(row, steps, curve=None, clip=None):
    model = network()
    optimizer = row(model.parameters())
    scheduler = coinstep.Scheduler(optimizer, curve or (lambda _: 1.0))
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of(model, step))
        losses[-1].backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        scheduler.step()
    return torch.stack(losses).detach()


@over(FREE_CONTRACT)
@pytest.mark.parametrize(
    "setting",
    [
        {"steps": 3000},
        {"steps": 1000, "clip": 1e-3},
        {"steps": 1700, "curve": coinstep.CosineDecay(400, warmup_steps=100, restarts=3)},
    ],
    ids=["long", "clipped", "restarts"],
)
def test_no_blow_up(row, setting):
    losses = losses_over(row, **setting)
    assert losses[200:].max() < losses[0]
    assert losses[-50:].mean() < 0.1 * losses[0]


@over([row for row in FREE_CONTRACT if row.name == "Prodigy"])
def test_an_adam_sized_rate_gets_one_warning_and_a_scheduler_none(row):
    with pytest.warns(UserWarning, match="lr=0.0001 only multiplies") as caught:
        fit(model := network(), row(model.parameters(), lr=1e-4), 3)
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["table.py"]
    with warnings.catch_warnings(action="error"):
        losses_over(row, 5, lambda _: 1e-4)


def set_by_constructor(row, params, peak):
    optimizer = row(params, lr=peak)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40).step


def set_by_scheduler(row, params, peak):
    optimizer = row(params)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, total_steps=41).step


def set_in_a_loop(row, params, peak):
    optimizer = row([{"params": [param]} for param in params])
    for number, group in enumerate(optimizer.param_groups):
        group["lr"] = peak / (1 + number)
    return optimizer, lambda: lower_rate(optimizer, 20)


@over([row for row in FREE_CONTRACT if row.name != "Prodigy"])
@pytest.mark.parametrize("host", [set_by_constructor, set_by_scheduler, set_in_a_loop])
@pytest.mark.parametrize("peak", [3e-4, 30.0])
def test_any_rate_learns_as_a_peak_of_one_does(row, host, peak):
    def run(peak):
        model = network(torch.float64)
        optimizer, advance = host(row, model.parameters(), peak)
        for step in range(40):
            fit(model, optimizer, 1, start=step)
            advance()
        return model.state_dict()

    torch.testing.assert_close(run(peak), run(1.0), rtol=0, atol=1e-5)
