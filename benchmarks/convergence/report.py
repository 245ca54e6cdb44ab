"""The benchmark's tables, in Markdown, and its picture. A run that is missing shows as a dash."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import scores
from contenders import ABLATIONS, HOSTED, RIVALS
from runs import ADDED_LAST, DESIGN, JOBS, SET_ASIDE, NotRun, Results

RATIOS = {
    "Auto": scores.ratio,
    HOSTED: partial(scores.ratio, by=HOSTED),
    "Auto at equal time": scores.at_equal_time,
    "Muon, swept": scores.muon,
    **{by: partial(scores.ratio, by=by) for by in RIVALS},
}


def column(results: Results, score: Callable, jobs: Iterable[str] = JOBS) -> dict:
    found = {}
    for job in jobs:
        try:
            found[job] = score(results, job)
        except NotRun:
            continue
    return found


def table(header: list[str], rows: list[list]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def number(ratio: float) -> str:
    return f"{ratio:.3f}" if ratio < 10 else f"{ratio:,.0f}"


def standing(ratios: dict[str, float]) -> list[str]:
    if not ratios:
        return ["–"] * 3
    worst = max(ratios, key=ratios.get)
    won = sum(ratio <= 1 for ratio in ratios.values())
    middle = number(median(ratios.values()))
    return [f"{won} of {len(ratios)}", middle, f"{number(ratios[worst])} ({worst})"]


def by_job(results: Results, jobs: Iterable[str]) -> str:
    def adamw(results: Results, job: str) -> str:
        best = results.best(job, "AdamW")
        spread = scores.spread(results.losses(job, "AdamW", **best))
        return f"{results.swept(job, 'AdamW'):.4g} ({best['lr']:.0e}; {spread:.0%})"

    formats = {
        "AdamW's loss (rate; spread)": (adamw, str),
        "Auto": (scores.ratio, number),
        "host's schedule": (RATIOS[HOSTED], number),
        "Muon, swept": (scores.muon, number),
        "steps to match": (scores.steps_to_match, lambda share: share if share <= 1 else "over 1"),
        "time": (scores.cost, "{:.2f}x".format),
        "at equal time": (scores.at_equal_time, number),
    }
    columns = [(column(results, score, jobs), show) for score, show in formats.values()]
    rows = [
        [job, *(show(found[job]) if job in found else "–" for found, show in columns)]
        for job in jobs
    ]
    return table(["job", *formats], rows)


def overall(results: Results) -> str:
    rows = [[name, *standing(column(results, score))] for name, score in RATIOS.items()]
    return table(["", "at most 1.00", "median", "worst"], rows)


def headlines(results: Results) -> str:
    rows = []
    for name, jobs in (
        ("design", DESIGN),
        ("set aside", SET_ASIDE),
        ("added last", ADDED_LAST),
        ("all", JOBS),
    ):
        auto, muon = (column(results, score, jobs) for score in (scores.ratio, scores.muon))
        if not auto:
            continue
        both = auto.keys() & muon.keys()
        shares = column(results, scores.steps_to_match, jobs).values()
        cost, sweep = (
            geometric_mean(column(results, score, jobs).values())
            for score in (scores.cost, scores.cost_against_sweep)
        )
        beaten = f"{sum(auto[job] <= muon[job] for job in both)} of {len(both)}"
        share = f"{median(shares):.2f}" if shares else "–"
        rows.append([name, *standing(auto), beaten, share, f"{cost:.2f}x", f"{sweep:.2f}x"])
    header = ["jobs", "at most 1.00", "median", "worst", "at or below swept Muon"]
    return table([*header, "median steps to match", "time, one run", "time, the sweep"], rows)


def ablations(results: Results) -> str:
    found = {by: column(results, partial(scores.ablation, by=by)) for by in ABLATIONS}
    jobs = [job for job in JOBS if all(job in ratios for ratios in found.values())]
    found = {"Auto": column(results, partial(scores.ablation, by="Auto"))} | found
    rows = [[by, *standing({job: ratios[job] for job in jobs})] for by, ratios in found.items()]
    return table(["", "at most 1.00", "median", "worst"], rows)


def compact(results: Results) -> str:
    rows = []
    for by in scores.COMPACT:
        if found := column(results, partial(scores.compact_change, by=by)):
            worst = max(found, key=lambda job: found[job][0])
            beyond = [job for job, (change, spread) in found.items() if change > max(0.03, spread)]
            rows.append(
                [
                    by.removeprefix("coinstep."),
                    len(found),
                    f"{median(change for change, _ in found.values()):+.2%}",
                    f"{median(abs(change) for change, _ in found.values()):.2%}",
                    "{:+.1%} ({job}; spread {:.0%})".format(*found[worst], job=worst),
                    ", ".join(f"{job} ({found[job][0]:+.1%})" for job in beyond) or "none",
                ]
            )
    header = ["", "jobs", "median change", "median size of change", "worst"]
    return table([*header, "worse by over 3% and over the spread"], rows)


def tables(results: Results) -> str:
    parts = {
        "Auto against swept AdamW": headlines(results),
        "All contenders": overall(results),
        "Design jobs": by_job(results, DESIGN),
        "Jobs set aside": by_job(results, SET_ASIDE),
        "Jobs added last": by_job(results, ADDED_LAST),
        "Ablations, first seed": ablations(results),
        "Compact state": compact(results),
    }
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in parts.items())


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    low, high = 0.6, 1.4
    figure = Figure(figsize=(8, 7.5), layout="constrained")
    axes, jobs = figure.subplots(), list(JOBS)
    styles = {
        "Prodigy": ("v", "#999999"),
        "Schedule-Free": ("s", "#999999"),
        "Mechanic": ("^", "#999999"),
        "ProdigyPlusScheduleFree": ("P", "#999999"),
        "Muon, swept": ("D", "#d55e00"),
        "Auto": ("o", "#0072b2"),
    }
    for name, (marker, colour) in styles.items():
        ratios = column(results, RATIOS[name])
        places = [min(max(ratio, low), high) for ratio in ratios.values()]
        size, fill = (60, colour) if name == "Auto" else (24, "none")
        rows = list(map(jobs.index, ratios))
        axes.scatter(places, rows, size, marker=marker, fc=fill, ec=colour, label=name, zorder=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.axhspan(
        len(DESIGN) - 0.5, len(jobs) - 0.5, color="#f0f0f0", label="set aside or added last"
    )
    axes.set_xticks([low, 0.8, 1, 1.2, high], [f"≤ {low}", "0.8", "1", "1.2", f"≥ {high}"])
    axes.set_yticks(range(len(jobs)), jobs)
    axes.set(ylim=(len(jobs) - 0.5, -0.5), xlabel="held-out loss / swept AdamW's (lower is better)")
    axes.grid(axis="y", color="#dddddd")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)
