"""Every private name of torch's that coinstep uses, each with a slower public stand-in.

torch may drop or change any of them in any release, and coinstep must still train.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import reduce
from importlib import import_module
from operator import eq
from typing import Any

import torch
from torch import Tensor


def find(module: str, name: str, otherwise: Any = None) -> Any:
    try:
        return reduce(getattr, name.split("."), import_module(module))
    except (ImportError, AttributeError):
        return otherwise


def _describe(*tensors: Tensor) -> list[tuple[Any, ...]]:
    return [
        (type(t), t.dtype, t.device, t.shape, t.is_neg(), t.layout == torch.strided and t.stride())
        for t in tensors
    ]


def _guards() -> tuple[Callable[..., Any], Callable[..., bool]]:
    """`guard(*tensors)` notes types and layouts, and `fits(that, *others)` compares with them."""

    def guard(*tensors: Tensor) -> Any:
        return native(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    native, x = find("torch._C._dynamo.guards", "TensorGuards"), torch.empty(2, 2, device="cpu")
    try:
        # Raw pointers depend on this check, so it must be seen to work.
        if [native.check(guard(x), y) for y in (x, x.T, x[:1], x.double())] == [True, *[False] * 3]:
            return guard, native.check
    except (AttributeError, TypeError):
        pass
    return _describe, lambda noted, *tensors: eq(noted, _describe(*tensors))


def _no_autocast() -> AbstractContextManager[Any]:
    stack, accelerator = ExitStack(), torch.accelerator.current_accelerator()
    for device in ("cpu", *([accelerator.type] if accelerator else [])):
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def _split(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def foreach(op: str) -> Callable[..., Any]:
    """`torch.<op>` over lists of tensors, in one call. Other operands may be single numbers."""

    def loop(tensors: Sequence[Tensor], *operands: Any, **options: Any) -> list[Tensor]:
        lists = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in operands]
        name = op.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
        return [getattr(t, name)(*xs, **options) for t, *xs in zip(tensors, *lists, strict=True)]

    return find("torch", f"_foreach_{op}", loop)


guard, fits = _guards()
no_autocast = find("torch._C", "_DisableAutocast", _no_autocast)
join = find(
    "torch._utils", "_flatten_dense_tensors", lambda ts: torch.cat([t.reshape(-1) for t in ts])
)
split = find("torch._utils", "_unflatten_dense_tensors", _split)
# torch.compiler.disable imports the compiler, which takes a second.
outside_the_compiler = find("torch", "_disable_dynamo", torch.compiler.disable)
is_profiling = find("torch.autograd", "_profiler_enabled", lambda: True)
global_step_hooks = [
    find("torch.optim.optimizer", f"_global_optimizer_{when}_hooks", True)
    for when in ("pre", "post")
]
no_torch_function = find("torch._C", "_disabled_torch_function_impl", Tensor.__torch_function__)
wrapper_subclass = find("torch", "Tensor._make_wrapper_subclass", lambda *args, **options: None)
