"""Raw memory and calls by address, which Numba lacks, as LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def procedure(emit: Callable[..., Any]) -> Any:
    """A function of a tuple for Numba to call. `emit(builder, *items)` writes its body."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit(builder, *cgutils.unpack_tuple(builder, values[0]))
        return context.get_dummy_value()

    return intrinsic(lambda context, items: (types.void(items), generate))


@intrinsic
def pointer(context: Any, address: Any, kind: Any) -> Any:
    """``pointer(address, float64)[i]`` is an element of the array at an integer `address`."""
    result = types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(address, kind), generate


@procedure
def call_kernel(builder: Any, address: Any, *args: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(builder.inttoptr(address, signature.as_pointer()), args)
