"""The convergence benchmark: trains what results.jsonl lacks, then prints the tables.

python benchmarks/convergence/run.py --data DIR --again Auto --parts auto --jobs mlp lstm
"""

import argparse
import os
import sys
from pathlib import Path

import report
import torch
from contenders import CONTENDERS
from runs import DESIGN, JOBS, Results
from scores import PARTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", help="holds mnist/, sst2/ and tinyshakespeare.txt; without it nothing is trained")
    add("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--jobs", nargs="+", choices=JOBS, help="by default all but those set aside")
    add("--set-aside", action="store_true", help="run the jobs set aside too")
    add(
        "--again",
        nargs="+",
        choices=[*JOBS, *CONTENDERS],
        metavar="NAME",
        default=[],
        help="first forget all runs of these jobs and contenders",
    )
    add("--picture", type=Path, help="draw the results in this file")
    options = parser.parse_args()
    if options.again and not options.data:
        parser.error("--again needs --data, to replace the runs that it forgets")

    if options.data:
        if not Path(options.data).is_dir():
            parser.error(f"{options.data} is not a folder")
        os.environ["COINSTEP_DATA"] = options.data
        torch.set_num_threads(1)
        results = Results(options.results)
        if options.again:
            results.forget(options.again)
        for job in options.jobs or (JOBS if options.set_aside else DESIGN):
            for part in options.parts:
                print(job, part, [score(results, job) for score in PARTS[part]], file=sys.stderr)

    finished = Results(options.results, train=False)
    print(report.tables(finished))
    if options.picture:
        report.draw(finished, options.picture)


if __name__ == "__main__":
    main()
