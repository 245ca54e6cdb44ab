"""Prints a program as Python functions: one for its uniform values, and one over its elements."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fusion import FOREACH, VIEWS, Instruction, in_batches, instructions
from .private import foreach, join, split
from .scalars import Scalar, TensorOps
from .trace import COUNTER, Program
from .values import INFIX, Value

_copy = foreach("copy_")
_SPELLINGS = {
    **INFIX,
    **{f"{op}:bits": f"wrap({text})" for op, text in INFIX.items()},
    "literal": "{detail!r}",
    "option": "options[{detail}]",
    "number": "numbers[{detail}]",
    # Only the elements read a cast, so the prologue leaves them all to its last line.
    "cast": "{0} if torch.is_tensor({0}) else float({0})",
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


class Form(NamedTuple):
    """How a program is to be run on a slab."""

    tensors: tuple[bool, ...]
    """Which of the uniform values are tensors."""
    gated: bool
    """Whether the gate is a tensor."""
    joined: bool
    """Whether the pieces are joined in one tensor, which saves a call for each."""
    by_row: bool
    """Whether each piece has numbers or sums of its own. Joined, it is then a matrix's row."""
    padded: bool
    """Whether each piece is followed by zeros, which make the matrix's rows equally long."""
    batched: bool
    """Whether the slab is one tensor, so small that independent operations should share calls."""


@cache
def takes_lists(program: Program) -> bool:
    """Whether torch has operations on lists for all of it."""
    code = instructions(program, frozenset(), overwrite=True)
    on_lists = all(step.foreach or step.op == "load" for step in code)
    loads = [program.layout[step.result.detail] for step in code if step.op == "load"]
    held = [*loads, *(program.layout[column] for column in program.stores)]
    return on_lists and not program.terms and all(dtype == program.dtype for _, dtype in held)


@cache
def temporaries(program: Program) -> int:
    """The most tensors of a slab's size that it holds at once."""
    held = most = 0
    for step in instructions(program, frozenset(), overwrite=True):
        held += 1
        most = max(most, held - (step.in_place or step.op in VIEWS))
        held -= len(step.spent) + _is_only_summed(program, step.result)
    return most


@cache
def prologue(program: Program) -> Callable[..., list[Scalar]]:
    """From the options and each row's numbers, the uniform values that the elements need."""
    inputs = _inputs(program)
    casts = [place for place, value in enumerate(inputs) if value.op == "cast"]
    results = f"return cast([{', '.join(map(program.name, inputs))}], {casts}, real)"
    lines = [*program.lines(_SPELLINGS, uniform=True), results]
    return _define(program, "options, numbers", lines)


@cache
def body(program: Program, form: Form) -> Callable[..., list[Tensor]]:
    """Updates a slab, and returns its sums."""
    inputs = _inputs(program)
    tensors = frozenset(value for value, is_one in zip(inputs, form.tensors, strict=True) if is_one)
    narrow = [name != COUNTER and dtype != program.dtype for name, dtype in program.layout]
    matrix = form.joined and form.by_row
    stride = 2 if form.padded else 1
    rows = f"len(columns[0]) // {stride}"
    shape = f".view({rows}, -1)" if matrix else ""
    # With one step count for all, the rows of a matrix share their rounding noise.
    own_noise = any(value.kind == "bits" for value in tensors)

    def read(column: int) -> str:
        pieces = f"columns[{column}]"
        if narrow[column]:
            return f"[widen({pieces}, real){shape}]"
        return f"[join({pieces}){shape}]" if form.joined else f"list({pieces})"

    lines = [f"[{', '.join(map(program.name, inputs))}] = uniforms"]
    total, summed = "{}[0].sum(1)" if matrix else "{}[0].sum()", set()
    code = instructions(program, tensors, overwrite=not form.gated)
    for step, *others in in_batches(code, tensors) if form.batched else zip(code):
        value = step.result
        if others:
            lines.append(_spell_batch(program, [step, *others]))
            continue
        if value.op == "load":
            text = read(value.detail)
        elif value.op == "index":
            layout = f"{form.joined}, {rows if matrix else 0}, {own_noise}"
            text = f"[positions(offset, columns[0], {layout})]"
        else:
            text = _spell(program, step, tensors, lists=takes_lists(program) and not form.gated)
        lines.append(f"{program.name(value)} = {text}")
        lines += [f"del {program.name(spent)}" for spent in step.spent]
        if _is_only_summed(program, value) and not form.batched:
            # Its sum takes its place at once, and is all that is kept.
            lines.append(f"{program.name(value)} = {total.format(program.name(value))}")
            summed.add(value)
    stores = defaultdict(list)
    for column, value in program.stores.items():
        text = program.name(value)
        if form.gated:
            text = f"[torch.where(gate != 0, {text}[0], {read(column)}[0])]"
        stores[program.layout[column][1]].append(f"(list(columns[{column}]), {text})")
    lines += [f"store({stride}, {', '.join(pairs)})" for pairs in stores.values()]
    sums = [("{}" if t in summed else total).format(program.name(t)) for t in program.terms]
    lines.append(f"return [{', '.join(sums)}]")
    return _define(program, "columns, uniforms, gate, offset", lines)


def _is_only_summed(program: Program, value: Value) -> bool:
    read = value in program.stores.values() or any(value in v.args for v in program.values)
    return value in program.terms and not read


@cache
def _inputs(program: Program) -> list[Value]:
    used = {arg for value in program.values if not value.uniform for arg in value.args}
    return [value for value in program.values if value.uniform and value in used]


def _define(program: Program, arguments: str, lines: list[str]) -> Callable[..., Any]:
    names: dict[str, Any] = {"torch": torch, "ops": TensorOps, "real": program.dtype}
    names |= {"math": math, "inf": math.inf, "join": join, "positions": _positions, "each": _each}
    names |= {"divide": _divide, "store": _store, "wrap": _wrap, "choose": _choose}
    names |= {"widen": _widen, "cast": _cast}
    names |= {f"foreach_{op}": foreach(op) for name in FOREACH for op in (name, f"{name}_")}
    exec("\n    ".join([f"def run({arguments}):", *lines]), names)
    return names["run"]


def _spell(program: Program, step: Instruction, tensors: frozenset[Value], *, lists: bool) -> str:
    names = [program.name(arg) for arg in step.args]
    if not step.foreach:
        spelling = _SPELLINGS.get(f"{step.op}:{step.result.kind}") or _SPELLINGS[step.op]
        spelling = "choose({0}, {1}, {2}).to(real)" if step.op == "where" else spelling
        pairs = zip(step.args, names, strict=True)
        return f"[{spelling.format(*(name if v.uniform else f'{name}[0]' for v, name in pairs))}]"
    for place, arg in enumerate(step.args):
        if arg in tensors and not lists:
            names[place] = f"[{names[place]}]"
        elif arg in tensors and step.op not in ("mul", "div"):
            # Of the operations on lists, only these two take one tensor in place of a number.
            names[place] = f"each({names[place]}, {names[0]})"
    if step.op in ("add_scaled", "addcmul", "addcdiv"):
        factor = f"{step.sign} * {1 if step.factor is None else program.name(step.factor)}"
        names.append(f"{'alpha' if step.op == 'add_scaled' else 'value'}={factor}")
    call, args = f"foreach_{step.op.removesuffix('_scaled')}", ", ".join(names)
    return f"{names[0]}; {call}_({args})" if step.in_place else f"{call}({args})"


def _spell_batch(program: Program, batch: list[Instruction]) -> str:
    operands = [
        f"[{', '.join(program.name(arg) + ('' if arg.uniform else '[0]') for arg in place)}]"
        for place in zip(*(step.args for step in batch), strict=True)
    ]
    if batch[0].op.startswith("addc"):
        operands.append(f"value={batch[0].sign}")
    results = ", ".join(program.name(step.result) for step in batch)
    return f"{results} = map(list, zip(foreach_{batch[0].op}({', '.join(operands)})))"


def _each(number: Tensor | list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    return number if isinstance(number, list) else [number] * len(tensors)


def _store(stride: int, *pairs: tuple[list[Tensor], list[Tensor]]) -> None:
    """Copy results into every `stride`th piece of some columns of one dtype, in one call."""
    targets, sources = [], []
    for column, results in pairs:
        if len(results) != len(column) or results[0].shape != column[0].shape:
            results = split(results[0].view(-1), column)
        if results[0] is not column[0]:
            targets += column[::stride]
            sources += results[::stride]
    if targets:
        _copy(targets, sources)


def _cast(numbers: list[Scalar], places: list[int], dtype: torch.dtype) -> list[Scalar]:
    """Convert the tensors at these `places`, in one call."""
    places = [n for n in places if torch.is_tensor(numbers[n]) and numbers[n].dtype != dtype]
    if sources := [numbers[n] for n in places]:
        for n in places:
            numbers[n] = torch.empty_like(numbers[n], dtype=dtype)
        _copy([numbers[n] for n in places], sources)
    return numbers


def _widen(pieces: list[Tensor], dtype: torch.dtype) -> Tensor:
    """One piece, or several joined, in a wider dtype."""
    if len(pieces) == 1:
        return pieces[0].to(dtype)
    joined = pieces[0].new_empty(sum(map(Tensor.numel, pieces)), dtype=dtype)
    _copy(split(joined, pieces), list(pieces))
    return joined


def _positions(offset: int, pieces: list[Tensor], joined: bool, rows: int, each: bool) -> Tensor:
    """Each element's place. With `rows`, it is one row's places, copied for `each` if need be."""
    size = sum(piece.numel() for piece in pieces) // max(rows, 1)
    positions = torch.arange(size, dtype=torch.int32, device=pieces[0].device)
    positions = positions.add_(_wrap(offset)) if offset else positions
    if rows:
        return positions.expand(rows if each else 1, -1).contiguous()
    return positions if joined else positions.view(pieces[0].shape)


def _choose(mask: Any, yes: Any, no: Any) -> Tensor:
    """Always a new tensor: an operand that was handed back might be overwritten later."""
    if not torch.is_tensor(mask):
        mask = (yes if torch.is_tensor(yes) else no).new_full((), mask, dtype=torch.bool)
    if not torch.is_tensor(yes) and not torch.is_tensor(no) and (yes, no) == (1, 0):
        return mask  # The caller's cast copies it.
    return TensorOps.where(mask, yes, no)


def _divide(a: Scalar, b: Scalar) -> Scalar:
    if torch.is_tensor(b):
        # The operator takes a reciprocal and then a product.
        return torch.div(a, b)
    return a / b if b else a * math.inf


def _wrap(integer: Any) -> Any:
    return integer if torch.is_tensor(integer) else (integer + 2**31) % 2**32 - 2**31
