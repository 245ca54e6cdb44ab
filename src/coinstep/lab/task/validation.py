"""Scores a model on the held-out data as it trains, and finds its best checkpoints."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn

from ..errors import LabError
from . import lightning
from .batches import Batch, Examples, count, to_device
from .calling import call
from .metrics import Tally, is_stateful
from .run import LOSS, Run
from .seeds import VALIDATION_SEED, seeded
from .task import Task

FEWEST_POINTS, MOST_POINTS = 10, 20
SHARE = 0.15
"""A forward pass is about a third of a step, so this share of a run's examples costs 5% of it."""
SMALLEST_SAMPLE = 64
CLEAR_GAIN = 0.01
"""On a sample, a checkpoint must beat the last by this share to be scored on all examples."""
MOST_STREAMED_BATCHES = 10_000
"""A stream may have no end."""


def held_out_batches(task: Task, sample: int | None = None) -> Iterator[Batch]:
    _, data = task.split()
    if isinstance(data, Examples):
        yield from (data.sample(sample) if sample else data).once(task.piece)
        return
    for number, batch in enumerate(islice(data.once(), sample and sample // task.piece)):
        if number == MOST_STREAMED_BATCHES:
            raise LabError(f"streamed validation data must end within {number:,} batches")
        yield batch


def plan(task: Task, examples: int) -> tuple[int, int | None]:
    """For a run that sees `examples`: how often to score, and on how many if not on all."""
    if task.validations:
        return task.validations, None
    _, held_out = task.split()
    sample = max(SHARE * examples / FEWEST_POINTS, SMALLEST_SAMPLE)
    if isinstance(held_out, Examples) and len(held_out) <= 2 * sample:
        return min(max(int(SHARE * examples / len(held_out)), FEWEST_POINTS), MOST_POINTS), None
    return FEWEST_POINTS, math.ceil(sample / task.piece) * task.piece


def score(task: Task, model: nn.Module, device: str, sample: int | None = None) -> dict[str, float]:
    """The loss and every metric, of a model that is in `eval` mode."""
    tallies = {name: Tally(metric, device) for name, metric in task.scores().items()}
    totals: dict[str, float] = defaultdict(float)
    stateful: dict[str, Any] = {}
    seen = 0
    # Autograd stays on, since a physics-informed loss differentiates the model. The seed is the
    # same each time, so the score neither varies by chance nor disturbs the training.
    with seeded(VALIDATION_SEED, device):
        for batch in held_out_batches(task, sample):
            seen += (examples := count(batch))
            means = _score_batch(task, model, to_device(batch, device), device, tallies)
            for name, mean in means.items():
                if is_stateful(mean):
                    stateful[name] = mean
                else:
                    totals[name] += _number(mean) * examples
        if not seen:
            raise LabError("validation has no examples")
        if task.uses_lightning(model):
            lightning.end_validation(model, stateful)
        scores = {name: _value(tally, strict=not sample) for name, tally in tallies.items()}
    for name, logged in stateful.items():
        scores[name] = _number(logged.compute() if is_stateful(logged) else logged)
    for logged in filter(is_stateful, stateful.values()):
        logged.reset()
    return scores | {name: total / seen for name, total in totals.items()}


def _score_batch(
    task: Task, model: nn.Module, batch: Batch, device: str, tallies: Mapping[str, Tally]
) -> dict[str, Any]:
    """Feed the tallies. Returns the loss, and what a LightningModule has logged."""
    logged: dict[str, Any] = {}
    loss: Tensor | float
    if task.uses_lightning(model):
        with task.precision(device):
            loss = lightning.held_out_loss(model, batch, logged)
            if tallies:
                _, output, target = call(model, batch, lambda *_: Tensor([0]), task.target)
    else:
        loss, output, target = task.forward(model, batch, device)
    for tally in tallies.values():
        tally.add(output, target, count(batch))
    return logged | {LOSS: _number(loss)}


def _number(value: Any) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def _value(tally: Tally, *, strict: bool) -> float:
    try:
        return tally.value()
    except (ValueError, ZeroDivisionError) as error:
        # A sample may lack a class, and AUC is then undefined.
        if strict or isinstance(error, LabError):
            raise
        return math.nan


def directions(task: Task) -> dict[str, bool | None]:
    """Whether higher is better, for the loss and for each of the task's metrics."""
    return {name: metric.higher_is_better for name, metric in task.scores().items()} | {LOSS: False}


class Validator:
    """Fills a run's held-out curves, its last scores and its best checkpoints.

    Where the curves use a sample, the best checkpoints are kept, to be scored on all examples.
    """

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        device: str,
        run: Run,
        higher_is_better: Mapping[str, bool],
    ) -> None:
        self.task, self.model, self.device, self.run = task, model, device, run
        known = {**directions(task), **higher_is_better}
        self._signs = {k: -1 if up else 1 for k, up in known.items() if up is not None}
        self._best: dict[str, tuple[int, float, list[Tensor]]] = {}
        self._latest: dict[str, float] = {}

    def record(self, step: int) -> float:
        """Add a point to the curves, and return its loss."""
        run = self.run
        self._latest = scores = score(self.task, self.model, self.device, run.sample)
        run.validation_steps.append(step)
        run.validation_losses.append(scores[LOSS])
        for name in scores.keys() - {LOSS}:
            run.validation_metrics.setdefault(name, []).append(scores[name])
        weights: list[Tensor] = []
        for name, sign in self._signs.items():
            cost = sign * scores.get(name, math.nan)
            if cost <= self._best.get(name, (0, math.inf))[1]:
                weights = weights or (self._copy() if run.sample else [])
                self._best[name] = step, cost, weights
        return scores[LOSS]

    def finish(self) -> float:
        """After the last `record`: fill in the scores on all examples, and return the loss."""
        run, end = self.run, self.run.validation_steps[-1]
        last = score(self.task, self.model, self.device) if run.sample else self._latest
        run.metrics = {name: value for name, value in last.items() if name != LOSS}
        whole = {end: last}
        for name in self._signs.keys() & last.keys():
            sign, run.best[name] = self._signs[name], (end, last[name])
            step, cost, weights = self._best.get(name, (end, math.nan, []))
            if run.sample and step not in whole:
                if sign * self._latest[name] - cost < CLEAR_GAIN * abs(cost):
                    continue
                whole[step] = self._score_with(weights)
            value = whole[step][name] if run.sample else sign * cost
            if not sign * value >= sign * last[name]:
                run.best[name] = step, value
        return last[LOSS]

    def _tensors(self) -> list[Tensor]:
        trained = (weight for weight in self.model.parameters() if weight.requires_grad)
        return [tensor.detach() for tensor in chain(trained, self.model.buffers())]

    def _copy(self) -> list[Tensor]:
        return [tensor.to("cpu", copy=True) for tensor in self._tensors()]

    def _score_with(self, weights: list[Tensor]) -> dict[str, float]:
        last = self._copy()
        self._load(weights)
        try:
            return score(self.task, self.model, self.device)
        finally:
            self._load(last)

    def _load(self, weights: list[Tensor]) -> None:
        for tensor, saved in zip(self._tensors(), weights, strict=True):
            # A buffer that has changed its shape is a cache.
            if tensor.shape == saved.shape and not tensor.equal(saved := saved.to(tensor.device)):
                tensor.copy_(saved)
