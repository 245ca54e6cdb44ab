"""One training run."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from coinstep.schedules import Scheduler

from ..errors import LabError
from .batches import Batch, Stream, to_device
from .run import Run
from .seeds import seeded
from .task import Task
from .validation import Validator, plan

BatchSize = int | Literal["full"] | None

CURVE_POINTS = 50


def batch_and_steps(task: Task, batch_size: BatchSize = None) -> tuple[int, int]:
    """A batch size as a number, and the steps in which it sees the task's count of examples."""
    data, _ = task.split()
    if isinstance(data, Stream):
        if batch_size not in (None, data.loader.batch_size):
            raise LabError("this task's data makes its own batches, so their size can't be changed")
        return task.piece, task.steps
    usual = min(task.piece, len(data))
    size = len(data) if batch_size == "full" else min(batch_size or usual, len(data))
    return size, max(1, round(task.steps * usual / size))


def train(
    task: Task,
    optimizer: Callable[[list[nn.Parameter]], Optimizer],
    schedule: Callable[[int], float] | None = None,
    seed: int = 0,
    *,
    batch_size: BatchSize = None,
    steps: int | None = None,
    device: torch.device | str = "cpu",
    higher_is_better: Mapping[str, bool] | None = None,
    give_up: Callable[[Run], bool] | None = None,
) -> Run:
    """Train a new model once. The seed fixes its starting weights, batches and dropout.

    Args:
        optimizer: makes the optimizer from the trainable weights.
        schedule: maps the step, from 0, to a multiplier on the optimizer's rate.
        batch_size: instead of the task's; "full" is all the training data.
        steps: by default, as many as it takes to see the task's count of examples.
        higher_is_better: the direction of metrics that don't state theirs.
        give_up: is asked after each validation but the last. True ends the run as "stopped".

    A loss that is not finite ends the run as "diverged". Exceptions are not caught.

    >>> x = torch.randn(200, 3)
    >>> task = Task(lambda: nn.Linear(3, 1), (x, x.sum(1, True)), nn.functional.mse_loss, steps=99)
    >>> train(task, lambda weights: torch.optim.SGD(weights, lr=0.1)).loss < 1e-6
    True
    """
    size, usual_steps = batch_and_steps(task, batch_size)
    with seeded(seed, device), torch.enable_grad():
        trainer = _Trainer(task.on(str(device)), optimizer, schedule, str(device))
        return trainer.run(size, steps or usual_steps, seed, higher_is_better or {}, give_up)


def training_batches(task: Task, size: int, steps: int, seed: int) -> tuple[list[int], Iterator]:
    """The sizes of the pieces that make up one batch, and the pieces for a whole run."""
    data, _ = task.split()
    if isinstance(data, Stream):
        return [size], islice(data.forever(), steps)
    # Near-equal pieces: a last piece of one example would stop BatchNorm.
    pieces = math.ceil(size / task.piece)
    sizes = [size // pieces + (piece < size % pieces) for piece in range(pieces)]
    return sizes, data.draw(sizes, steps, seed)


class _Trainer:
    def __init__(
        self,
        task: Task,
        optimizer: Callable[[list[nn.Parameter]], Optimizer],
        schedule: Callable[[int], float] | None,
        device: str,
    ) -> None:
        self.task, self.device = task, device
        self.model = task.build().to(device)
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer: Any = optimizer(self.weights)
        self.scheduler = Scheduler(self.optimizer, schedule) if schedule else None
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.clears_itself = type(self.optimizer).zero_grad is not Optimizer.zero_grad
        self.moves = device != "cpu"

    def run(
        self,
        size: int,
        steps: int,
        seed: int,
        higher_is_better: Mapping[str, bool],
        give_up: Callable[[Run], bool] | None,
    ) -> Run:
        sizes, batches = training_batches(self.task, size, steps, seed)
        shares = [piece / size for piece in sizes]
        points, sample = plan(self.task, size * steps)
        validate_at, run, done, elapsed = _spread(steps, points), Run(sample=sample), 0, 0.0
        validator = Validator(self.task, self.model, self.device, run, higher_is_better)
        self._set_training(True)
        for stop in sorted({1} | _spread(steps, CURVE_POINTS) | validate_at):
            started = time.perf_counter()
            loss = sum(float(x) for x in [self._step(batches, shares) for _ in range(stop - done)])
            elapsed += time.perf_counter() - started
            loss, done = loss / (stop - done), stop
            self._note(run, stop, elapsed, loss)
            if stop in (1, steps):
                self._note_layers(run)
            if stop in validate_at and math.isfinite(loss):
                self._set_training(False)
                loss = validator.record(stop)
                loss = validator.finish() if stop == steps and math.isfinite(loss) else loss
                self._set_training(True)
            if not math.isfinite(loss):
                run.status, run.message = "diverged", f"the loss was {loss} by step {stop}"
                break
            if give_up and stop in validate_at and stop < steps and give_up(run):
                run.status = "stopped"
                break
        else:
            run.loss = loss
        _forgive_first_step(run)
        return run

    def _note(self, run: Run, step: int, seconds: float, loss: float) -> None:
        run.steps.append(step)
        run.times.append(seconds)
        run.train_losses.append(loss)
        if sizes := self._step_sizes():
            run.step_sizes.append(sizes)

    def _note_layers(self, run: Run) -> None:
        """Auto keeps a step size in each tensor's state."""
        states = self.optimizer.state if hasattr(self.optimizer, "step_sizes") else {}
        for name, weight in self.model.named_parameters():
            if size := float(states.get(weight, {}).get("step_size", 0)):
                run.layer_step_sizes[name] = run.layer_step_sizes.get(name, (size,))[0], size

    def _step(self, batches: Iterator[Batch], shares: list[float]) -> Tensor | float:
        if self.needs_closure:
            pieces = list(islice(batches, len(shares)))
            loss = self.optimizer.step(lambda: self._gradient(iter(pieces), shares))
        else:
            loss = self._gradient(batches, shares)
            self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        # Reading a GPU's loss would make every step wait for the device.
        return loss.detach() if self.moves else loss.item()

    def _gradient(self, batches: Iterator[Batch], shares: list[float]) -> Tensor:
        if self.clears_itself:
            self.optimizer.zero_grad()
        else:
            # What torch's zero_grad does, less the wrappers that are 3% of a small model's step.
            for weight in self.weights:
                weight.grad = None
        if len(shares) == 1:
            total = self._loss(next(batches))
            total.backward()
        else:
            total = torch.zeros((), device=self.device)
            for share in shares:
                loss = self._loss(next(batches)) * share
                loss.backward()
                total = total + loss.detach()
        if self.task.clip is not None:
            nn.utils.clip_grad_norm_(self.weights, self.task.clip)
        return total

    def _loss(self, batch: Batch) -> Tensor:
        if self.moves:
            batch = to_device(batch, self.device)
        return self.task.forward(self.model, batch, self.device).loss

    def _step_sizes(self) -> list[float]:
        if hasattr(self.optimizer, "step_sizes"):
            return [float(size) for size in self.optimizer.step_sizes()]
        # Where the Prodigy packages keep theirs. Without a "d0", "d" is Adafactor's constant.
        return [float(g["d"] * g["lr"]) for g in self.optimizer.param_groups if "d0" in g]

    def _set_training(self, training: bool) -> None:
        self.model.train(training)
        # Schedule-free optimizers keep other weights for evaluation.
        switch = getattr(self.optimizer, "train" if training else "eval", None)
        if callable(switch):
            switch()


def _spread(steps: int, points: int) -> set[int]:
    return {math.ceil(steps * point / points) for point in range(1, points + 1)}


def _forgive_first_step(run: Run) -> None:
    """Charge the first step like the others: it loads or compiles kernels, once per process."""
    if len(run.steps) > 1:
        usual = (run.times[-1] - run.times[0]) / (run.steps[-1] - 1)
        excess = max(0.0, run.times[0] - usual)
        run.times = [seconds - excess for seconds in run.times]
