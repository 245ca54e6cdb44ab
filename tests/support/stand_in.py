"""A second kind of device that holds real numbers, for running an accelerator's path on a CPU.

Its tensors lie in the CPU's memory, and report `sim:0` or `sim:1`. As on a GPU, an operation may
mix them only with 0-d tensors of the CPU. Importing this registers a back end for good, so the
tests that use it run in a process of their own, with `COINSTEP_TEST_DEVICE=sim`.
"""

import contextlib
import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
# Wrapper tensors can't be views of one another under inference mode.
torch.inference_mode = lambda mode=True: torch.no_grad() if mode else contextlib.nullcontext()

aten = torch.ops.aten
ACROSS_DEVICES = {aten.copy_.default, aten._foreach_copy_.default}
NO_FLOAT64 = bool(os.environ.get("COINSTEP_TEST_NO_FLOAT64"))
"""As on Apple's GPUs."""


class Seen:
    waits = 0
    """The operations so far that would have made the host wait for a GPU."""


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers, device):
        if NO_FLOAT64 and numbers.dtype in (torch.float64, torch.complex128):
            raise TypeError("this device has no float64")
        self = torch.Tensor._make_wrapper_subclass(
            cls, numbers.shape, numbers.stride(), numbers.storage_offset(), None, numbers.dtype,
            device=device,
        )  # fmt: skip
        self.numbers = numbers
        return self

    def __repr__(self):
        return f"Simulated({self.numbers}, {self.device})"

    def __reduce_ex__(self, protocol):
        return self.numbers.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, self.requires_grad)
        return twin

    def tolist(self):
        Seen.waits += 1
        return self.numbers.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


class Factory(TorchDispatchMode):
    """Under this, code can also make tensors on the device from nothing."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


def each_tensor(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([each_tensor(function, part) for part in value])
    return value


def dispatch(operation, args, kwargs):
    given, devices, strays = {}, set(), []

    def unwrap(tensor):
        if not isinstance(tensor, Simulated):
            strays.extend([tensor] if tensor.ndim else [])
            return tensor
        devices.add(tensor.device)
        given[id(tensor.numbers)] = tensor
        return tensor.numbers

    plain = each_tensor(unwrap, args)
    options = {name: each_tensor(unwrap, value) for name, value in kwargs.items()}
    asked = kwargs.get("device") and torch.device(kwargs["device"])
    if not devices and not (asked and asked.type == "sim"):
        return operation(*args, **kwargs)
    if operation not in ACROSS_DEVICES and len(devices) + bool(devices and strays) > 1:
        raise RuntimeError(f"{operation} mixes devices: {devices}, and {len(strays)} on the CPU")
    device = torch.device("sim", asked.index or 0) if asked else devices.pop()
    if asked:
        options["device"] = torch.device("cpu")
    to_host = (asked and asked.type == "cpu") or (
        operation is aten.copy_.default and not isinstance(args[0], Simulated)
    )
    at_once = not (kwargs.get("non_blocking") or (len(args) > 2 and args[2] is True))
    Seen.waits += bool(operation is aten._local_scalar_dense.default or (to_host and at_once))

    def wrap(result):
        if operation._schema.is_mutable and id(result) in given:
            return given[id(result)]
        return result if to_host else Simulated(result, device)

    return each_tensor(wrap, operation(*plain, **options))
