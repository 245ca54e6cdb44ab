"""The `coinstep` command."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from rich.console import Console
from typer import Argument, Option

import coinstep

from . import lab
from .lab import LabError, Task
from .lab.demos import classics, mnist
from .lab.errors import one_line, printable
from .lab.race.compare import DEFAULT_OUT
from .lab.report.report import PAGE_FILE, PICTURE_FILE, RESULTS_FILE
from .lab.task.loading import load_task, split_address

app = typer.Typer(
    help="Find the optimizer for your model, and see why.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

CONTENDER_HELP = 'Such as Auto, "AdamW(weight_decay=0.1)" or torch.optim.NAdam.'


@app.command()
def compare(
    context: typer.Context,
    task: Annotated[
        str | None, Argument(help="Such as my_job.py:task. Without one, the task is MNIST.")
    ] = None,
    contender: Annotated[
        list[str] | None, Option("--contender", "-c", help=f"{CONTENDER_HELP} Repeat for each.")
    ] = None,
    out: Annotated[Path, Option(help="The folder for results.")] = Path(DEFAULT_OUT),
    rank_by: Annotated[
        str, Option(help="loss, or a metric of the task. Add :max or :min if it has no direction.")
    ] = "loss",
    checkpoint: Annotated[
        Literal["last", "best"], Option(help="Which checkpoint of each run counts.")
    ] = "last",
    seeds: Annotated[
        int | None, Option(help="Runs of each best setting. By default up to 3, to break ties.")
    ] = None,
    thorough: Annotated[
        bool, Option("--thorough", help="Wider sweeps, no early stops, and 3 seeds for all.")
    ] = False,
    steps: Annotated[int | None, Option(help="The length of a run, if not the task's.")] = None,
    jobs: Annotated[
        int | None, Option("--jobs", "-j", help="Runs at once. By default one per GPU or core.")
    ] = None,
    device: Annotated[
        list[str] | None, Option(help="Such as cpu or cuda:1. Repeat for each.")
    ] = None,
    data: Annotated[Path | None, Option(help="A folder that holds the full MNIST.")] = None,
    download: Annotated[bool, Option("--download", help="Fetch the full MNIST (12 MB).")] = False,
) -> None:
    """Race optimizers on a task. The same command resumes a race that was stopped.

    Whatever follows -- is the job's own command line.
    """
    # The job may change the directory, and may parse a command line at any time.
    folder, ours = out.expanduser().absolute(), sys.argv
    sys.argv = [split_address(task or "mnist")[0], *(context.obj or ())]
    try:
        job = _choose_task(task, data, download)
        report = lab.compare(
            job if steps is None else replace(job, steps=steps),
            contender or (None if task else classics.mnist_contenders()),
            rank_by=rank_by,
            checkpoint=checkpoint,
            seeds=seeds,
            thorough=thorough,
            out=folder,
            jobs=jobs,
            devices=device or None,
        )
    except KeyboardInterrupt:
        print(f"Stopped. Finished runs are in {out}; the same command resumes.", file=sys.stderr)
        raise
    finally:
        sys.argv = ours
    Console(width=None if sys.stdout.isatty() else 200).print(report)
    if report.winners:
        print(f"\n{report.winners[0].code}")
    print(f"\nSaved {out / PAGE_FILE}, with {PICTURE_FILE} and {RESULTS_FILE} beside it.")
    if not report.winners:
        raise typer.Exit(1)


@app.command()
def paths(
    contenders: Annotated[
        list[str] | None, Argument(help='Such as COCOB or "SGD(lr=0.1, momentum=0.9)".')
    ] = None,
    surface: Annotated[
        list[str] | None, Option(help="parabola, ravine, plateau or rare. Repeat for each.")
    ] = None,
    steps: Annotated[int, Option(help="The length of each path.")] = 200,
    game: Annotated[bool, Option("--game", help="Show COCOB's wealth, reward and bet.")] = False,
    out: Annotated[Path, Option(help=".png, .svg or .pdf; .gif for an animation.")] = Path(
        "paths.png"
    ),
) -> None:
    """Draw optimizers crossing small surfaces."""
    from .lab.demos.pictures import draw_paths

    print(f"Saved {draw_paths(out, contenders or (), surface or (), steps=steps, game=game)}.")


@app.command()
def schedule(
    curves: Annotated[
        list[str] | None, Argument(help='The arguments of CosineDecay, such as "100, floor=0.1".')
    ] = None,
    steps: Annotated[int | None, Option(help="How far to draw.")] = None,
    out: Annotated[Path, Option(help=".png, .svg or .pdf.")] = Path("schedule.png"),
) -> None:
    """Plot learning-rate curves."""
    from .lab.demos.pictures import draw_schedule

    print(f"Saved {draw_schedule(out, curves or (), steps=steps)}.")


@app.command()
def info() -> None:
    """Say which executor runs the steps on each device, and why."""
    for device, executor, reason in coinstep.executors():
        print(f"{device}: {executor} ({reason})")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command. Whatever is wrong with the input comes out as one line."""
    ours, jobs_own = list(sys.argv[1:] if arguments is None else arguments), []
    if ours[:1] == ["compare"] and "--" in ours:
        ours, jobs_own = ours[: ours.index("--")], ours[ours.index("--") + 1 :]
    # As `python -m` does, so that a dotted name can lead to the user's own modules.
    sys.path.insert(0, os.getcwd())
    try:
        status = app(ours or ["--help"], prog_name="coinstep", standalone_mode=False, obj=jobs_own)
    except (LabError, OSError) as error:
        _fail(one_line(error))
    except typer.TyperException as error:
        _fail(printable(error.format_message()))
    sys.exit(status)


def _choose_task(address: str | None, data: Path | None, download: bool) -> Task:
    if address is None:
        folder = mnist.download_mnist(data) if download else data or mnist.SUBSET
        return classics.mnist_task(*mnist.load_mnist(folder))
    if data or download:
        raise LabError("--data and --download are for MNIST; a task of your own brings its data")
    return load_task(address)


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
