"""Builds a program's vectorisable loop from LLVM instructions, for Numba to compile.

Printed as Python, the same loop would spend most of its compile time in Numba's type inference.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from .lane import CHUNK
from .trace import Program
from .values import Value

BLOCK, AHEAD = 128, 3072
"""Elements between one round of prefetching and the next, and how many bytes ahead it reaches."""
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLUSH_TO_ZERO = 0x8040
_BYTES = ir.IntType(8).as_pointer()
I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
STORED = {torch.float64: F64, torch.float32: F32, torch.float16: ir.HalfType(), torch.bfloat16: I16}


def place(b: Any, stored: Any, address: Any, index: Any) -> Any:
    """A pointer to element `index` of the array at an integer `address`."""
    return b.gep(b.inttoptr(address, stored.as_pointer()), [index], inbounds=True)


def _call(b: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def _function(name: str) -> Callable[..., Any]:
    return lambda b, x, *rest: _call(b, f"llvm.{name}.{x.type.intrinsic_name}", x.type, x, *rest)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda b, x, y: b.fcmp_ordered(sign, x, y)


def _lerp(b: Any, start: Any, end: Any, weight: Any) -> Any:
    # Starting from the nearer end makes both ends exact.
    near = b.fcmp_ordered("<", weight, weight.type(0.5))
    weight = b.select(near, weight, b.fsub(weight, weight.type(1)))
    return b.fadd(b.select(near, start, end), b.fmul(weight, b.fsub(end, start)))


def _convert(b: Any, x: Any, real: Any) -> Any:
    if isinstance(x.type, ir.IntType):
        return b.uitofp(x, real) if x.type.width == 1 else b.sitofp(x, real)
    return x if x.type == real else b.fpext(x, real) if real == F64 else b.fptrunc(x, real)


_B = ir.IRBuilder
_ON_BITS = {
    "add": _B.add,
    "mul": _B.mul,
    "and": _B.and_,
    "or": _B.or_,
    "xor": _B.xor,
    "shift": _B.ashr,
}
_ON_REALS: dict[str, Callable[..., Any]] = {
    **{op: getattr(_B, f"f{op}") for op in ("add", "sub", "mul", "div", "neg")},
    **{op: _function(op) for op in ("pow", "sqrt", "exp", "floor")},
    **dict(zip(("lt", "le", "gt", "ge"), map(_comparison, ("<", "<=", ">", ">=")), strict=True)),
    **dict.fromkeys(("cast", "from_integer"), lambda b, x: x),
    "abs": _function("fabs"),
    "isnan": lambda b, x: b.fcmp_unordered("!=", x, x),
    "nonzero": lambda b, x: b.fcmp_unordered("!=", x, x.type(0)),
    "maximum": lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y),
    "minimum": lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y),
    "lerp": _lerp,
    "to_bits": lambda b, x: b.bitcast(_convert(b, x, F32), I32),
    "to_integer": lambda b, x: b.trunc(b.fptosi(x, I64), I32),
}


def emit_kernel(program: Program, b: Any, *args: Any) -> None:
    """Run the chunks from `first` to `last`, and note each one's sums. The rest are addresses."""
    addresses, chunks, numbers, sums, first, last = args

    def cell(stored: Any, table: Any, line: Any, width: int, column: int) -> Any:
        return place(b, stored, table, b.add(b.mul(line, I64(width)), I64(column)))

    with _subnormals_flushed(b), cgutils.for_range(b, last, first) as chunk:
        row, start, length = (b.load(cell(I64, chunks, chunk.index, 3, n)) for n in range(3))
        width = len(program.layout) + 1
        *columns, active = (b.load(cell(I64, addresses, row, width, n)) for n in range(width))
        loop = _Loop(program, b, columns, numbers)
        with b.if_then(cgutils.is_not_null(b, active)):
            loop.run(start, b.add(start, length))
        for term, total in enumerate(loop.totals):
            target = cell(F64, sums, chunk.index, len(loop.totals), term)
            b.store(_convert(b, b.load(total), F64), target)


class _Loop:
    """A program's work on a part of one row, whose `columns` are addresses."""

    def __init__(self, program: Program, b: Any, columns: list[Any], numbers: Any) -> None:
        self.program, self.b, self.columns, self.numbers = program, b, columns, numbers
        self.real = STORED[program.dtype]
        self.dtypes = [dtype for _, dtype in program.layout]
        self.totals = [cgutils.alloca_once(b, self.real, zfill=True) for _ in program.terms]
        self.known: dict[Value, Any] = {}

    def run(self, start: Any, end: Any) -> None:
        b, program = self.b, self.program
        self._compute(I64(0), uniform=True)
        # Rounding several columns fills the CPU's window with arithmetic, which hides the next
        # loads from it. Elsewhere the hardware's own prefetching does better alone.
        prefetches = sum(self.dtypes[column].itemsize == 2 for column in program.stores) > 1
        size = I64(BLOCK if prefetches else CHUNK)
        with cgutils.for_range_slice(b, start, end, size) as (block, _):
            for value in program.values if prefetches else ():
                if value.op == "load":
                    self._prefetch(value.detail, block)
            stop = b.add(block, size)
            stop = b.select(b.icmp_signed("<", stop, end), stop, end)
            with cgutils.for_range(b, stop, block) as element:
                self._compute(element.index, uniform=False)
                for column, value in program.stores.items():
                    self._store(column, element.index, self.known[value])
                for total, term in zip(self.totals, program.terms, strict=True):
                    # Only sums may be reordered: full fast-math would assume that nothing is NaN.
                    addend = _convert(b, self.known[term], self.real)
                    b.store(b.fadd(b.load(total), addend, flags=("reassoc",)), total)

    def _compute(self, index: Any, *, uniform: bool) -> None:
        for value in self.program.values:
            if value.uniform == uniform:
                self.known[value] = self._instruction(value, index)

    def _instruction(self, value: Value, index: Any) -> Any:
        b, args = self.b, [self.known[arg] for arg in value.args]
        real = F64 if value.uniform and value.op != "cast" else self.real
        match value.op:
            case "literal":
                return (I32 if value.kind == "bits" else real)(value.detail)
            case "option":
                return b.load(place(b, F64, self.numbers, I64(value.detail)))
            case "number" | "load":
                return _convert(b, self._load(value.detail, index), real)
            case "index":
                return b.trunc(index, I32)
            case "from_bits":
                return _convert(b, b.bitcast(*args, F32), real)
            case "where":
                return b.select(args[0], *(_convert(b, arg, real) for arg in args[1:]))
            case op if op in _ON_BITS and (value.kind == "bits" or op not in _ON_REALS):
                return _ON_BITS[op](b, *args)
            case op:
                return _ON_REALS[op](b, *(_convert(b, arg, real) for arg in args))

    def _load(self, column: int, index: Any) -> Any:
        b, dtype = self.b, self.dtypes[column]
        x = self._tag(b.load(self._place(column, index), align=1), column)
        if dtype == torch.bfloat16:
            return b.bitcast(b.shl(b.zext(x, I32), I32(16)), F32)
        return b.fpext(x, F32) if dtype == torch.float16 else x

    def _store(self, column: int, index: Any, x: Any) -> None:
        b, dtype = self.b, self.dtypes[column]
        x = _convert(b, x, F64 if dtype == torch.float64 else F32)
        if dtype == torch.bfloat16:
            # The trace has rounded already, so the low half can be dropped.
            x = b.trunc(b.lshr(b.bitcast(x, I32), I32(16)), I16)
        elif dtype == torch.float16:
            x = b.fptrunc(x, STORED[dtype])
        self._tag(b.store(x, self._place(column, index), align=1), column)

    def _place(self, column: int, index: Any) -> Any:
        return place(self.b, STORED[self.dtypes[column]], self.columns[column], index)

    def _tag(self, access: Any, column: int) -> Any:
        """Tell LLVM that the columns are disjoint."""
        node = self.b.module.add_metadata
        kind = node([f"column{column}", node(["columns"]), I64(0)])
        access.set_metadata("tbaa", node([kind, kind, I64(0)]))
        return access

    def _prefetch(self, column: int, block: Any) -> None:
        b, name = self.b, "llvm.prefetch." + _BYTES.intrinsic_name
        here = b.bitcast(self._place(column, block), _BYTES)
        for line in range(0, BLOCK * self.dtypes[column].itemsize, 64):
            _call(b, name, ir.VoidType(), b.gep(here, [I64(AHEAD + line)]), I32(0), I32(3), I32(1))


@contextmanager
def _subnormals_flushed(b: Any) -> Iterator[None]:
    """Averages that decay towards zero turn subnormal, which x86 handles many times more slowly."""
    slot = cgutils.alloca_once(b, I32)

    def move(instruction: str) -> None:
        if _X86:
            _call(b, f"llvm.x86.sse.{instruction}", ir.VoidType(), b.bitcast(slot, _BYTES))

    move("stmxcsr")
    before = b.load(slot)
    b.store(b.or_(before, I32(_FLUSH_TO_ZERO)), slot)
    move("ldmxcsr")
    yield
    b.store(before, slot)
    move("ldmxcsr")
