"""The convergence benchmark: trains what results.jsonl lacks, then prints the tables.

python benchmarks/convergence/run.py --data DIR --again Auto --parts auto --jobs mlp lstm
"""

import argparse
import os
import re
import sys
from pathlib import Path

import report
import torch
from contenders import CONTENDERS
from runs import JOBS, Results
from scores import PARTS

DOCS = Path(__file__).parents[2] / "docs"
MARKED = re.compile(r"(<!-- convergence: (\w+) -->\n)(?:\|.*\n)*")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", help="holds mnist/, sst2/ and tinyshakespeare.txt; without it nothing is trained")
    add("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--jobs", nargs="+", choices=JOBS, help="by default all but the unseen ones")
    add("--unseen", action="store_true", help="run the unseen jobs too")
    add(
        "--again",
        nargs="+",
        choices=[*JOBS, *CONTENDERS],
        metavar="NAME",
        default=[],
        help="first forget all runs of these jobs and contenders",
    )
    add("--docs", action="store_true", help="write the tables and the picture into the manual")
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
        for job in options.jobs or [n for n, j in JOBS.items() if options.unseen or not j.unseen]:
            for part in options.parts:
                print(job, part, [score(results, job) for score in PARTS[part]], file=sys.stderr)

    finished = Results(options.results, train=False)
    tables = report.tables(finished)
    print(*(f"## {name}\n\n{text}" for name, text in tables.items()), sep="\n\n")
    if options.docs:
        report.draw(finished, DOCS / "images" / "auto.png")
        report.draw_headline(finished, DOCS / "images" / "headline.png")
        for page in DOCS.glob("*.md"):
            text = page.read_text(encoding="utf-8")
            filled = MARKED.sub(lambda found: f"{found[1]}{tables[found[2]]}\n", text)
            page.write_text(filled, encoding="utf-8")


if __name__ == "__main__":
    main()
