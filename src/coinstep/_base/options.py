"""The ranges of options, checked the same way in every optimizer and every group."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import Tensor

Group = dict[str, Any]
Check = Callable[[str, Any], None]


@dataclass(frozen=True)
class Range:
    """An interval, with its ends written as in mathematics: ``Range("[", 0, 1, ")")``."""

    left: str
    low: float
    high: float
    right: str

    def __call__(self, name: str, value: Any) -> None:
        number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        fits = (
            isinstance(number, Real)
            and (self.low <= float(number) if self.left == "[" else self.low < float(number))
            and (float(number) <= self.high if self.right == "]" else float(number) < self.high)
        )
        if not fits:
            interval = f"{self.left}{self.low:g}, {self.high:g}{self.right}"
            raise ValueError(f"{name} must be a number in {interval}; got {value!r}")


FINITE = Range("(", -math.inf, math.inf, ")")
NON_NEGATIVE = Range("[", 0, math.inf, ")")
POSITIVE = Range("(", 0, math.inf, ")")
DECAY = Range("[", 0, 1, ")")
AT_LEAST_ONE = Range("[", 1, math.inf, ")")


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def several(count: int | None, check: Check) -> Check:
    """With no `count`, a tuple of any length."""

    def check_each(name: str, values: Any) -> None:
        fits = hasattr(values, "__len__") and len(values) == count
        if not (fits if count else isinstance(values, tuple)):
            raise ValueError(f"{name} must be {count or 'a tuple of'} numbers; got {values!r}")
        for i, value in enumerate(values):
            check(f"{name}[{i}]", value)

    return check_each


def one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> None:
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}; got {value!r}")

    return check


def whole(low: int, high: float = math.inf) -> Check:
    def check(name: str, value: Any) -> None:
        Range("[", low, high, ")")(name, value)
        if value != int(value):
            raise ValueError(f"{name} must be a whole number; got {value!r}")

    return check


def check_fields(settings: Any, **checks: Check) -> None:
    """Check a dataclass's numbers. Those that are not named must be finite and not negative."""
    for name, value in vars(settings).items():
        if name in checks or isinstance(value, Real):
            checks.get(name, NON_NEGATIVE)(name, value)


def _not_differentiable(name: str, value: Any) -> None:
    if value:
        raise ValueError(
            f"{name}=True is not supported: coinstep's kernels write weights outside autograd. "
            "Use torch.optim to differentiate through a step"
        )


COMMON: Mapping[str, Check] = {
    "lr": NON_NEGATIVE,
    "eps": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
    "momentum": NON_NEGATIVE,
    "betas": several(2, DECAY),
    "differentiable": _not_differentiable,
}


def unless_zero(option: Any) -> Any:
    """None for zero, which lets a rule drop the term altogether."""
    return option if isinstance(option, Tensor) or option else None
