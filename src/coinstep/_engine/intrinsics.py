"""What the CPU kernels need and Numba lacks, written as LLVM instructions."""

from __future__ import annotations

import platform
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLUSH_TO_ZERO = 0x8040
_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_F32, _BYTES = ir.FloatType(), ir.IntType(8).as_pointer()


def _instruction(result: Any, arity: int, emit: Callable[..., Any]) -> Any:
    """A function for kernels to call. A `result` of None means its first argument's type."""

    def typed(*args: Any) -> Any:
        signature = (args[0] if result is None else result)(*args)
        return signature, lambda context, builder, _, values: emit(builder, *values)

    # Numba reads the number of arguments from the Python signature.
    by_arity: list[Callable[..., Any]] = [
        lambda context: typed(),
        lambda context, a: typed(a),
        lambda context, a, b: typed(a, b),
        lambda context, a, b, c: typed(a, b, c),
    ]
    return intrinsic(by_arity[arity])


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _same(builder: Any, x: Any) -> Any:
    return x


# For each dtype: its type in a kernel and in memory, and the conversions between them.
_FORMATS: dict[str, tuple[Any, Any, Callable[..., Any], Callable[..., Any]]] = {
    "int64": (types.int64, _I64, _same, _same),
    "float64": (types.float64, ir.DoubleType(), _same, _same),
    "float32": (types.float32, _F32, _same, _same),
    "float16": (
        types.float32,
        ir.HalfType(),
        lambda builder, x: builder.fpext(x, _F32),
        lambda builder, x: builder.fptrunc(x, ir.HalfType()),
    ),
    "bfloat16": (
        types.float32,
        _I16,
        lambda builder, x: builder.bitcast(builder.shl(builder.zext(x, _I32), _I32(16)), _F32),
        # The trace has rounded already, so the low half can be dropped.
        lambda builder, x: builder.trunc(builder.lshr(builder.bitcast(x, _I32), _I32(16)), _I16),
    ),
}


@cache
def accessors(dtype: str, column: int | None = None) -> tuple[Any, Any]:
    """``load(address, i)`` and ``store(address, i, value)``. LLVM takes columns to be disjoint."""
    result, stored, widen, narrow = _FORMATS[dtype]

    def place(builder: Any, address: Any, index: Any) -> Any:
        return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index], inbounds=True)

    def tagged(builder: Any, access: Any) -> Any:
        if column is not None:
            node = builder.module.add_metadata
            kind = node([f"column{column}", node(["columns"]), _I64(0)])
            access.set_metadata("tbaa", node([kind, kind, _I64(0)]))
        return access

    def load(builder: Any, address: Any, index: Any) -> Any:
        loaded = builder.load(place(builder, address, index), align=1)
        return widen(builder, tagged(builder, loaded))

    def store(builder: Any, address: Any, index: Any, value: Any) -> Any:
        narrowed = narrow(builder, value)
        tagged(builder, builder.store(narrowed, place(builder, address, index), align=1))
        return address

    return _instruction(result, 2, load), _instruction(None, 3, store)


load_int64, _ = accessors("int64")
load_float64, store_float64 = accessors("float64")
load_float32, store_float32 = accessors("float32")


def _prefetch(builder: Any, address: Any) -> Any:
    place = builder.inttoptr(address, _BYTES)
    name = "llvm.prefetch." + _BYTES.intrinsic_name
    _call(builder, name, ir.VoidType(), place, _I32(0), _I32(3), _I32(1))
    return address


prefetch = _instruction(None, 1, _prefetch)
to_bits = _instruction(types.int32, 1, lambda builder, x: builder.bitcast(x, _I32))
from_bits = _instruction(types.float32, 1, lambda builder, x: builder.bitcast(x, _F32))
select = _instruction(None, 3, lambda builder, yes, no, mask: builder.select(mask, yes, no))
# Numba's own integer arithmetic is 64 bits wide, which halves the vectors.
add32 = _instruction(None, 2, lambda builder, a, b: builder.add(a, b))
multiply32 = _instruction(None, 2, lambda builder, a, b: builder.mul(a, b))
# Only sums may be reordered: full fast-math would also assume that nothing is NaN.
accumulate = _instruction(None, 2, lambda builder, a, b: builder.fadd(a, b, flags=("reassoc",)))


def _unary(name: str) -> Any:
    return _instruction(
        None,
        1,
        lambda builder, x: _call(builder, f"llvm.{name}.{x.type.intrinsic_name}", x.type, x),
    )


exp, fabs, floor, sqrt = map(_unary, ("exp", "fabs", "floor", "sqrt"))


def _swap_mode(builder: Any, change: Callable[[Any], Any]) -> Any:
    if not _X86:
        return _I32(0)
    slot = cgutils.alloca_once(builder, _I32)
    place = builder.bitcast(slot, _BYTES)
    _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), place)
    before = builder.load(slot)
    builder.store(change(before), slot)
    _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), place)
    return before


# Averages that decay towards zero turn subnormal, which x86 handles many times more slowly.
flush_subnormals = _instruction(
    types.int32, 0, lambda b: _swap_mode(b, lambda mode: b.or_(mode, _I32(_FLUSH_TO_ZERO)))
)
restore_mode = _instruction(None, 1, lambda builder, mode: _swap_mode(builder, lambda _: mode))


def _call_kernel(builder: Any, address: Any, args: Any) -> Any:
    values = cgutils.unpack_tuple(builder, args)
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, signature.as_pointer()), values)
    return address


call_kernel = _instruction(None, 2, _call_kernel)
