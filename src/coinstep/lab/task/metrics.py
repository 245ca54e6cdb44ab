"""Scores of held-out data besides the loss."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import LabError


@dataclass(frozen=True)
class Metric:
    """A score that is computed once over all held-out examples, as AUC and F1 must be.

    Args:
        function: takes the model's outputs and the targets, each joined into one batch on the CPU.
            Or a torchmetrics object.
        higher_is_better: which way to rank.
        per_batch: call `function` on each batch, and average. That is right only for a mean, and
            needs no memory for the outputs.

    >>> def accuracy(logits, labels):
    ...     return (logits.argmax(1) == labels).float().mean()
    >>> metrics = {"accuracy": Metric(accuracy, higher_is_better=True)}
    >>> metrics["accuracy"].higher_is_better
    True
    """

    function: Callable[[Any, Any], Any]
    _: KW_ONLY
    higher_is_better: bool | None
    per_batch: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function) or isinstance(self.function, type):
            raise LabError(f"a metric needs a function of (output, target), not {self.function!r}")
        if not isinstance(self.higher_is_better, bool | None):
            raise LabError(f"higher_is_better must be True or False, not {self.higher_is_better!r}")


def as_metric(given: Any) -> Metric:
    """A torchmetrics object knows its direction. A plain function is a mean, and has none."""
    if isinstance(given, Metric):
        return given
    direction = getattr(given, "higher_is_better", None)
    return Metric(given, higher_is_better=direction, per_batch=True)


def is_stateful(metric: Any) -> bool:
    """Whether it has torchmetrics' interface."""
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


class Tally:
    """One metric, over one pass of the held-out data."""

    def __init__(self, metric: Metric, device: str) -> None:
        self._function: Any = metric.function
        self._per_batch, self._stateful = metric.per_batch, is_stateful(metric.function)
        if self._stateful:
            self._function = copy.deepcopy(self._function)
            getattr(self._function, "to", str)(device)
            self._function.reset()
        self._batches: list[tuple[Any, Any]] = []
        self._total, self._examples = 0.0, 0

    @torch.no_grad()
    def add(self, output: Any, target: Any, examples: int) -> None:
        if self._stateful:
            self._function.update(getattr(output, "logits", output).detach(), target)
        elif self._per_batch:
            self._total += float(self._function(output, target)) * examples
            self._examples += examples
        else:
            self._batches.append((_kept(output), _kept(target)))

    @torch.no_grad()
    def value(self) -> float:
        if self._stateful:
            return float(self._function.compute())
        if self._per_batch:
            return self._total / self._examples
        return float(self._function(*_joined(self._batches)))


def _kept(value: Any) -> Any:
    """What can be joined of an output, on the CPU and in a dtype that NumPy has."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return value.float() if value.dtype == torch.bfloat16 else value
    if isinstance(value, Mapping):
        return _like(value, {key: _kept(item) for key, item in value.items()})
    if isinstance(value, tuple | list):
        return _like(value, list(map(_kept, value)))
    return value if isinstance(value, str | int | float) else None


def _joined(batches: Any) -> Any:
    first = batches[0]
    if isinstance(first, Tensor):
        if len({batch.shape[1:] for batch in batches}) > 1:
            raise LabError(
                "the outputs of two batches differ in shape, so a metric can't see them joined; "
                "give it per_batch=True, or use a torchmetrics object"
            )
        return torch.cat(list(map(torch.atleast_1d, batches)))
    if isinstance(first, Mapping):
        return _like(first, {key: _joined([batch[key] for batch in batches]) for key in first})
    if not isinstance(first, tuple | list):
        return None
    if all(isinstance(item, str | int | float) for item in first):
        return [item for batch in batches for item in batch]
    return _like(first, [_joined(parts) for parts in zip(*batches, strict=True)])


def _like(container: Any, items: Any) -> Any:
    """Named tuples and Hugging Face's outputs take their items as arguments."""
    if isinstance(items, dict):
        kind: Any = type(container)
        return kind(**items) if is_dataclass(container) else items
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
