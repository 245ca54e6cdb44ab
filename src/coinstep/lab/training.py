"""One training run."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from coinstep.schedules import Scheduler

from .batches import Batch, Examples, Stream, count, to_device
from .errors import LabError
from .seeds import VALIDATION_SEED, seeded
from .task import Task

BatchSize = int | Literal["full"] | None

CURVE_POINTS = 50
MOST_VALIDATIONS = 20
# A forward pass is about a third of a step, so this many examples cost about 1% of a run.
VALIDATION_SHARE = 0.03
# A stream may have no end.
MOST_STREAMED_VALIDATION_BATCHES = 10_000


@dataclass
class Run:
    """What one run measured.

    `steps`, `times`, `train_losses` and `step_sizes` go together, point by point. A training loss
    is the mean over the steps since the point before. Times count training alone, in seconds.
    """

    loss: float = math.inf
    """The held-out loss at the end; infinite if the run diverged or failed."""
    metrics: dict[str, float] = field(default_factory=dict)
    status: Literal["finished", "diverged", "failed"] = "finished"
    message: str = ""
    steps: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    train_losses: list[float] = field(default_factory=list)
    step_sizes: list[list[float]] = field(default_factory=list)
    validation_steps: list[int] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.times[-1] if self.times else 0.0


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
) -> Run:
    """Train a new model once. The seed fixes its starting weights, batches and dropout.

    Args:
        optimizer: makes the optimizer from the trainable weights.
        schedule: maps the step, from 0, to a multiplier on the optimizer's rate.
        batch_size: instead of the task's; "full" is all the training data.
        steps: by default, as many as it takes to see the task's count of examples.

    A loss that is not finite ends the run as "diverged". Exceptions are not caught.

    >>> x = torch.randn(200, 3)
    >>> task = Task(lambda: nn.Linear(3, 1), (x, x.sum(1, True)), nn.functional.mse_loss, steps=99)
    >>> train(task, lambda weights: torch.optim.SGD(weights, lr=0.1)).loss < 1e-6
    True
    """
    size, usual_steps = batch_and_steps(task, batch_size)
    with seeded(seed, device), torch.enable_grad():
        trainer = _Trainer(task.on(str(device)), optimizer, schedule, str(device))
        return trainer.run(size, steps or usual_steps, seed)


def training_batches(task: Task, size: int, steps: int, seed: int) -> tuple[list[int], Iterator]:
    """The sizes of the pieces that make up one batch, and the pieces for a whole run."""
    data, _ = task.split()
    if isinstance(data, Stream):
        return [size], islice(data.forever(), steps)
    # Near-equal pieces: a last piece of one example would stop BatchNorm.
    pieces = math.ceil(size / task.piece)
    sizes = [size // pieces + (piece < size % pieces) for piece in range(pieces)]
    return sizes, data.draw(sizes, steps, seed)


def held_out_batches(task: Task) -> Iterator[Batch]:
    _, data = task.split()
    if isinstance(data, Examples):
        yield from data.once(task.piece)
        return
    for number, batch in enumerate(data.once()):
        if number == MOST_STREAMED_VALIDATION_BATCHES:
            raise LabError(f"streamed validation data must end within {number:,} batches")
        yield batch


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

    def run(self, size: int, steps: int, seed: int) -> Run:
        sizes, batches = training_batches(self.task, size, steps, seed)
        shares = [piece / size for piece in sizes]
        validate_at = _spread(steps, self._validations(size * steps))
        run, done, elapsed = Run(), 0, 0.0
        self._set_training(True)
        for stop in sorted({1} | _spread(steps, CURVE_POINTS) | validate_at):
            started = time.perf_counter()
            losses = [self._step(batches, shares) for _ in range(stop - done)]
            loss = sum(map(float, losses)) / len(losses)
            elapsed += time.perf_counter() - started
            done = stop
            run.steps.append(stop)
            run.times.append(elapsed)
            run.train_losses.append(loss)
            if sizes_found := self._step_sizes():
                run.step_sizes.append(sizes_found)
            if stop in validate_at and math.isfinite(loss):
                loss, run.metrics = self._validate()
                run.validation_steps.append(stop)
                run.validation_losses.append(loss)
            if not math.isfinite(loss):
                run.status, run.message = "diverged", f"the loss was {loss} by step {stop}"
                break
        else:
            run.loss = loss
        _forgive_first_step(run)
        return run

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
            total = self._forward(next(batches))[0]
            total.backward()
        else:
            total = torch.zeros((), device=self.device)
            for share in shares:
                loss = self._forward(next(batches))[0] * share
                loss.backward()
                total = total + loss.detach()
        if self.task.clip is not None:
            nn.utils.clip_grad_norm_(self.weights, self.task.clip)
        return total

    def _forward(self, batch: Batch) -> tuple[Tensor, Any, Any]:
        if self.moves:
            batch = to_device(batch, self.device)
        return self.task.forward(self.model, batch, self.device)

    def _validate(self) -> tuple[float, dict[str, float]]:
        # Autograd stays on, since a physics-informed loss differentiates the model. The seed is
        # the same each time, so the score neither varies by chance nor disturbs the training.
        self._set_training(False)
        total, seen, metrics = 0.0, 0, dict.fromkeys(self.task.metrics, 0.0)
        with seeded(VALIDATION_SEED, self.device):
            for batch in held_out_batches(self.task):
                loss, output, target = self._forward(batch)
                examples = count(batch)
                seen += examples
                total += loss.item() * examples
                for name, metric in self.task.metrics.items():
                    with torch.no_grad():
                        metrics[name] += float(metric(output, target)) * examples
                del loss, output
        if not seen:
            raise LabError("validation has no examples")
        self._set_training(True)
        return total / seen, {name: value / seen for name, value in metrics.items()}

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

    def _validations(self, examples: int) -> int:
        _, held_out = self.task.split()
        if self.task.validations or isinstance(held_out, Stream):
            return self.task.validations or 1
        return min(max(1, int(VALIDATION_SHARE * examples / len(held_out))), MOST_VALIDATIONS)


def _spread(steps: int, points: int) -> set[int]:
    return {math.ceil(steps * point / points) for point in range(1, points + 1)}


def _forgive_first_step(run: Run) -> None:
    """Charge the first step like the others: it loads or compiles kernels, once per process."""
    if len(run.steps) > 1:
        usual = (run.times[-1] - run.times[0]) / (run.steps[-1] - 1)
        excess = max(0.0, run.times[0] - usual)
        run.times = [seconds - excess for seconds in run.times]
