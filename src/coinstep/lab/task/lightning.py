"""A LightningModule as a task. Lightning itself is not imported, and no Trainer runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..errors import LabError
from .calling import as_loss


def is_lightning(model: Any) -> bool:
    return hasattr(model if isinstance(model, type) else type(model), "training_step")


def defines(owner: Any, hook: str) -> bool:
    """Whether a class of the user's overrides this hook of Lightning's."""
    home = getattr(getattr(type(owner), hook, None), "__module__", "lightning")
    return home.partition(".")[0] not in ("lightning", "pytorch_lightning")


def loaders(owner: Any) -> tuple[Any, Any]:
    """The training and the held-out data of a LightningModule or a LightningDataModule."""
    if not defines(owner, "train_dataloader"):
        raise LabError(f"{type(owner).__name__} has no train_dataloader(); give the Task its data")
    _set_up(owner)
    held_out = owner.val_dataloader() if defines(owner, "val_dataloader") else None
    return owner.train_dataloader(), held_out


def prepare(module: Any) -> None:
    """Call the hooks in which a module may make its layers."""
    if not getattr(module, "automatic_optimization", True):
        raise LabError("a LightningModule that steps its own optimizers can't be raced")
    _set_up(module)
    if defines(module, "configure_model"):
        module.configure_model()


def training_loss(module: Any, batch: Any) -> Tensor:
    with logging_to(module, lambda name, value: None):
        return as_loss(_step(module.training_step, batch), "training_step")


def held_out_loss(module: Any, batch: Any, logged: dict[str, Any]) -> Tensor | float:
    """The loss that `validation_step` logs, or else `training_step`'s. `logged` gets the rest."""
    if defines(module, "validation_step"):
        with logging_to(module, logged.__setitem__):
            _step(module.validation_step, batch)
    losses = [k for k, value in logged.items() if "loss" in k and isinstance(value, Tensor | float)]
    # Beside a total, the names of its terms are longer.
    return logged.pop(min(losses, key=len)) if losses else training_loss(module, batch)


def end_validation(module: Any, logged: dict[str, Any]) -> None:
    if defines(module, "on_validation_epoch_end"):
        with logging_to(module, logged.__setitem__):
            module.on_validation_epoch_end()


@contextmanager
def logging_to(module: Any, note: Callable[[str, Any], None]) -> Iterator[None]:
    """`log_dict` calls `log`, which would warn that there is no Trainer."""
    vars(module)["log"] = lambda name, value, *args, **options: note(name, value)
    try:
        yield
    finally:
        del vars(module)["log"]


def _step(method: Any, batch: Any) -> Any:
    """Lightning lets a step leave out `batch_idx`."""
    return method(batch) if method.__code__.co_argcount == 2 else method(batch, 0)


def _set_up(owner: Any) -> None:
    if defines(owner, "prepare_data"):
        owner.prepare_data()
    if defines(owner, "setup"):
        owner.setup(stage="fit")
