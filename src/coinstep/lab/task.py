"""A training job: a model, data and a loss."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .batches import Batch, Examples, Stream, source
from .errors import LabError, require_count

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """A job for optimizers to race on.

    A batch `(*inputs, target)` is scored as `loss(model(*inputs), target)`, and a dict batch as
    `loss(model(**others), batch["labels"])`. Without `loss`, the model gets the whole batch and
    returns its own loss, alone or as `.loss`, as Hugging Face models do.

    Args:
        model: makes a new model. It is called under the run's seed. Given a module instead, every
            run trains a copy. Only weights with `requires_grad` are trained.
        data: a tuple or dict of tensors with one row per example, a Dataset or a DataLoader.
        loss: returns the mean loss of a batch.
        validation: held-out data, in any form that `data` takes. By default a tenth of `data`.
        steps: the length of a run, in batches.
        batch_size: by default the DataLoader's, or 32. Larger batches are accumulated in pieces
            of this size.
        name: the report's title.
        metrics: more scores of held-out data, by name, each called like `loss`.
        validations: how many times a run scores the held-out data; 1 is at the end only. By
            default as often as costs about 1% of the run, and at most 20 times.
        autocast: `torch.bfloat16` runs the model under `torch.autocast`.
        clip: clip the gradient to this norm.

    >>> x = torch.randn(200, 3)
    >>> task = Task(lambda: nn.Linear(3, 1), (x, x.sum(1, True)), nn.functional.mse_loss, steps=50)
    >>> [len(part) for part in task.split()]
    [180, 20]
    """

    model: Callable[[], nn.Module] | nn.Module
    data: Any
    loss: Callable[[Any, Any], Tensor] | None = None
    validation: Any = None
    steps: int = 1000
    batch_size: int | None = None
    _: KW_ONLY
    name: str = "task"
    metrics: Mapping[str, Callable[[Any, Any], Any]] = field(default_factory=dict)
    validations: int | None = None
    autocast: torch.dtype | None = None
    clip: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise LabError(f"model must be a function that makes a model, not {self.model!r}")
        if self.loss is not None and (not callable(self.loss) or isinstance(self.loss, type)):
            raise LabError(f"loss must be a function of (output, target), not {self.loss!r}")
        require_count("steps", self.steps)
        for name in ("batch_size", "validations"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if not isinstance(self.metrics, Mapping) or not all(map(callable, self.metrics.values())):
            raise LabError(f"metrics must map names to functions, not {self.metrics!r}")
        if self.autocast not in (None, torch.bfloat16):
            # float16 would need loss scaling, whose skipped steps would make the runs unequal.
            raise LabError(f"autocast must be torch.bfloat16 or None, not {self.autocast!r}")
        if self.clip is not None and not self.clip > 0:
            raise LabError(f"clip must be above 0, not {self.clip!r}")
        self.split()

    def __repr__(self) -> str:
        return f"Task(name={self.name!r}, steps={self.steps}, batch_size={self.piece})"

    @property
    def piece(self) -> int:
        """The most examples that go through the model at once."""
        of_loader = self.data.batch_size if isinstance(self.data, DataLoader) else None
        return self.batch_size or of_loader or DEFAULT_BATCH_SIZE

    def __getstate__(self) -> dict[str, Any]:
        # Pickle would store the data a second time for the views that the split holds.
        return {key: value for key, value in vars(self).items() if key != "_split"}

    def split(self) -> tuple[Examples | Stream, Examples | Stream]:
        """The training data and the held-out data."""
        return self._split

    @cached_property
    def _split(self) -> tuple[Examples | Stream, Examples | Stream]:
        data = source("data", self.data, self.piece)
        if isinstance(data, Stream) and self.batch_size not in (None, data.loader.batch_size):
            raise LabError("this DataLoader makes its own batches, so leave batch_size out")
        if self.validation is not None:
            return data, source("validation", self.validation, self.piece)
        if isinstance(data, Stream):
            raise LabError(
                "data that is streamed or has its own sampler can't be split; pass validation="
            )
        return data.hold_out()

    def build(self) -> nn.Module:
        """Make a model to train."""
        model = copy.deepcopy(self.model) if isinstance(self.model, nn.Module) else self.model()
        if not isinstance(model, nn.Module):
            raise LabError(f"model() must return a torch.nn.Module, not {type(model).__name__}")
        if not any(weight.requires_grad for weight in model.parameters()):
            raise LabError("the model has no weights with requires_grad, so nothing can be trained")
        return model

    def on(self, device: str) -> Task:
        """The task for one run. A loss that is a module may hold tensors, or keep count."""
        if isinstance(self.loss, nn.Module):
            return replace(self, loss=copy.deepcopy(self.loss).to(device))
        return self

    def forward(self, model: nn.Module, batch: Batch, device: str) -> tuple[Tensor, Any, Any]:
        """Run one batch, and return its loss, the model's output and the target."""
        if self.autocast is None:
            return self._forward(model, batch)
        with torch.autocast(torch.device(device).type, self.autocast):
            return self._forward(model, batch)

    def _forward(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Any, Any]:
        if type(batch) is list or isinstance(batch, tuple):
            target = batch[-1]
            if self.loss is not None and len(batch) == 1:
                raise LabError("a batch must be (*inputs, target); to rebuild x, pass (x, x)")
            output = model(*batch) if self.loss is None else model(*batch[:-1])
        elif isinstance(batch, Mapping):
            inputs = dict(batch)
            target = inputs.get("labels")
            if self.loss is not None and inputs.pop("labels", None) is None:
                raise LabError(f"with loss=, a dict batch needs 'labels'; it has {list(batch)}")
            output = model(**inputs)
        else:
            return self._forward(model, [batch])
        loss = _own_loss(output) if self.loss is None else self.loss(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            who = "with no loss= given, the model" if self.loss is None else "loss"
            raise LabError(f"{who} must return a tensor of one number, not {got}")
        return loss, output, target


def _own_loss(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("loss", output)
    return getattr(output, "loss", output)
