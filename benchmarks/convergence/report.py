"""The benchmark's tables, in Markdown, and its picture. A run that is missing shows as a dash."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean, median

import scores
from contenders import ABLATIONS, RIVALS
from runs import JOBS, NotRun, Results

DESIGN = [name for name, job in JOBS.items() if not job.unseen]
UNSEEN = [name for name, job in JOBS.items() if job.unseen]


def column(results: Results, score: Callable, jobs: Iterable[str] = JOBS) -> dict:
    found = {}
    for job in jobs:
        try:
            found[job] = score(results, job)
        except NotRun:
            continue
    return {job: value for job, value in found.items() if value is not None}


def table(header: list[str], rows: list[list]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def number(ratio: float) -> str:
    return f"{ratio:.3f}" if 0.001 <= ratio < 10 else f"{ratio:.2g}"


def wins(ratios: dict[str, float]) -> str:
    return f"{sum(ratio <= 1 for ratio in ratios.values())} of {len(ratios)}"


def middle(ratios: dict[str, float]) -> str:
    return number(median(ratios.values())) if ratios else "–"


def worst(ratios: dict[str, float]) -> str:
    return max(((r, f"{number(r)} (`{job}`)") for job, r in ratios.items()), default=(0, "–"))[1]


def headlines(results: Results) -> str:
    def cells(jobs: Iterable[str]) -> dict[str, str]:
        auto, muon, costs = (
            column(results, score, jobs) for score in (scores.ratio, scores.muon, scores.cost)
        )
        return {
            "at or below swept AdamW": wins(auto),
            "median ratio": middle(auto),
            "worst ratio": worst(auto),
            "at or below swept Muon": wins({j: auto[j] / muon[j] for j in auto if j in muon}),
            "half the steps suffice (deep networks from scratch)": wins(
                column(results, scores.half_steps, jobs)
            ),
            "time of a training step, over fused AdamW's": (
                f"{geometric_mean(costs.values()):.2f}x" if costs else "–"
            ),
            "wins at equal time (steps of 5 ms or more)": wins(
                column(results, scores.at_equal_time, jobs)
            ),
        }

    columns = [cells(jobs) for jobs in (UNSEEN, DESIGN, JOBS)]
    rows = [[name, *(each[name] for each in columns)] for name in columns[0]]
    return table(["", "unseen jobs", "design jobs", "all"], rows)


def by_job(results: Results, jobs: list[str]) -> str:
    def adamw(results: Results, job: str) -> str:
        best = results.best(job, "AdamW")
        losses = results.losses(job, "AdamW", **best)
        spread = f"; {(max(losses) - min(losses)) / mean(losses):.0%}" if losses[1:] else ""
        return f"{mean(losses):.4g} ({best['lr']:.0e}{spread})"

    formats = {
        "AdamW's loss (rate; spread)": (adamw, str),
        "Auto": (scores.ratio, number),
        "swept Muon": (scores.muon, number),
        "half the steps": (scores.half_steps, number),
        "time": (scores.cost, "{:.1f}x".format),
        "equal time": (scores.at_equal_time, number),
    }
    columns = [(column(results, score, jobs), show) for score, show in formats.values()]
    rows = [
        [f"`{job}`", JOBS[job].kind, *(show(of[job]) if job in of else "–" for of, show in columns)]
        for job in sorted(jobs, key=lambda job: JOBS[job].kind.lower())
    ]
    return table(["job", "kind", *formats], rows)


def summary(results: Results, studies: dict[str, Callable]) -> str:
    found = {name: column(results, score) for name, score in studies.items()}
    rows = [[name, wins(each), middle(each), worst(each)] for name, each in found.items() if each]
    return table(["", "at most 1.00", "median", "worst"], rows)


def ablations(results: Results) -> str:
    found = {part: column(results, partial(scores.ablation, part=part)) for part in ABLATIONS}
    rows = [
        [part, ", ".join(f"`{job}` {number(ratio)}" for job, ratio in ratios.items())]
        for part, ratios in found.items()
    ]
    return table(["part", "loss without it, over the loss with it"], rows)


def tables(results: Results) -> dict[str, str]:
    rivals = {by: partial(scores.rival, by=by) for by in ("Auto", *RIVALS)}
    compact = {
        by.removeprefix("coinstep."): partial(scores.compact, by=by) for by in scores.COMPACT
    }
    return {
        "headlines": headlines(results),
        "unseen": by_job(results, UNSEEN),
        "design": by_job(results, DESIGN),
        "side": summary(results, scores.SIDE_STUDIES),
        "rivals": summary(results, rivals | {"Adam at the RL library's rate": scores.default_adam}),
        "ablations": ablations(results),
        "compact": summary(results, compact),
    }


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    low, high = 0.6, 1.4
    figure = Figure(figsize=(10, 8.5), layout="constrained")
    styles = {"swept Muon": (scores.muon, "D", "#d55e00"), "Auto": (scores.ratio, "o", "#0072b2")}
    panels = {"unseen jobs": UNSEEN, "design jobs": DESIGN}
    for axes, (title, names) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        auto = column(results, scores.ratio, names)
        jobs = sorted(auto, key=auto.get)
        for name, (score, marker, colour) in styles.items():
            ratios = column(results, score, jobs)
            places = [min(max(ratio, low), high) for ratio in ratios.values()]
            size, fill = (50, colour) if name == "Auto" else (22, "none")
            rows = list(map(jobs.index, ratios))
            axes.scatter(
                places, rows, size, marker=marker, fc=fill, ec=colour, label=name, zorder=3
            )
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xticks([low, 0.8, 1, 1.2, high], [f"≤ {low}", "0.8", "1", "1.2", f"≥ {high}"])
        axes.set_yticks(range(len(jobs)), jobs)
        axes.set(ylim=(len(jobs) - 0.5, -0.5), title=title)
        axes.grid(axis="y", color="#dddddd")
    figure.supxlabel("held-out loss / swept AdamW's (lower is better)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=90)


def draw_headline(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, low = Figure(figsize=(9, 2.3), layout="constrained"), 0.5
    panels = {"jobs that had no part in its design": UNSEEN, "jobs that had": DESIGN}
    widths = list(map(len, panels.values()))
    both = figure.subplots(1, 2, sharey=True, width_ratios=widths)
    for axes, (title, names) in zip(both, panels.items(), strict=True):
        ratios = sorted(column(results, scores.ratio, names).values())
        colours = ["#0072b2" if ratio <= 1 else "#d55e00" for ratio in ratios]
        axes.bar(range(len(ratios)), [max(r, low) - 1 for r in ratios], bottom=1, color=colours)
        axes.axhline(1, color="black", linewidth=1)
        axes.set_xticks([])
        axes.set_xlabel(f"{len(ratios)} {title}")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    both[0].set_yticks([low, 0.75, 1, 1.25], [f"≤ {low}", "0.75", "1", "1.25"])
    figure.suptitle("Held-out loss of one run of Auto / best of an AdamW sweep, at equal steps")
    figure.savefig(path, dpi=100)
