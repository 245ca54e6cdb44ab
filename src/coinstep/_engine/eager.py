"""The torch executor: runs a program with torch's own operations, on any device and layout."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .fusion import Instruction, instructions
from .lane import Lane
from .scalars import Scalar, TensorOps, capturing, move, on_host, unpack, widest_float
from .trace import COUNTER, Program
from .values import Value

Piece = tuple[int, Sequence[Tensor]]
"""A part of one row: the position of its first element, and a view of each column."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    **{op: getattr(TensorOps, op) for op in ("abs", "sqrt", "maximum", "minimum", "where")},
    "div": lambda a, b: a / b if torch.is_tensor(b) or b else a * math.inf,
    "pow": operator.pow,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift": operator.rshift,
    "floor": torch.floor,
    "lerp": torch.lerp,
    "isnan": torch.isnan,
    "to_bits": lambda x: x.float().view(torch.int32),
    "from_bits": lambda x: x.view(torch.float32),
    "to_integer": lambda x: x.long().int() if torch.is_tensor(x) else int(x),
    "from_integer": Tensor.float,
}


def piece_size(device: torch.device) -> int:
    """Elements per batch of operations: what the CPU's cache holds, or a GPU's launches hide in."""
    return 1 << 18 if on_host(device) else 1 << 25


class TorchLane(Lane):
    def run(
        self,
        program: Program,
        columns: list[Sequence[Tensor]],
        numbers: Mapping[str, Scalar],
        gate: Scalar,
        count: bool,
    ) -> list[Scalar]:
        gate = move(gate, self.device)
        if not torch.is_tensor(gate) and not gate:
            return [0.0] * len(program.terms)
        options = [move(number, self.device) for number in numbers.values()]
        sums = []
        with torch.no_grad():
            for step, rows in self._by_step(columns, gate, count):
                known = _uniforms(program, options, step)
                fuse = not any(map(torch.is_tensor, known.values()))
                code = instructions(program, fuse=fuse, overwrite=not torch.is_tensor(gate))
                for pieces in self._batches(columns, rows):
                    sums.append(self._execute(program, code, dict(known), pieces, gate))
            if not program.terms or not sums:
                return [0.0] * len(program.terms)
            return unpack(torch.stack([torch.stack(terms) for terms in sums]).sum(0))

    def _by_step(
        self, columns: list[Sequence[Tensor]], gate: Scalar, count: bool
    ) -> list[tuple[Scalar, list[int]]]:
        """The rows, in sets that share a step count."""
        if self.counter is None:
            return [(None, self.rows)]
        counters = [columns[self.counter][row] for row in self.rows]
        if not on_host(counters[0].device):
            if count:
                torch._foreach_add_(
                    counters, [gate if torch.is_tensor(gate) else 1] * len(counters)
                )
            steps = [move(counter, self.device) for counter in counters]
            return [(step, [row]) for step, row in zip(steps, self.rows, strict=True)]
        if capturing(self.device):
            raise RuntimeError(
                "a CUDA graph would freeze this optimizer's step count, which is on the CPU: "
                'build it with executor="triton", or with capturable=True'
            )
        if count:
            torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1.0)
        sets = defaultdict(list)
        for counter, row in zip(counters, self.rows, strict=True):
            sets[counter.item()].append(row)
        return list(sets.items())

    def _batches(self, columns: list[Sequence[Tensor]], rows: list[int]) -> Iterator[list[Piece]]:
        limit, size = piece_size(self.device), 0
        batch: list[Piece] = []
        for row in rows:
            for piece in self._split(0, [column[row] for column in columns], limit):
                length = piece[1][0].numel()
                if batch and size + length > limit:
                    yield batch
                    batch, size = [], 0
                if length:
                    batch.append(piece)
                    size += length
        if batch:
            yield batch

    def _split(self, offset: int, row: Sequence[Tensor], limit: int) -> Iterator[Piece]:
        first = row[0]
        if first.numel() <= limit:
            yield offset, row
            return
        dim = max(range(first.ndim), key=lambda d: (first.shape[d] > 1, first.stride(d)))
        slab = first.numel() // first.shape[dim]
        width = max(limit // slab, 1)
        for start in range(0, first.shape[dim], width):
            length = min(width, first.shape[dim] - start)
            views = [tensor.narrow(dim, start, length) if tensor.ndim else tensor for tensor in row]
            yield from self._split(offset + start * slab, views, limit)

    def _execute(
        self,
        program: Program,
        code: list[Instruction],
        known: dict[Value, Any],
        pieces: list[Piece],
        gate: Scalar,
    ) -> list[Tensor]:
        columns = list(zip(*(row for _, row in pieces), strict=True))
        # Where torch has no operation on lists, joining the pieces saves a call for each.
        joined = len(pieces) > 1 and (
            bool(program.terms)
            or any(map(torch.is_tensor, (gate, *known.values())))
            or any(dtype != program.dtype for name, dtype in program.layout if name != COUNTER)
            or not all(step.foreach or step.op == "load" for step in code)
        )

        def read(column: int) -> list[Tensor]:
            return [_flatten_dense_tensors(columns[column])] if joined else list(columns[column])

        for instruction in code:
            value = instruction.result
            if value.op == "load":
                loaded = read(value.detail)
                wide = loaded[0].dtype == program.dtype
                known[value] = loaded if wide else [x.to(program.dtype) for x in loaded]
            elif value.op == "index":
                known[value] = [_positions(pieces[0][0], read(0)[0])]
            else:
                known[value] = _perform(instruction, known)
            for spent in instruction.spent:
                del known[spent]
        for column, value in program.stores.items():
            targets, results = list(columns[column]), known[value]
            if torch.is_tensor(gate):
                results = [torch.where(gate != 0, results[0], read(column)[0])]
            if joined:
                results = _unflatten_dense_tensors(results[0].to(targets[0].dtype), targets)
            if results[0] is not targets[0]:
                torch._foreach_copy_(targets, results)
        return [known[term][0].sum().to(widest_float(self.device)) for term in program.terms]


def _uniforms(program: Program, options: list[Scalar], step: Scalar) -> dict[Value, Any]:
    known: dict[Value, Any] = {}
    for value in program.values:
        if not value.uniform:
            continue
        args = [known[arg] for arg in value.args]
        if value.op in ("literal", "option", "count"):
            result = options[value.detail] if value.op == "option" else value.detail
            result = step if value.op == "count" else result
        elif value.op == "cast":
            result = args[0].to(program.dtype) if torch.is_tensor(args[0]) else float(args[0])
        else:
            result = _FUNCTIONS[value.op](*args)
        known[value] = _wrap(result) if value.kind == "bits" else result
    return known


def _perform(instruction: Instruction, known: Mapping[Value, Any]) -> list[Tensor]:
    args = [known[arg] for arg in instruction.args]
    if instruction.foreach and not (instruction.op not in ("mul", "div") and _has_tensor(args)):
        scale = {}
        if instruction.op in ("addcmul", "addcdiv", "add_scaled"):
            factor = known[instruction.factor] if instruction.factor is not None else 1.0
            scale["alpha" if instruction.op == "add_scaled" else "value"] = (
                instruction.sign * factor
            )
        name = "_foreach_" + instruction.op.removesuffix("_scaled")
        if instruction.in_place:
            getattr(torch, name + "_")(*args, **scale)
            return args[0]
        return getattr(torch, name)(*args, **scale)
    operands = (x if v.uniform else x[0] for v, x in zip(instruction.args, args, strict=True))
    return [_FUNCTIONS[instruction.op](*operands)]


def _has_tensor(args: list[Any]) -> bool:
    return any(isinstance(arg, Tensor) for arg in args)


def _positions(offset: int, like: Tensor) -> Tensor:
    positions = torch.arange(like.numel(), dtype=torch.int32, device=like.device)
    return positions.add_(_wrap(offset)).view(like.shape)


def _wrap(integer: Any) -> Any:
    return integer if torch.is_tensor(integer) else (integer + 2**31) % 2**32 - 2**31
