"""An optimizer with its options, its schedule and its batch size."""

from __future__ import annotations

import inspect
import math
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any, Literal, TypeGuard

import torch
from torch.optim import Optimizer

from coinstep.schedules import CosineDecay

from ..errors import LabError, blame, one_line, require_count, suggest
from ..task.task import MOST_EXAMPLES, MOST_STEPS
from ..task.training import BatchSize
from .notation import parse_call, spell

Curve = Callable[[int], float]

DEFAULT_CONTENDERS = ("Auto", "Prodigy", "COCOB", "AdamW", "Muon", "SGD(momentum=0.9)")
WARMUP_SHARE = 0.05
MOST_RATES = 100
ADAMS_RATE = 1e-3
USUAL_RATES = {"SGD": 3e-2, "Muon": 3e-3, "RMSprop": 3e-4}
"""Where an optimizer's default rate is no guide to how its best rate compares with Adam's."""


class Contender:
    """One entry in a race.

    Args:
        optimizer: one of coinstep's by name, any other by dotted name, or the class itself.
        name: its label in the results.
        lr: a rate, a list of rates to try, or "sweep" to search for one. By default, an optimizer
            that needs a rate is swept. One from another library is taken to need a rate unless
            its default is 1 or None.
        schedule: "cosine" (5% warm-up, then cosine decay), "constant", or a function from the
            step to a multiplier. The default is "cosine", unless the optimizer does without: it
            takes `total_steps`, or is schedule-free.
        batch_size: a number or "full", instead of the task's.
        steps: by default, as many as it takes to see the task's count of examples.
        **options: passed to the optimizer.

    >>> Contender("torch.optim.SGD", momentum=0.9, batch_size="full").name
    "torch.optim.SGD(batch_size='full', momentum=0.9)"
    >>> print(Contender.parse("torch.optim.Adam(schedule=constant)").code(0.003, steps=100))
    import torch.optim
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    """

    def __init__(
        self,
        optimizer: str | Callable[..., Optimizer],
        *,
        name: str | None = None,
        lr: float | Iterable[float] | Literal["sweep"] | None = None,
        schedule: Literal["cosine", "constant"] | Curve | None = None,
        batch_size: BatchSize = None,
        steps: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(optimizer, partial) and not optimizer.args:
            options = optimizer.keywords | options | ({} if lr is None else {"lr": lr})
            optimizer, lr = optimizer.func, options.pop("lr", None)
        self.optimizer, self.path = _resolve(optimizer)
        given = {"lr": lr, "schedule": schedule, "batch_size": batch_size, "steps": steps}
        given = {key: value for key, value in given.items() if value is not None} | options
        label = self.path.removeprefix("coinstep.") + (f"({spell(given)})" if given else "")
        self.name = label if name is None else name
        self.options, self.batch_size, self.steps = options, batch_size, steps
        self._accepts = inspect.signature(self.optimizer).parameters
        self.rates = self._rates(lr)
        """The rates to try: [None] leaves the rate to the optimizer, and [] asks for a search."""
        self._is_told_length = schedule is None and "total_steps" in self._accepts
        if schedule is None:
            schedule = "constant" if self._is_told_length or self._is_schedule_free else "cosine"
        self.schedule = schedule
        self._check()

    @classmethod
    def parse(cls, text: str) -> Contender:
        """Read a contender written as a call, such as `"AdamW(weight_decay=0.1)"`."""
        optimizer, arguments = parse_call(text)
        return cls(optimizer, **arguments)

    def __repr__(self) -> str:
        return f"<Contender {self.name}>"

    @property
    def usual_rate(self) -> float:
        """Its rate on a model where Adam's is 0.001."""
        default = self._accepts["lr"].default if "lr" in self._accepts else None
        default = default if isinstance(default, float | int) and default > 0 else ADAMS_RATE
        return USUAL_RATES.get(self.path.rpartition(".")[2], default)

    def first_rate(self, for_adam: float) -> float:
        """Where a search for the rate begins, given a guess at Adam's on this model."""
        return self.usual_rate * for_adam / ADAMS_RATE

    def arguments(self, rate: float | None, steps: int) -> dict[str, Any]:
        """What the optimizer is given after the weights."""
        length = {"total_steps": steps} if self._is_told_length else {}
        return ({} if rate is None else {"lr": rate}) | length | self.options

    def curve(self, steps: int) -> Curve | None:
        if callable(self.schedule):
            return self.schedule
        if self.schedule == "constant":
            return None
        warmup = int(WARMUP_SHARE * steps)
        return CosineDecay(steps - warmup, warmup_steps=warmup)

    def code(self, rate: float | None, steps: int) -> str:
        """The lines that set this contender up in the user's own loop."""
        arguments = filter(None, ["model.parameters()", spell(self.arguments(rate, steps))])
        modules = {self.path.rpartition(".")[0]} - {""}
        lines = [f"optimizer = {self.path}({', '.join(arguments)})"]
        if curve := self.curve(steps):
            modules.add("coinstep")
            lines.append(f"scheduler = coinstep.Scheduler(optimizer, {spell(curve)})")
            lines.append("# Call scheduler.step() after each optimizer.step().")
        if self.batch_size:
            lines.append(f"# Train for {steps} steps, with a batch size of {self.batch_size!r}.")
        if self._is_schedule_free:
            lines.append("optimizer.train()  # and optimizer.eval() before you evaluate or save")
        return "\n".join([f"import {module}" for module in sorted(modules)] + lines)

    @property
    def _is_schedule_free(self) -> bool:
        return hasattr(self.optimizer, "eval")

    def _rates(self, lr: Any) -> list[float | None]:
        if lr is None:
            default = self._accepts["lr"].default if "lr" in self._accepts else None
            needs = getattr(self.optimizer, "needs_learning_rate", default not in (None, 1))
            return [] if needs or self._hides_its_rate() else [None]
        if isinstance(lr, str) and lr == "sweep":
            return []
        rates = list(lr) if isinstance(lr, Iterable) else [lr]
        if not rates or not all(isinstance(r, Real) and 0 <= float(r) < math.inf for r in rates):
            raise LabError(
                f"{self.name}: lr must be a number of at least 0, a list of them or 'sweep', "
                f"not {lr!r}"
            )
        require_count(f"{self.name}: the number of rates", len(rates), MOST_RATES)
        return [*sorted({float(rate) for rate in rates})]

    def _hides_its_rate(self) -> bool:
        """Whether a subclass passes `**kwargs` on to an optimizer that needs a rate."""
        if "lr" in self._accepts or hasattr(self.optimizer, "needs_learning_rate"):
            return False
        for parent in getattr(self.optimizer, "__mro__", ()):
            accepts = inspect.signature(parent.__init__).parameters
            if "lr" in accepts:
                return accepts["lr"].default not in (None, 1)
            if not any(p.kind is p.VAR_KEYWORD for p in accepts.values()):
                break
        return False

    def _check(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or not self.name.isprintable():
            raise LabError(f"a contender's name must be one line of text, not {self.name!r}")
        if not callable(self.schedule) and self.schedule not in ("cosine", "constant"):
            raise LabError(
                f"{self.name}: schedule must be 'cosine', 'constant' or a function of the step, "
                f"not {self.schedule!r}"
            )
        if self.batch_size not in (None, "full"):
            require_count(
                f"{self.name}: batch_size, unless it is 'full',", self.batch_size, MOST_EXAMPLES
            )
        if self.steps is not None:
            require_count(f"{self.name}: steps", self.steps, MOST_STEPS)
        arguments = self.arguments(self.rates[0] if self.rates else self.usual_rate, steps=100)
        if not any(p.kind is p.VAR_KEYWORD for p in self._accepts.values()):
            known = [*list(self._accepts)[1:], "name", "schedule", "batch_size", "steps"]
            for key in arguments.keys() - self._accepts.keys():
                raise LabError(f"{self.path} has no option {key!r}{suggest(key, known)}")
        if self.options:
            self._try_options(arguments)

    def _try_options(self, arguments: dict[str, Any]) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                self.optimizer([torch.nn.Parameter(torch.ones(2, 2))], **arguments)
        except (TypeError, ValueError) as error:
            raise LabError(f"{self.name}: {one_line(error)}") from error
        except Exception:
            return  # Not a fault of the options. If it happens in the race, it is reported there.


def line_up(contenders: Any) -> list[Contender]:
    """Make Contenders of names, calls in strings and classes."""
    if contenders is None:
        contenders = DEFAULT_CONTENDERS
    if isinstance(contenders, str) or not isinstance(contenders, Iterable):
        contenders = [contenders]
    if isinstance(contenders, dict):
        raise LabError("contenders must be a list; name one with Contender(..., name=...)")
    entries = [_contender(entry) for entry in contenders]
    names = [entry.name for entry in entries]
    if not names:
        raise LabError("there are no contenders")
    for name in names:
        if names.count(name) > 1:
            raise LabError(f"two contenders are named {name}; tell them apart with name=")
    return entries


def _contender(entry: Any) -> Contender:
    if isinstance(entry, Contender):
        return entry
    return Contender.parse(entry) if isinstance(entry, str) else Contender(entry)


def _resolve(optimizer: Any) -> tuple[Callable[..., Optimizer], str]:
    """An optimizer's class, and the dotted name that code would call it by."""
    if isinstance(optimizer, str):
        path = optimizer if "." in optimizer else f"coinstep.{optimizer}"
        return _import(path), path
    if not callable(optimizer) or (isinstance(optimizer, type) and not hasattr(optimizer, "step")):
        raise LabError(f"a contender needs an optimizer's class or name, not {optimizer!r}")
    name = getattr(optimizer, "__name__", type(optimizer).__name__)
    parts = optimizer.__module__.split(".")
    for end in range(1, len(parts) + 1):
        home = ".".join(parts[:end])
        exported = getattr(sys.modules.get(home), name, None) is optimizer
        if exported and home != "__main__":
            return optimizer, f"{home}.{name}"
    return optimizer, name


def _import(path: str) -> type[Optimizer]:
    home, _, name = path.rpartition(".")
    with blame(f"can't import {path}"):
        module = pkgutil.resolve_name(home)
        found = getattr(module, name, None)
    if not _is_optimizer(found):
        choices = [key for key in dir(module) if _is_optimizer(getattr(module, key, None))]
        raise LabError(f"{home} has no optimizer {name!r}{suggest(name, choices)}")
    return found


def _is_optimizer(value: Any) -> TypeGuard[type[Optimizer]]:
    return isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
