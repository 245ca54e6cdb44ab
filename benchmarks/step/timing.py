"""Times optimizer steps side by side."""

import statistics
import time
from collections.abc import Callable
from itertools import cycle

import torch


def wait(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize()


def seconds(work: Callable[[], object], device: str) -> float:
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


class Stepper:
    """An optimizer on its own weights, whose gradients have new addresses on every step."""

    def __init__(self, make: Callable, shapes: list, dtype: torch.dtype, device: str) -> None:
        def tensors(scale: float) -> list[torch.Tensor]:
            empty = (torch.empty(shape, dtype=dtype, device=device) for shape in shapes)
            return [tensor.uniform_(-scale, scale) for tensor in empty]

        torch.manual_seed(0)
        self.device, self.params = device, [p.requires_grad_() for p in tensors(0.05)]
        grads = tensors(1e-3)
        # Gradients that cancel keep the weights, and so the timings, in an ordinary range.
        self._grads = cycle([grads, [-grad for grad in grads]])
        self.optimizer = make(self.params)
        self.call = self.optimizer.step

    def step(self) -> float:
        for param, grad in zip(self.params, next(self._grads), strict=True):
            param.grad = grad
        return seconds(self.call, self.device)

    def state_bytes(self) -> int:
        held = [value for state in self.optimizer.state.values() for value in state.values()]
        tensors = {id(value): value for value in held if torch.is_tensor(value)}
        return sum(tensor.nbytes for tensor in tensors.values())


def race(runners: dict[str, Callable[[], float]], budget: float, rounds: int = 3) -> dict:
    """Median seconds of each runner. They take turns, so that drift in the machine hits all."""
    for run in runners.values():
        run(), run()
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            spent = 0.0
            while spent < budget / rounds:
                times[name].append(run())
                spent += times[name][-1]
    return {name: statistics.median(values) for name, values in times.items()}


class Bandwidth:
    """Bytes a second that torch's simplest operations move, on arrays far larger than any cache."""

    def __init__(self, device: str) -> None:
        self.a, self.b = torch.ones(2, 1 << (26 if device == "cpu" else 29), device=device)
        self.device, self.bytes = device, 3 * self.a.nbytes

    def __call__(self) -> float:
        """Seconds to move `bytes`, by the faster of `a.add_(b)` and `a.copy_(b)`."""
        add = seconds(lambda: self.a.add_(self.b), self.device)
        copy = seconds(lambda: self.a.copy_(self.b), self.device) * 3 / 2
        return min(add, copy)
