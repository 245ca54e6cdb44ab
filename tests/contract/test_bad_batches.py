import math
import warnings

import pytest
import torch
from problem import DEVICE, assert_equal, fit, loss_of, network, noise
from table import FREE, over
from torch import nn

import coinstep

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


CLIPPING = [row for row in FREE if row.name == "Auto"]
SKIPPING = [row for row in FREE if row not in CLIPPING]


@over(FREE)
@pytest.mark.parametrize(("when", "scale"), [(0, math.nan), (60, math.nan), (60, math.inf)])
def test_a_batch_that_is_not_finite_is_as_if_it_never_came(make, when, scale):
    assert_skipped_with_one_warning(make, when, scale)


@over(SKIPPING)
@pytest.mark.parametrize("when", [3, 60])
def test_a_spike_is_as_if_it_never_came(make, when):
    assert_skipped_with_one_warning(make, when, 1e4)


@over(CLIPPING)
@pytest.mark.parametrize(("when", "steps"), [(0, 1), (1, 1), (3, 1), (60, 1), (3, 197)])
def test_a_spike_or_a_change_of_scale_does_no_lasting_harm(make, when, steps):
    model, control = network(), network()
    optimizer = make(model.parameters(), total_steps=200)
    fit(model, optimizer, when)
    fit(model, optimizer, steps, start=when, scale=1e4)
    loss = fit(model, optimizer, 200 - when - steps, start=when + steps)
    assert loss < 1.5 * fit(control, make(control.parameters(), total_steps=200), 200)
    assert optimizer.skipped_steps == 0


def assert_skipped_with_one_warning(make, when, scale):
    model, control = network(), network()
    optimizer = make(model.parameters())
    fit(model, optimizer, when)
    with pytest.warns(UserWarning, match="skipped a step") as caught:  # noqa: PT031
        fit(model, optimizer, 1, scale=scale)
        fit(model, optimizer, 40, start=when)
        fit(model, optimizer, 1, scale=scale)
    assert (len(caught), optimizer.skipped_steps) == (1, 2)
    fit(control, make(control.parameters()), when + 40)
    assert_equal(model.state_dict(), control.state_dict())


@over(SKIPPING)
def test_a_wild_first_batch_does_not_spoil_the_run(make):
    model, control = network(), network()
    optimizer = make(model.parameters())
    with pytest.warns(UserWarning, match="skipped a step"):  # noqa: PT031
        fit(model, optimizer, 1, scale=1e4)
        control.load_state_dict(model.state_dict())
        loss = fit(model, optimizer, 150, start=1)
    # The wild step has moved the weights, and the next one is given up to find that out.
    assert loss == pytest.approx(fit(control, make(control.parameters()), 149, start=2), rel=1e-3)


@over(SKIPPING)
def test_a_lasting_change_of_scale_gets_through(make):
    model = network()
    optimizer = make(model.parameters())
    start = fit(model, optimizer, 3)
    with pytest.warns(UserWarning, match="skipped a step"):
        assert fit(model, optimizer, 200, scale=1e4) < 0.5 * start
    assert optimizer.skipped_steps <= 3


@over(FREE)
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_scale_of_the_loss_does_not_matter(make, scale):
    model, control = network(), network()
    expected = fit(control, make(control.parameters()), 100)
    assert fit(model, make(model.parameters()), 100, scale=scale) == pytest.approx(
        expected, rel=0.1
    )


@over(FREE)
def test_a_bias_before_batch_norm_does_not_run_away(row):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3)).to(
        DEVICE
    )
    optimizer = row(model.parameters())
    x = noise((1280, 8), 0)
    y = (x @ noise((8, 3), 1)).argmax(1)
    for _ in range(100):
        for rows in torch.randperm(640).split(64):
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


@over(FREE)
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


@over([row for row in FREE if row.name != "Auto"])
def test_an_adam_sized_rate_gets_one_warning_and_a_scheduler_none(row):
    with pytest.warns(UserWarning, match="lr=0.0001 only multiplies") as caught:
        fit(model := network(), row(model.parameters(), lr=1e-4), 3)
    assert [warning.filename.rpartition("/")[2] for warning in caught] == ["table.py"]
    with warnings.catch_warnings(action="error"):
        losses_over(row, 5, lambda _: 1e-4)
