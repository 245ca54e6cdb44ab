"""Measure what `coinstep.compare` adds to a plain loop, and what a second core saves.

    python benchmarks/compare.py overhead
    python benchmarks/compare.py cores       (Linux)

Every time is that of the whole call, with the checks, the saved runs and the report. The exit
status is 1 if a target is missed.
"""

import argparse
import gc
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

import torch

import coinstep
from coinstep.lab.demos.classics import mnist_task
from coinstep.lab.demos.mnist import load_mnist

MOST_OVERHEAD = 0.05
LEAST_SPEED_UP = 1.7
RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]


def timed(function, *arguments, **options):
    gc.collect()  # Or the collection that the imports have made due lands in one of the timings.
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def plain_loop(task, rate):
    """The least that a user would write: no curves, and one score at the end."""
    x, y = task.data
    model = task.model()
    optimizer = coinstep.Adam(model.parameters(), lr=rate)
    for _ in range(task.steps * task.batch_size // len(x)):
        for rows in torch.randperm(len(x)).split(task.batch_size):
            optimizer.zero_grad()
            task.loss(model(x.index_select(0, rows)), y.index_select(0, rows)).backward()
            optimizer.step()
    with torch.no_grad():
        return task.loss(model(task.validation[0]), task.validation[1]).item()


def race(task, contenders, **options):
    with tempfile.TemporaryDirectory() as out:
        coinstep.compare(task, contenders, out=out, progress=False, devices="cpu", **options)


def overhead(task, repeats):
    """A sweep of five rates on a network so small that any cost per step shows."""
    torch.set_num_threads(1)
    plain_loop(replace(task, steps=100), RATES[0])  # Loads the kernel.
    sweep = coinstep.Contender("Adam", lr=RATES, schedule="constant")

    def measure(task):
        plain = sum(timed(plain_loop, task, rate) for rate in RATES)
        return plain, timed(race, task, [sweep], seeds=1, jobs=1)

    for call in ("first", "second"):
        plain, raced = measure(replace(task, steps=100))
        print(f"runs of 100 steps, {call} call: compare adds {raced - plain:.2f} s")
    plain, raced = map(min, zip(*(measure(task) for _ in range(repeats)), strict=True))
    added = raced / plain - 1
    print(f"runs of {task.steps:,} steps: plain {plain:.2f} s, compare {raced:.2f} s, {added:+.1%}")
    return added <= MOST_OVERHEAD


def race_on(cores, task, thorough):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(cores)
    return timed(race, task, ["COCOB", "AdamW", "SGD(momentum=0.9)"], thorough=thorough)


def cores(task, repeats, thorough=False):
    """The same race with its default `jobs`, in a new process that may use one core or two."""

    def measure(count, task):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(race_on, count, task, thorough).result()

    measure(1, replace(task, steps=1))  # Compiles the kernels.
    one, two = (min(measure(count, task) for _ in range(repeats)) for count in (1, 2))
    print(f"one core {one:.1f} s, two cores {two:.1f} s: {one / two:.2f} times as fast")
    return one / two >= LEAST_SPEED_UP


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["overhead", "cores"])
    parser.add_argument("--epochs", type=int, default=100, help="the length of each run")
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    parser.add_argument("--thorough", action="store_true", help="the race that `cores` runs")
    options = parser.parse_args()
    task = replace(mnist_task(*load_mnist()), steps=100 * options.epochs, metrics={})
    on_cores = partial(cores, thorough=options.thorough)
    measure = overhead if options.measure == "overhead" else on_cores
    return int(not measure(task, options.repeats))


if __name__ == "__main__":
    sys.exit(main())
