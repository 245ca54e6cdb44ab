"""Reproduce the MNIST runs of the COCOB paper (Orabona and Tommasi, 2017) on the full data.

    python benchmarks/mnist.py [--data DIR]

Each run is saved as it ends, and the same command resumes. The exit status is 1 if COCOB misses
a target.
"""

import argparse
import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import coinstep
from coinstep.lab import Run, Task, train
from coinstep.lab.demos.classics import error_rate
from coinstep.lab.demos.mnist import download_mnist, load_mnist
from coinstep.lab.files import write_atomically

BATCH_SIZE = 100
# The rivals' rates are those of the replication at github.com/anandsaha/nips.cocob.pytorch.
RUNS = {
    "mlp-COCOB": coinstep.COCOB,
    "mlp-Adam": partial(torch.optim.Adam, lr=1e-4, fused=True),
    "mlp-Adagrad": partial(torch.optim.Adagrad, lr=7.5e-3, fused=True),
    "mlp-RMSprop": partial(torch.optim.RMSprop, lr=1e-3),
    "cnn-COCOB": coinstep.COCOB,
}
# The highest training loss and test error that count. For the CNN that is the published 0.84%
# plus two standard errors of a rate measured on 10,000 digits.
TARGETS = {"mlp-COCOB": (3e-4, 0.02), "cnn-COCOB": (np.inf, 0.0102)}


def as_in_the_paper(*layers):
    for layer in layers:
        if hasattr(layer, "weight"):
            nn.init.trunc_normal_(layer.weight, std=0.1, a=-0.2, b=0.2)
            nn.init.constant_(layer.bias, 0.1)
    return nn.Sequential(*layers)


def mlp():
    return as_in_the_paper(
        *(nn.Flatten(), nn.Linear(784, 1000), nn.ReLU()),
        *(nn.Linear(1000, 1000), nn.ReLU(), nn.Linear(1000, 10)),
    )


def cnn():
    # Pooling commutes with ReLU, and leaves it a quarter of the work when it goes first.
    return as_in_the_paper(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 1024), nn.ReLU(), nn.Dropout(0.5)),
        nn.Linear(1024, 10),
    ).to(memory_format=torch.channels_last)


def measure(name, training, test, epochs):
    is_mlp = name.startswith("mlp")
    task = Task(
        model=mlp if is_mlp else cnn,
        data=training,
        loss=nn.functional.cross_entropy,
        validation=test,
        steps=epochs * len(training[0]) // BATCH_SIZE,
        batch_size=BATCH_SIZE,
        metrics={"error": error_rate},
        validations=epochs if is_mlp else max(1, epochs // 4),
    )
    return train(task, RUNS[name])


def epoch_losses(run, epochs):
    """The mean training loss of each epoch."""
    per_step = np.repeat(run.train_losses, np.diff(run.steps, prepend=0))
    return [epoch.mean() for epoch in np.array_split(per_step, epochs)]


def draw(runs, epochs, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, run in runs.items():
        if name.startswith("mlp"):
            style = {"label": name.removeprefix("mlp-"), "linewidth": 2.2 if "COCOB" in name else 1}
            left.semilogy(range(1, epochs + 1), epoch_losses(run, epochs), **style)
            right.plot(range(1, len(run.validation_losses) + 1), run.validation_losses, **style)
    left.set(xlabel="epoch", ylabel="training loss")
    right.set(xlabel="epoch", ylabel="test loss")
    left.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with MNIST; by default, download it")
    parser.add_argument("--out", type=Path, default=Path("coinstep-results/published-mnist"))
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()

    # Late in training the gradients are subnormal, which slows every optimizer's matrix products.
    torch.set_flush_denormal(True)
    training, test = load_mnist(options.data or download_mnist())
    runs, missed = {}, False
    print(f"{'run':<12} {'training loss':>14} {'test error':>11}")
    for name in options.only:
        path = options.out / f"{name}-{len(training[0])}-digits-{options.epochs}-epochs.json"
        if not path.exists():
            run = measure(name, training, test, options.epochs)
            write_atomically(path, json.dumps(asdict(run)))
        run = runs[name] = Run(**json.loads(path.read_text()))
        loss, error = epoch_losses(run, options.epochs)[-1], run.metrics.get("error", np.nan)
        verdict = ""
        if name in TARGETS:
            met = loss <= TARGETS[name][0] and error <= TARGETS[name][1]
            verdict, missed = "met" if met else "MISSED", missed or not met
        print(f"{name:<12} {loss:>14.1e} {error:>11.2%}  {verdict}", flush=True)
    if any(name.startswith("mlp") for name in runs):
        draw(runs, options.epochs, options.out / "mnist.png")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
