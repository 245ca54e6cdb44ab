"""What coinstep costs before training is under way: the import, and the first step."""

import os
import statistics
import subprocess
import sys
import tempfile

PROGRAM = """
import sys, time, torch
torch.set_num_threads(2)
start = time.perf_counter()
import coinstep
imported = time.perf_counter() - start
model = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.Linear(128, 10))
optimizer = getattr(coinstep, sys.argv[1])(model.parameters())
model(torch.rand(8, 784)).square().mean().backward()
start = time.perf_counter()
optimizer.step()
print(imported, time.perf_counter() - start)
"""


def first_step(name: str, cache: str) -> list[float]:
    env = {**os.environ, "COINSTEP_CACHE_DIR": cache}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, name], env=env, text=True)
    return [float(number) for number in output.split()]


def main() -> None:
    for name in sys.argv[1:] or ["AdamW", "COCOB", "Prodigy", "Muon", "Auto"]:
        with tempfile.TemporaryDirectory() as cache:
            _, cold = first_step(name, cache)
            runs = [first_step(name, cache) for _ in range(3)]
        imported, warm = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:8} import {imported:.3f} s, first step {cold:.2f} s cold, {warm:.2f} s warm")


if __name__ == "__main__":
    main()
