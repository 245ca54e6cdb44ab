"""Every optimizer under torch's own hosts: compile, GradScaler and the schedulers."""

import shutil

import pytest
import torch
from small_job import (
    BATCHES,
    HALF,
    STEPS,
    assert_learned,
    assert_same_weights,
    loss_of,
    network,
    plain_run,
    through_disk,
)
from table import TABLE, over
from torch.optim import lr_scheduler

import coinstep

pytestmark = over(TABLE)

BACKEND = "inductor" if shutil.which("g++") else "aot_eager"


def unbroken_and_resumed(row, host):
    """Train to the end twice: straight through, and from a checkpoint into another network.

    `host(model, optimizer)` returns a function that takes one step, and its own stateful parts.
    """
    saved = []
    for seed, first in [(0, 0), (1, HALF)]:
        model = network(seed)
        optimizer = row(model.parameters())
        step, parts = host(model, optimizer)
        parts = [*parts, model, optimizer]
        for part, state in zip(parts, saved, strict=False):
            part.load_state_dict(state)
        for index in range(first, STEPS):
            if index == HALF and not saved:
                saved = through_disk([part.state_dict() for part in parts])
            step(BATCHES[index])
        yield model


def check(row, host):
    unbroken, resumed = unbroken_and_resumed(row, host)
    assert_learned(unbroken)
    assert_same_weights(resumed, unbroken)
    return unbroken


def stepper(model, optimizer, step):
    def one_step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        step()
        return loss.detach()

    return one_step


@pytest.fixture
def fresh_compiler():
    """Past its limit on recompiling, torch would quietly run the code as it is."""
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
def test_compiled_model(row):
    def host(model, optimizer):
        return stepper(torch.compile(model, backend=BACKEND), optimizer, optimizer.step), []

    check(row, host)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_step_equals_the_plain_one(row):
    def host(model, optimizer):
        return stepper(model, optimizer, torch.compile(optimizer.step)), []

    assert_same_weights(check(row, host), plain_run(row))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_training_step_with_a_scheduler_is_not_compiled_again(row):
    model = network()
    optimizer = row(model.parameters())
    scheduler = coinstep.Scheduler(optimizer, coinstep.CosineDecay(STEPS, floor=0.5))
    step = torch.compile(stepper(model, optimizer, optimizer.step), backend="eager")
    for index, batch in enumerate(BATCHES):
        with torch.compiler.set_stance("default" if index < 2 else "fail_on_recompile"):
            step(batch)
        scheduler.step()
    assert_learned(model)


def test_grad_scaler_with_float16_autocast(row):
    scalers = []

    def host(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=7)
        scalers.append(scaler)

        def step(batch):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
            scaler.step(optimizer)
            scaler.update()

        return step, [scaler]

    check(row, host)
    assert scalers[0].get_scale() < 2.0 ** (17 + STEPS // 7), "no step overflowed"


def rate(optimizer):
    return optimizer.param_groups[0]["lr"]


def cycles(optimizer):
    """torch refuses to cycle the momentum of an optimizer that has none, its own included."""
    return {"cycle_momentum": bool({"momentum", "betas"} & optimizer.defaults.keys())}


SCHEDULERS = {
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, rate(o), STEPS + 1, **cycles(o)),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, rate(o) / 10, rate(o), 7, **cycles(o)),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(
        o, factor=0.8, patience=6, threshold=0.9
    ),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 15),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 15, gamma=0.5),
    "LambdaLR from zero": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(step / 4, 1)),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, 1, 4), lr_scheduler.CosineAnnealingLR(o, STEPS)], [4]
    ),
    "coinstep": lambda o: coinstep.Scheduler(o, coinstep.CosineDecay(STEPS, warmup_steps=2)),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler(row, name):
    def host(model, optimizer):
        scheduler = SCHEDULERS[name](optimizer)
        train = stepper(model, optimizer, optimizer.step)

        def step(batch):
            loss = train(batch)
            scheduler.step(*[loss] * (name == "ReduceLROnPlateau"))

        return step, [scheduler]

    scheduled = check(row, host)
    assert not torch.equal(scheduled[0].weight, plain_run(row)[0].weight), "it had no effect"
