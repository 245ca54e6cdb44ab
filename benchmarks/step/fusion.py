"""The torch executor's step with `_engine/fusion.py`, and with one plain operation at a time."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
from cases import CASES, SHAPES
from timing import Stepper, race

from coinstep._engine import eager_code, fusion


def plain(*args, **options):
    with patch.object(fusion, "_absorb_addend", lambda *_: None):
        return [replace(step, in_place=False) for step in fusion.instructions(*args, **options)]


def seconds(case, shapes, fused):
    eager_code.body.cache_clear()
    with ExitStack() as stack:
        if not fused:
            stack.enter_context(patch.object(eager_code, "instructions", plain))
        stepper = Stepper(partial(case.ours, executor="torch"), shapes, torch.float32, "cpu")
        return race({"step": stepper.step}, budget=0.5)["step"]


if __name__ == "__main__":
    torch.set_num_threads(2)
    shapes = "many", "medium", "large"
    print("| speed-up from fusion |", " | ".join(shapes), "|\n" + "| --- " * 4 + "|")
    for name in "SGD", "AdamW", "COCOB":
        times = [[seconds(CASES[name], SHAPES[s], fused) for fused in (0, 1)] for s in shapes]
        print(f"| {name} |", " | ".join(f"{slow / fast:.2f}x" for slow, fast in times), "|")
