"""A training job: a model, data and a loss."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..errors import LabError, require_count
from . import lightning
from .batches import Batch, Examples, Stream, source
from .calling import Outcome, call
from .metrics import Metric, as_metric

DEFAULT_BATCH_SIZE = 32
MOST_STEPS, MOST_EXAMPLES, MOST_VALIDATIONS = 10**8, 10**9, 10**4


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """A job for optimizers to race on.

    A batch `(*inputs, target)` is scored as `loss(model(*inputs), target)`, and a dict batch as
    `loss(model(**others), batch[target])`. Without `loss`, the model gets the whole batch and
    returns its own loss, alone or as `.loss`, as Hugging Face models do. A LightningModule gets it
    in `training_step`.

    Args:
        model: makes a new model. It is called under the run's seed. Given a module instead, every
            run trains a copy. Only weights with `requires_grad` are trained.
        data: a tuple or dict of tensors with one row per example, a Dataset, a DataLoader or a
            LightningDataModule. By default a LightningModule's own loaders.
        loss: returns the mean loss of a batch.
        validation: held-out data, in any form that `data` takes. By default a tenth of `data`.
        steps: the length of a run, in batches.
        batch_size: by default the DataLoader's, or 32. Larger batches are accumulated in pieces
            of this size.
        name: the report's title.
        metrics: more scores of held-out data, by name: each a `Metric`, a torchmetrics object, or
            a function like `loss`, which is averaged over the batches.
        target: the key of a dict batch's target. By default the one key that the model doesn't
            take, or else "labels", "label", "targets", "target" or "y".
        validations: how many times a run scores all held-out data; 1 is at the end only. By
            default it scores 10 to 20 times, on a sample if that would cost over about 5%.
        autocast: `torch.bfloat16` runs the model under `torch.autocast`.
        clip: clip the gradient to this norm.

    >>> x = torch.randn(200, 3)
    >>> task = Task(lambda: nn.Linear(3, 1), (x, x.sum(1, True)), nn.functional.mse_loss, steps=50)
    >>> [len(part) for part in task.split()]
    [180, 20]
    """

    model: Callable[[], nn.Module] | nn.Module
    data: Any = None
    loss: Callable[[Any, Any], Tensor] | None = None
    validation: Any = None
    steps: int = 1000
    batch_size: int | None = None
    _: KW_ONLY
    name: str = "task"
    metrics: Mapping[str, Metric | Callable[[Any, Any], Any]] = field(default_factory=dict)
    target: str | None = None
    validations: int | None = None
    autocast: torch.dtype | None = None
    clip: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.model):
            raise LabError(f"model must be a function that makes a model, not {self.model!r}")
        if self.loss is not None and (not callable(self.loss) or isinstance(self.loss, type)):
            raise LabError(f"loss must be a function of (output, target), not {self.loss!r}")
        require_count("steps", self.steps, MOST_STEPS)
        for name, most in ("batch_size", MOST_EXAMPLES), ("validations", MOST_VALIDATIONS):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), most)
        if not hasattr(self.metrics, "items") or not all(isinstance(k, str) for k in self.metrics):
            raise LabError(f"metrics must map names to functions, not {self.metrics!r}")
        self.scores()
        if self.autocast not in (None, torch.bfloat16):
            # float16 would need loss scaling, whose skipped steps would make the runs unequal.
            raise LabError(f"autocast must be torch.bfloat16 or None, not {self.autocast!r}")
        if self.clip is not None and not (isinstance(self.clip, Real) and self.clip > 0):
            raise LabError(f"clip must be above 0, not {self.clip!r}")
        if self.data is None or lightning.defines(self.data, "train_dataloader"):
            self._take_lightnings_loaders()
        self.split()

    def _take_lightnings_loaders(self) -> None:
        owner = self.data
        if owner is None and not lightning.is_lightning(owner := self._instance()):
            raise LabError("the task needs data, unless its model is a LightningModule")
        data, held_out = lightning.loaders(owner)
        object.__setattr__(self, "data", data)
        if self.validation is None:
            object.__setattr__(self, "validation", held_out)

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

    def scores(self) -> dict[str, Metric]:
        return {name: as_metric(metric) for name, metric in self.metrics.items()}

    def uses_lightning(self, model: nn.Module) -> bool:
        return self.loss is None and lightning.is_lightning(model)

    def _instance(self) -> Any:
        return copy.deepcopy(self.model) if isinstance(self.model, nn.Module) else self.model()

    def build(self) -> nn.Module:
        """Make a model to train."""
        model = self._instance()
        if not isinstance(model, nn.Module):
            raise LabError(f"model() must return a torch.nn.Module, not {type(model).__name__}")
        if self.uses_lightning(model):
            lightning.prepare(model)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise LabError("the model has no weights with requires_grad, so nothing can be trained")
        return model

    def on(self, device: str) -> Task:
        """The task for one run. A loss that is a module may hold tensors, or keep count."""
        if isinstance(self.loss, nn.Module):
            return replace(self, loss=copy.deepcopy(self.loss).to(device))
        return self

    def precision(self, device: str) -> AbstractContextManager[Any]:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(torch.device(device).type, self.autocast)

    def forward(self, model: nn.Module, batch: Batch, device: str) -> Outcome:
        """Run one batch, and return its loss, the model's output and the target."""
        with self.precision(device):
            if self.uses_lightning(model):
                return Outcome(lightning.training_loss(model, batch), None, None)
            return call(model, batch, self.loss, self.target)
