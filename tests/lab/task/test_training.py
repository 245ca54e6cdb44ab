import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from coinstep import CosineDecay
from coinstep.lab import LabError, Task, train


def sgd(weights):
    return torch.optim.SGD(weights, lr=0.1)


class Recorder(nn.Linear):
    """Notes the batches that it trains on, and those that it is judged on."""

    def __init__(self):
        super().__init__(1, 1)
        self.trained, self.judged = [], []

    def forward(self, x):
        (self.trained if self.training else self.judged).append(x.flatten().tolist())
        return super().forward(x * 0)


class Noisy(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.rand(()) + random.random() + np.random.rand()
        return self.x[index] + 0.01 * noise, self.y[index]


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            x = torch.randn(3)
            yield x, x.sum(0, keepdim=True).tanh()


def test_a_run_equals_a_plain_loop(points):
    x, y = points
    curve = CosineDecay(15, warmup_steps=5)
    torch.manual_seed(7)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, curve)
    losses = []
    for step in range(20):
        rows = slice(step % 10 * 12, step % 10 * 12 + 12)
        optimizer.zero_grad()
        loss = mse_loss(model(x[rows]), y[rows])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())

    task = Task(
        lambda: nn.Linear(3, 1),
        DataLoader(TensorDataset(x, y), batch_size=12),
        mse_loss,
        validation=(x[:50], y[:50]),
        steps=20,
        clip=0.5,
        metrics={"distance": nn.functional.l1_loss},
    )
    run = train(task, lambda weights: torch.optim.Adam(weights, lr=0.05), curve, seed=7)
    assert run.train_losses == losses
    assert run.loss == pytest.approx(mse_loss(model(x[:50]), y[:50]).item())
    assert run.metrics["distance"] == pytest.approx((model(x[:50]) - y[:50]).abs().mean().item())


def test_a_full_batch_in_pieces_is_gradient_descent(points):
    x, y = points
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    optimizer = sgd(model.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
    task = Task(lambda: nn.Linear(3, 1), points, mse_loss, points, batch_size=17)
    run = train(task, sgd, batch_size="full", steps=5)
    assert run.loss == pytest.approx(mse_loss(model(x), y).item(), rel=1e-5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 40), st.integers(1, 12), st.integers(1, 50) | st.just("full"))
def test_every_batch_size_meets_the_same_examples_and_none_held_out(count, usual, other):
    x = torch.arange(float(count))[:, None]
    models = [Recorder(), Recorder()]
    task = Task(iter(models).__next__, (x, x), mse_loss, steps=8, batch_size=usual)
    train(task, sgd)
    train(task, sgd, batch_size=other)
    first, second = ([row for batch in model.trained for row in batch] for model in models)
    held_out = {row for batch in models[0].judged for row in batch}
    epoch = first[: count - len(held_out)]
    assert first[: len(second)] == second[: len(first)]
    assert max(map(len, models[1].trained)) <= usual
    assert len(set(epoch)) == len(epoch)
    assert len(held_out) == max(1, count // 10)
    assert held_out.isdisjoint(first + second)


FORMS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: [x.numpy(), y.numpy()],
    "pairs": lambda x, y: list(zip(x, y, strict=True)),
    "dataset": Noisy,
    "loader": lambda x, y: DataLoader(Noisy(x, y), 12, shuffle=True),
    "sampler": lambda x, y: DataLoader(
        Noisy(x, y), 12, sampler=WeightedRandomSampler([1] * 120, 60, generator=torch.Generator())
    ),
    "stream": lambda x, y: Endless(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_trains_and_follows_the_seed(form, points, make_task):
    task = make_task(data=FORMS[form](*points), validation=points)
    first, again, other = (train(task, sgd, seed=seed) for seed in (1, 1, 2))
    assert first.loss < 0.3 * first.train_losses[0]
    assert (first.train_losses, first.loss) == (again.train_losses, again.loss)
    assert first.train_losses != other.train_losses


def test_a_loader_over_a_subset_keeps_to_it():
    x = torch.arange(30.0)[:, None]
    loader = DataLoader(TensorDataset(x, x), 4, sampler=SubsetRandomSampler(range(10, 30)))
    model = Recorder()
    train(Task(lambda: model, loader, mse_loss, steps=20), sgd)
    assert {row for batch in model.trained + model.judged for row in batch} == set(range(10, 30))


def test_validating_more_often_changes_nothing(make_task, points):
    def model():
        return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    once, often = (
        train(make_task(model=model, validation=Noisy(*points), validations=count), sgd)
        for count in (1, 5)
    )
    assert (once.validation_steps, often.validation_steps) == ([20], [4, 8, 12, 16, 20])
    assert once.loss == often.loss


def test_the_callers_generators_and_data_are_left_alone(make_task, points):
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1], points[0].clone()
    train(make_task(model=lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 1))), sgd)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all()
    assert torch.equal(before[3], points[0])


def test_a_hugging_face_model_with_lora_trains_on_dict_batches():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    def model():
        base = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=1))
        return get_peft_model(base, LoraConfig(r=2, fan_in_fan_out=True))

    def optimizer(weights):
        assert [tuple(weight.shape) for weight in weights] == [(2, 16), (48, 2)]
        return torch.optim.Adam(weights, lr=0.03)

    tokens = torch.arange(8).repeat(20, 1)
    task = Task(model, {"input_ids": tokens, "labels": tokens}, steps=15, autocast=torch.bfloat16)
    assert train(task, optimizer).loss < train(task, optimizer, steps=1).loss - 0.02


def test_a_loss_may_differentiate_the_model_also_in_validation():
    class Slope(nn.Linear):
        def forward(self, x):
            x.requires_grad_()
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]

    x = torch.rand(50, 1)
    task = Task(lambda: Slope(1, 1), (x, torch.full_like(x, 3)), mse_loss, steps=50)
    with torch.no_grad():
        assert train(task, sgd).loss < 1e-6


def test_a_schedule_free_optimizer_is_judged_at_its_averaged_weights(points):
    model = nn.Linear(3, 1)
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.5)
    run = train(Task(lambda: model, points, mse_loss, points, steps=9), lambda weights: optimizer)
    assert run.loss != pytest.approx(mse_loss(model(points[0]), points[1]).item(), rel=1e-3)
    optimizer.eval()
    assert run.loss == pytest.approx(mse_loss(model(points[0]), points[1]).item(), rel=1e-4)


def test_an_optimizer_that_needs_a_closure_gets_one(points):
    x, _ = points
    task = Task(lambda: nn.Linear(3, 1), (x, x.sum(1, keepdim=True)), mse_loss)
    assert train(task, torch.optim.LBFGS, batch_size="full", steps=2).loss < 1e-8


def test_an_optimizer_with_its_own_zero_grad_has_it_called(make_task):
    calls = []

    class Counts(torch.optim.SGD):
        def zero_grad(self):
            calls.append(super().zero_grad())

    train(make_task(steps=7), Counts)
    assert len(calls) == 7


def test_a_run_stops_soon_after_it_diverges(make_task):
    run = train(make_task(steps=500), lambda weights: torch.optim.SGD(weights, lr=1e6))
    assert (run.status, run.loss) == ("diverged", math.inf)
    assert run.steps[-1] <= 20


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "net"}, "model must be a function"),
        ({"loss": nn.MSELoss}, "loss must be a function"),
        ({"steps": 0}, "steps must be a whole number from 1 to 100,000,000, not 0"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"steps": 10**30}, "steps must be a whole number"),
        ({"clip": "1"}, "clip must be above 0"),
        ({"data": None}, "the task needs data"),
        ({"metrics": {"m": 3}}, "a metric needs a function"),
        ({"clip": math.nan}, "clip must be above 0"),
        ({"data": "train.csv"}, "data must be a tuple or dict of tensors, .* not str"),
        ({"data": (torch.ones(5, 3), torch.ones(4, 1))}, r"equal lengths, not \[5, 4\]"),
        ({"data": (torch.ones(0, 3), torch.ones(0, 1))}, "data has no examples"),
        ({"validation": (torch.ones(2, 3), [0, 1])}, "validation must hold tensors"),
        ({"data": Endless()}, "pass validation="),
    ],
)
def test_a_wrong_task_is_refused_as_it_is_made(changes, words, make_task):
    with pytest.raises(LabError, match=words):
        make_task(**changes)
