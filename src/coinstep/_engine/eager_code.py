"""Prints a program as a Python function over lists of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .fusion import Instruction, instructions
from .scalars import Scalar, TensorOps
from .trace import COUNTER, Program
from .values import INFIX

_SPELLINGS = {
    **INFIX,
    **{f"{op}:bits": f"wrap({text})" for op, text in INFIX.items()},
    "literal": "{detail!r}",
    "option": "options[{detail}]",
    "number": "numbers[{detail}]",
    "cast": "{0}.to(real) if torch.is_tensor({0}) else float({0})",
    "div": "divide({0}, {1})",
    "pow": "{0} ** {1}",
    "abs": "abs({0})",
    "sqrt": "{0} ** 0.5",
    "exp": "math.e ** {0}",
    "maximum": "ops.maximum({0}, {1})",
    "minimum": "ops.minimum({0}, {1})",
    "where": "ops.where({0}, {1}, {2})",
    "lerp": "torch.lerp({0}, {1}, {2})",
    "to_bits": "{0}.float().view(torch.int32)",
    "from_bits": "{0}.view(torch.float32).to(real)",
    "to_integer": "{0}.long().int() if torch.is_tensor({0}) else wrap(int({0}))",
    "from_integer": "{0}.to(real)",
}


@cache
def function(
    program: Program, tensors: bool, gated: bool, several: bool, by_row: bool
) -> Callable[..., Any]:
    """The flags say whether any option is a tensor, the gate is one, and there are many pieces.

    `by_row` makes each piece a row of one matrix, and sums the terms row by row.
    """
    code = instructions(program, fuse=not tensors, overwrite=not gated)
    narrow = [name != COUNTER and dtype != program.dtype for name, dtype in program.layout]
    on_lists = all(step.foreach or step.op == "load" for step in code)
    # Where torch has no operation on lists, joining the pieces saves a call for each.
    joined = several and (tensors or gated or bool(program.terms) or any(narrow) or not on_lists)
    read = "[join(columns[{0}])]" if joined else "list(columns[{0}])"
    rows = ".view(len(columns[0]), -1)" if by_row else ""
    read = f"[join(columns[{{0}}]){rows}]" if by_row else read

    lines = [*program.lines(_SPELLINGS, uniform=True)]
    for step in code:
        value = step.result
        if value.op == "load":
            text = read.format(value.detail)
            text = f"[{text}[0].to(real)]" if narrow[value.detail] else text
        elif value.op == "index":
            text = f"[positions(offset, columns[0], {joined}){rows}]"
        else:
            text = _spell(program, step, tensors, by_row)
        lines.append(f"{program.name(value)} = {text}")
        lines += [f"del {program.name(spent)}" for spent in step.spent]
    for column, value in program.stores.items():
        text = program.name(value)
        if gated:
            text = f"[torch.where(gate != 0, {text}[0], {read.format(column)}[0])]"
        lines.append(f"store(list(columns[{column}]), {text})")
    total = "{}[0].sum(1)" if by_row else "{}[0].sum()"
    lines.append(f"return [{', '.join(total.format(program.name(t)) for t in program.terms)}]")

    names: dict[str, Any] = {"torch": torch, "ops": TensorOps, "real": program.dtype}
    names |= {
        "math": math,
        "inf": math.inf,
        "join": _flatten_dense_tensors,
        "positions": _positions,
    }
    names |= {"divide": _divide, "store": _store, "wrap": _wrap, "choose": _choose}
    exec("\n    ".join(["def run(columns, options, numbers, gate, offset):", *lines]), names)
    return names["run"]


def _spell(program: Program, step: Instruction, tensors: bool, by_row: bool) -> str:
    names = [program.name(arg) for arg in step.args]
    # Of the operations on lists, only these two take a tensor in place of a number.
    scales = step.op in ("mul", "div") and not by_row
    takes_tensor = scales or not any(arg.uniform for arg in step.args)
    if not step.foreach or (tensors and not takes_tensor):
        spelling = _SPELLINGS.get(f"{step.op}:{step.result.kind}") or _SPELLINGS[step.op]
        spelling = "choose({0}, {1}, {2}).to(real)" if step.op == "where" else spelling
        pairs = zip(step.args, names, strict=True)
        return f"[{spelling.format(*(name if v.uniform else f'{name}[0]' for v, name in pairs))}]"
    if step.op in ("add_scaled", "addcmul", "addcdiv"):
        factor = f"{step.sign} * {1 if step.factor is None else program.name(step.factor)}"
        names.append(f"{'alpha' if step.op == 'add_scaled' else 'value'}={factor}")
    call, args = f"torch._foreach_{step.op.removesuffix('_scaled')}", ", ".join(names)
    return f"{names[0]}; {call}_({args})" if step.in_place else f"{call}({args})"


def _store(targets: list[Tensor], results: list[Tensor]) -> None:
    if len(results) != len(targets) or results[0].shape != targets[0].shape:
        results = _unflatten_dense_tensors(results[0].to(targets[0].dtype).view(-1), targets)
    if results[0] is not targets[0]:
        torch._foreach_copy_(targets, results)


def _positions(offset: int, pieces: list[Tensor], joined: bool) -> Tensor:
    size = sum(piece.numel() for piece in pieces)
    positions = torch.arange(size, dtype=torch.int32, device=pieces[0].device).add_(_wrap(offset))
    return positions if joined else positions.view(pieces[0].shape)


def _choose(mask: Any, yes: Any, no: Any) -> Tensor:
    """Always a new tensor: an operand that was handed back might be overwritten later."""
    if not torch.is_tensor(mask):
        mask = (yes if torch.is_tensor(yes) else no).new_full((), mask, dtype=torch.bool)
    return TensorOps.where(mask, yes, no)


def _divide(a: Scalar, b: Scalar) -> Scalar:
    return a / b if torch.is_tensor(b) or b else a * math.inf


def _wrap(integer: Any) -> Any:
    return integer if torch.is_tensor(integer) else (integer + 2**31) % 2**32 - 2**31
