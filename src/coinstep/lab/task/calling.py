"""How a batch goes through a model, and comes out as a loss."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import LabError, suggest

USUAL_TARGETS = ("labels", "label", "targets", "target", "y")


class Outcome(NamedTuple):
    loss: Tensor
    output: Any
    target: Any


def call(
    model: nn.Module, batch: Any, loss_of: Callable[[Any, Any], Tensor] | None, target: str | None
) -> Outcome:
    """Without `loss_of`, the model gets the target too, and returns its own loss."""
    if isinstance(batch, Mapping):
        output, wanted = _call_with_dict(model, dict(batch), target, own_loss=loss_of is None)
    else:
        batch = batch if type(batch) is list or isinstance(batch, tuple) else [batch]
        if loss_of is not None and len(batch) == 1:
            raise LabError("a batch must be (*inputs, target); to rebuild x, pass (x, x)")
        output, wanted = model(*batch) if loss_of is None else model(*batch[:-1]), batch[-1]
    if loss_of is None:
        return Outcome(as_loss(output, "with no loss= given, the model"), output, wanted)
    return Outcome(_one_number(loss_of(output, wanted), "loss"), output, wanted)


def as_loss(output: Any, who: str) -> Tensor:
    """A loss that was returned alone, or as `loss` among other things."""
    if isinstance(output, Mapping):
        return _one_number(output.get("loss", output), who)
    return _one_number(getattr(output, "loss", output), who)


def _one_number(loss: Any, who: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise LabError(f"{who} must return a tensor of one number, not {got}")
    return loss


def _call_with_dict(
    model: nn.Module, batch: dict[str, Any], name: str | None, *, own_loss: bool
) -> tuple[Any, Any]:
    accepted = _arguments(type(model).forward)
    if name is None:
        spare = [key for key in batch if accepted is not None and key not in accepted]
        usual = [key for key in USUAL_TARGETS if key in batch]
        name = spare[0] if len(spare) == 1 and len(batch) > 1 else next(iter(usual), None)
    elif name not in batch:
        raise LabError(f"the batch has no target {name!r}{suggest(name, map(str, batch))}")
    if name is None and not own_loss:
        raise LabError(f"which of {list(batch)} is the target? Name it with Task(target=...)")
    target = None if name is None else batch[name] if own_loss else batch.pop(name)
    if accepted is None or batch.keys() <= set(accepted):
        return model(**batch), target
    if len(batch) == 1:
        return model(*batch.values()), target
    return model(batch) if len(accepted) == 1 else model(**batch), target


@lru_cache(maxsize=8)
def _arguments(forward: Callable[..., Any]) -> tuple[str, ...] | None:
    """The names that a model's `forward` takes, or None if it takes any."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    takes_any = any(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters)
    return None if takes_any else tuple(each.name for each in parameters)
