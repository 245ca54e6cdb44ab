"""Try a task out before a race: fail early, keep it fair, and learn what identifies it."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from coinstep.step_sizes.first_guess import FirstGuess, weight_stats

from ..cache.evidence import Evidence, source_files, watching_files
from ..cache.fingerprint import data_fingerprint, environment, fingerprint
from ..errors import LabError, blame
from ..task import Task
from ..task.batches import Examples, to_device
from ..task.seeds import FIRST_RUN_SEED, VALIDATION_SEED, seeded
from ..task.training import batch_and_steps, training_batches
from ..task.validation import directions, held_out_batches, score
from .contenders import ADAMS_RATE

# Weights, gradients, four tensors of state, and room for an optimizer's temporaries.
COPIES_OF_WEIGHTS = 8


@dataclass
class DryRun:
    task: Task
    """The task to run, which differs from the user's if its models were not independent."""
    identity: str
    evidence: Evidence
    bytes_per_run: int
    adams_rate: float
    """A guess, from the size of the weights and from whether they are trained."""
    scores: dict[str, bool | None]
    """Each held-out score, and whether higher is better."""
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
            size = self.task.piece
            with blame("the task's data can't be read"), seeded(seed):
                batches = training_batches(self.task, size, -(-count // size), seed)[1]
                self._examples[count, seed] = _hash_of_batches(batches)
        return self._examples[count, seed]


def dry_run(task: Task, device: str) -> DryRun:
    # Ahead of all else, which may change what the task refers to.
    identity = [fingerprint(task.data, task.validation)]
    notes: list[str] = []
    with seeded(FIRST_RUN_SEED), watching_files() as evidence:
        with blame("the task's model can't be built"):
            task, model = _independent_models(task, notes)
        identity.append(fingerprint(model))
        with blame("the task's data can't be read"):
            batch = _first_batch(task)
            if data_fingerprint(batch) != data_fingerprint(_first_batch(task)):
                notes.append(
                    "The data changes from one reading to the next under the same seed, so runs "
                    "may see unequal batches. Draw from the global generators of torch, numpy or "
                    "random."
                )
            identity.append(_hash_of_held_out(task))
        with seeded(FIRST_RUN_SEED, device):
            replay, scores, activations = _try_a_step(
                task.on(device), model.to(device), batch, device
            )
    settings = [task.steps, task.piece, task.validations, task.autocast, task.clip, task.target]
    settings += [torch.get_default_dtype(), torch.get_float32_matmul_precision()]
    # The replay shows changes that nothing else does, such as in an environment variable. Its
    # last digits depend on the number of threads.
    settings += [f"{number:.4g}" for number in replay]
    code = fingerprint(task.model, task.loss, dict(task.metrics))
    size = sum(w.nbytes * (COPIES_OF_WEIGHTS if w.requires_grad else 1) for w in model.parameters())
    known = directions(task)
    found = DryRun(
        task,
        data_fingerprint(environment(), identity, settings, code),
        source_files() | evidence,
        size + activations,
        _guess_adams_rate(model, task.steps),
        {name: known.get(name) for name in scores},
        notes,
    )
    del model
    torch.cuda.empty_cache()  # The workers will need that memory.
    return found


def _hash_of_batches(batches: Iterable[Any]) -> str:
    return data_fingerprint(list(map(data_fingerprint, batches)))


def _hash_of_held_out(task: Task) -> str:
    _, held_out = task.split()
    with seeded(VALIDATION_SEED):
        known = isinstance(held_out, Examples) and held_out.in_memory
        return "" if known else _hash_of_batches(held_out_batches(task))


def _guess_adams_rate(model: nn.Module, steps: int) -> float:
    """The geometric mean, over the weights, of the step sizes that Auto would start with."""
    weights = [w for w in model.parameters() if w.requires_grad and not nn.parameter.is_lazy(w)]
    weights = [weight for weight in weights if weight.numel() and weight.layout == torch.strided]
    stats = [weight_stats(weight, {}) for weight in weights]
    guesses = FirstGuess(length_power=0)(stats, not any(s.is_matrix for s in stats), steps)
    logs = [w.numel() * float(g.step_size.log()) for w, g in zip(weights, guesses, strict=True)]
    guess = math.exp(sum(logs) / max(sum(weight.numel() for weight in weights), 1))
    return guess if weights and 0 < guess < math.inf else ADAMS_RATE


def _independent_models(task: Task, notes: list[str]) -> tuple[Task, nn.Module]:
    """Make sure that a seed gives the same weights each time, in memory of their own."""
    first, second = _build(task), _build(task)
    if _addresses(first) & _addresses(second):
        # Such as a pretrained backbone made outside the factory: one run would train the next's.
        task = replace(task, model=partial(_copy_of, task.model))
        first, second = _build(task), _build(task)
    if data_fingerprint(first.state_dict()) != data_fingerprint(second.state_dict()):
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


def _try_a_step(
    task: Task, model: nn.Module, batch: Any, device: str
) -> tuple[list[float], list[str], int]:
    """Run a training batch and some held-out ones.

    Returns the numbers that came of them, the names of the scores, and the activations' bytes.
    """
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
        scores = score(task, model, device, sample=2 * task.piece)
    grads = [w.grad.to_dense() for w in model.parameters() if w.grad is not None]
    norm = nn.utils.get_total_norm(grads).item()
    return [loss.item(), norm, *scores.values()], list(scores), 2 * sum(sizes)
