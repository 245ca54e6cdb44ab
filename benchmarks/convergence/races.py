"""What the default race of `compare` saves, and whether it names the right winner.

    python benchmarks/convergence/races.py --data DIR

The baseline is a plain race: five rates around each optimizer's usual one, widened as needed, every
run to its end and scored there alone, and three seeds for all. The times are the processor's, for
the whole call. It takes the jobs that are a `Task` and whose run with Auto is under `--seconds`.
"""

import argparse
import multiprocessing
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from job import Loop, model_for
from report import table
from runs import JOBS, Results

import coinstep


def timed(task, **options):
    started = time.process_time()
    report = coinstep.compare(task, out=None, jobs=1, progress=False, **options)
    return report, time.process_time() - started


def usual_rate(contender, for_adam=None):
    return 0.1 if contender.path.endswith(".SGD") else 1e-3


def measure(name):
    torch.set_num_threads(1)
    if isinstance(task := JOBS[name].build(), Loop):
        return None
    task = replace(task, model=partial(model_for, task, task.steps), validations=None)
    # This loads the kernels and the libraries.
    timed(replace(task, steps=2, validations=1), seeds=2)
    report, seconds = timed(task)
    with patch.object(coinstep.Contender, "first_rate", usual_rate):
        plain, usual = timed(replace(task, validations=1), thorough=True)
    winner, winners = report.standings[0].name, [each.name for each in plain.winners]
    print(name, f"{seconds:.1f} s of {usual:.1f}:", winner, "of", winners, flush=True)
    return (
        JOBS[name].unseen,
        seconds,
        usual,
        winner in winners,
        report.runs_trained,
        plain.runs_trained,
    )


def summary(rows):
    _, seconds, usual, agreed, runs, usual_runs = zip(*rows, strict=True)
    shares = [mine / theirs for mine, theirs in zip(seconds, usual, strict=True)]
    return [
        f"{sum(seconds) / sum(usual):.0%}",
        f"{median(shares):.0%}; {max(shares):.0%}",
        f"{median(runs):.0f} for {median(usual_runs):.0f}",
        f"{sum(agreed)} of {len(rows)}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--seconds", type=float, default=3.0)
    options = parser.parse_args()
    os.environ["COINSTEP_DATA"] = options.data
    results = Results(Path(__file__).with_name("results.jsonl"), train=False)
    names = [name for name in JOBS if results.run(name, "Auto", 0).seconds < options.seconds]
    with multiprocessing.get_context("spawn").Pool() as pool:
        rows = list(filter(None, pool.map(measure, names, chunksize=1)))
    kinds = {"unseen": [True], "design": [False], "all": [True, False]}
    header = ["jobs", "time", "median; worst", "runs begun", "same winner, or one tied with it"]
    print(table(header, [[k, *summary([r for r in rows if r[0] in v])] for k, v in kinds.items()]))


if __name__ == "__main__":
    main()
