"""How step time and peak memory grow with the weights and with the tensors. Linux only."""

import math
import statistics
import sys
from pathlib import Path

import torch
from cases import CASES
from memory import resident
from timing import Stepper

MODELS = {
    **{f"{n}M weights": [(1000, 1000)] * n for n in (10, 100, 400)},
    **{f"{n} tensors": [(32, 32)] * n for n in (100, 1000, 10_000)},
}


def main() -> None:
    torch.set_num_threads(2)
    for name in sys.argv[1:] or ["AdamW", "COCOB"]:
        warm = Stepper(CASES[name].ours, [(100_000,)], torch.float32, "cpu")
        warm.step()
        for label, shapes in MODELS.items():
            stepper = Stepper(CASES[name].ours, shapes, torch.float32, "cpu")
            weights, before = sum(map(math.prod, shapes)), resident()
            Path("/proc/self/clear_refs").write_text("5")
            stepper.step(), stepper.step()
            seconds = statistics.median(stepper.step() for _ in range(7))
            peak = resident("VmHWM") - before
            print(
                f"{name:6}{label:14}{seconds * 1e3:9.2f} ms"
                f" {seconds / weights * 1e9:6.2f} ns/weight"
                f"   peak {peak / weights:6.2f} B/weight, of which state "
                f"{stepper.state_bytes() / weights:.2f}"
            )
            del stepper


if __name__ == "__main__":
    main()
