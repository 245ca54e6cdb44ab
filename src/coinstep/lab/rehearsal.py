"""Try a task out before a race: fail early, keep it fair, and learn what identifies it."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from .batches import Examples, to_device
from .digest import Digest
from .errors import LabError, blame
from .seeds import FIRST_RUN_SEED, VALIDATION_SEED, seeded
from .task import Task
from .training import batch_and_steps, held_out_batches, training_batches

# Weights, gradients, four tensors of state, and room for an optimizer's temporaries.
COPIES_OF_WEIGHTS = 8


@dataclass
class Rehearsal:
    task: Task
    """The task to run, which differs from the user's if its models were not independent."""
    identity: Digest
    bytes_per_run: int
    notes: list[str]
    _examples: dict[tuple[int, int], str] = field(default_factory=dict)

    def examples(self, count: int, seed: int) -> str:
        """A hash of the first `count` examples that a seed draws.

        A Dataset may read files, which can change while the object stays the same.
        """
        data, _ = self.task.split()
        if isinstance(data, Examples):
            if data.in_memory:
                return ""
            if count >= len(data):
                count, seed = len(data), 0
        if (count, seed) not in self._examples:
            digest = Digest()
            size = self.task.piece
            with blame("the task's data can't be read"), seeded(seed):
                for batch in training_batches(self.task, size, -(-count // size), seed)[1]:
                    digest.add(batch)
            self._examples[count, seed] = digest.hex()
        return self._examples[count, seed]


def rehearse(task: Task, device: str) -> Rehearsal:
    identity = Digest(task.data, task.validation)
    identity.add(task.steps, task.piece, task.validations, task.autocast, task.clip)
    identity.add(torch.get_default_dtype(), torch.get_float32_matmul_precision())
    notes: list[str] = []
    with blame("the task's model can't be built"):
        task, model = _independent_models(task, notes)
    identity.add(model)
    with blame("the task's data can't be read"):
        batch = _first_batch(task)
        if Digest(batch).hex() != Digest(_first_batch(task)).hex():
            notes.append(
                "The data changes from one reading to the next under the same seed, so runs may "
                "see unequal batches. Draw from the global generators of torch, numpy or random."
            )
        _, held_out = task.split()
        with seeded(VALIDATION_SEED):
            if not (isinstance(held_out, Examples) and held_out.in_memory):
                for held_out_batch in held_out_batches(task):
                    identity.add(held_out_batch)
    with seeded(FIRST_RUN_SEED, device):
        loss, activations = _try_a_step(task.on(device), model.to(device), batch, device)
    # Only now have the imports inside functions been made.
    identity.add(task.model, task.loss, dict(task.metrics), [*map(type, model.modules())])
    # The loss shows changes that no object does, such as a file that it reads. Its last digits
    # depend on the number of threads.
    identity.add(f"{loss:.4g}")
    weights = sum(
        w.nbytes * (COPIES_OF_WEIGHTS if w.requires_grad else 1) for w in model.parameters()
    )
    del model
    torch.cuda.empty_cache()  # The workers will need that memory.
    return Rehearsal(task, identity, weights + activations, notes)


def _independent_models(task: Task, notes: list[str]) -> tuple[Task, nn.Module]:
    """Make sure that a seed gives the same weights each time, in memory of their own."""
    first, second = _build(task), _build(task)
    if _addresses(first) & _addresses(second):
        # Such as a pretrained backbone made outside the factory: one run would train the next's.
        task = replace(task, model=partial(_copy_of, task.model))
        first, second = _build(task), _build(task)
    if Digest(first.state_dict()).hex() != Digest(second.state_dict()).hex():
        notes.append("The model ignores the seed, so every run starts from one copy of it.")
        task = replace(task, model=second)
        first = _build(task)
    return task, first


def _build(task: Task) -> nn.Module:
    with seeded(FIRST_RUN_SEED):
        return task.build()


def _copy_of(factory: Any) -> nn.Module:
    return copy.deepcopy(factory())


def _addresses(model: nn.Module) -> set[int]:
    tensors = chain(model.parameters(), model.buffers())
    dense = [t for t in tensors if not nn.parameter.is_lazy(t) and t.layout == torch.strided]
    return {tensor.data_ptr() for tensor in dense} - {0} | set(map(id, model.parameters()))


def _first_batch(task: Task) -> Any:
    size, _ = batch_and_steps(task)
    with seeded(FIRST_RUN_SEED):
        return next(training_batches(task, size, 1, FIRST_RUN_SEED)[1])


def _try_a_step(task: Task, model: nn.Module, batch: Any, device: str) -> tuple[float, int]:
    """Run a training batch and a held-out one. Return the first loss and the activations' bytes."""
    sizes: list[int] = []

    def note_size(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.numel() * output.element_size())

    with blame("the task fails on its first batch"), torch.enable_grad():
        model.train()
        with nn.modules.module.register_module_forward_hook(note_size), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*when there are global hooks")
            loss, _, _ = task.forward(model, to_device(batch, device), device)
        if not loss.requires_grad:
            raise LabError("the loss has no gradient: it doesn't depend on the trainable weights")
        loss.backward()
    if not loss.isfinite():
        raise LabError(f"the task's loss is {loss.item()} before any training; check its data")
    with blame("the task fails on its held-out data"), torch.enable_grad():
        model.eval()
        for held_out in islice(held_out_batches(task), 1):
            _, output, target = task.forward(model, to_device(held_out, device), device)
            with torch.no_grad():
                for metric in task.metrics.values():
                    float(metric(output, target))
    return loss.item(), 2 * sum(sizes)
