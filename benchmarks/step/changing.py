"""Steps whose gradients come and go, beside torch's fastest form, and Auto's peak memory.

It prints two tables of docs/performance.md.
"""

import random
from functools import partial

import torch
from cases import CASES, SHAPES, Case, drop_in
from memory import resident
from timing import Stepper, race, seconds

import coinstep

LAYER = 12
"""Tensors in a layer of the transformers."""


class Dropping(Stepper):
    """On each step, each layer has gradients with the chance `kept`."""

    def __init__(self, make, shapes, kept):
        super().__init__(make, shapes, torch.float32, "cpu")
        self.kept, self.random = kept, random.Random(0)

    def step(self):
        layers = range(-(-len(self.params) // LAYER))
        chosen = self.random.sample(layers, max(round(self.kept * len(layers)), 1))
        for n, (param, grad) in enumerate(zip(self.params, next(self._grads), strict=True)):
            param.grad = grad if n // LAYER in chosen else None
        return seconds(self.call, self.device)


def in_two_groups(make, params):
    return make(
        [{"params": [p for p in params if (p.ndim == 2) == wide]} for wide in (True, False)]
    )


def speed_up(case: Case, shapes, kept, groups):
    makers = {"ours": case.ours, **case.peers}
    makers = {name: partial(in_two_groups, m) if groups else m for name, m in makers.items()}
    steppers = {name: Dropping(make, shapes, kept) for name, make in makers.items()}
    for stepper in steppers.values():
        # torch's fused SGD needs every momentum to start on the same step.
        Stepper.step(stepper)
        for _ in range(3 if kept == 1 else round(3 / kept)):
            stepper.step()
    times = race({name: stepper.step for name, stepper in steppers.items()}, budget=0.3, rounds=15)
    ours = times.pop("ours")
    return f"{min(times.values()) / ours:.1f}x"


def peak_of_auto(shape):
    """What the first steps add to the process, in bytes a weight."""
    weight = torch.nn.Parameter(0.02 * torch.randn(shape))
    weight.grad = torch.randn(shape)
    before = resident()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    optimizer = coinstep.Auto([weight])
    time = [seconds(optimizer.step, "cpu") for _ in range(3)][-1]
    return (resident("VmHWM") - before) / weight.numel(), time


def main():
    torch.set_num_threads(2)
    cases = {"AdamW": CASES["AdamW"], "SGD with momentum": CASES["SGD"], "SGD": drop_in("SGD", 0)}
    situations = {"a fifth dropped": (0.8, False), "one in eight kept": (0.125, False)}
    situations["two groups"] = 1, True
    print("| | shape |", " | ".join(situations), "|\n" + "| --- " * 5 + "|")
    for name, case in cases.items():
        for shape in "many", "medium", "large":
            cells = [speed_up(case, SHAPES[shape], *each) for each in situations.values()]
            print("|", " | ".join([name, shape, *cells]), "|", flush=True)
    print("\n| matrix | `Auto`'s peak, bytes a weight | a step |\n| --- | --- | --- |")
    # This loads the kernels, which are no part of a step's memory.
    peak_of_auto((2048, 2048))
    for rows, columns in (4096, 4096), (50257, 768):
        size, time = peak_of_auto((rows, columns))
        print(f"| {rows:,} × {columns:,} | {size:.1f} | {time:.2f} s |")


if __name__ == "__main__":
    main()
