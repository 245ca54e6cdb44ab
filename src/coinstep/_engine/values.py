"""The symbolic numbers that a rule is traced with, and the operations open to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import Any, NoReturn


def _operator(op: str, *, reflected: bool = False) -> Callable[..., Value]:
    if reflected:
        return lambda self, other: apply(op, other, self)
    return lambda *operands: apply(op, *operands)


@dataclass(frozen=True, eq=False)
class Value:
    """One operation in a trace.

    A `uniform` value is the same for a whole tensor, and is computed once, in float64.
    `kind` is "real", "mask" (a truth value) or "bits" (a wrapping int32).
    """

    op: str
    args: tuple[Value, ...] = ()
    kind: str = "real"
    uniform: bool = False
    detail: Any = None
    serial: int = field(default_factory=count().__next__)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __neg__ = _operator("neg")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __and__, __or__, __xor__, __rshift__ = map(_operator, ("and", "or", "xor", "shift"))

    def __bool__(self) -> NoReturn:
        raise TypeError("a rule can branch only on flags (None or a bool); use ops.where")


_KINDS = {
    **dict.fromkeys(("lt", "le", "gt", "ge", "isnan", "nonzero"), "mask"),
    **dict.fromkeys(("to_bits", "to_integer"), "bits"),
    **dict.fromkeys(("from_bits", "from_integer", "where"), "real"),
}


@lru_cache(maxsize=1024)
def apply(op: str, *operands: Any) -> Value:
    """Record `op` on values and literal numbers. A rule that repeats itself pays once."""
    bits = any(isinstance(x, Value) and x.kind == "bits" for x in operands)
    args = [x if isinstance(x, Value) else _literal(x, bits) for x in operands]
    uniform = all(arg.uniform for arg in args)
    if not uniform:
        if op in ("maximum", "minimum") and args[1].uniform:
            args.reverse()
        # Left in float64, a uniform value would widen every element that it meets.
        args = [_cast(arg) if arg.uniform and arg.kind == "real" else arg for arg in args]
    return Value(op, tuple(args), _KINDS.get(op, args[0].kind), uniform)


@lru_cache(maxsize=256)
def _cast(value: Value) -> Value:
    return Value("cast", (value,), uniform=True)


def _literal(number: float, bits: bool) -> Value:
    if bits:
        return Value("literal", kind="bits", uniform=True, detail=int(number))
    return Value("literal", uniform=True, detail=float(number))


class TracedOps:
    """The functions that a rule may call.

    `maximum` and `minimum` are one instruction in a kernel, so only the last operand that varies
    by element is sure to pass a NaN on.
    """

    abs = staticmethod(partial(apply, "abs"))
    sqrt = staticmethod(partial(apply, "sqrt"))
    nonzero = staticmethod(partial(apply, "nonzero"))
    exp = staticmethod(partial(apply, "exp"))
    maximum = staticmethod(partial(apply, "maximum"))
    minimum = staticmethod(partial(apply, "minimum"))
    where = staticmethod(partial(apply, "where"))

    @staticmethod
    def lerp(start: Any, end: Any, weight: Any) -> Any:
        if all(isinstance(x, Value) and not x.uniform for x in (start, end)):
            return apply("lerp", start, end, weight)
        # torch's own takes no number for an end.
        return start + weight * (end - start)


INFIX = {
    op: f"{{0}} {sign} {{1}}"
    for op, sign in zip(
        ("add", "sub", "mul", "div", "lt", "le", "gt", "ge", "and", "or", "xor", "shift"),
        ("+", "-", "*", "/", "<", "<=", ">", ">=", "&", "|", "^", ">>"),
        strict=True,
    )
} | {"neg": "-{0}", "isnan": "{0} != {0}", "nonzero": "{0} != 0"}
"""The spellings that torch and Triton share."""
