"""Rewrites the tables and the chart of docs/performance.md from the saved measurements."""

import json
import re
from pathlib import Path

from cases import CASES, DTYPES
from matplotlib.figure import Figure

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
SHAPES = ("tiny", "many", "convnet", "medium", "large")


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms"


def speed_up(row: dict) -> float:
    return row["peer_seconds"] / row["seconds"]


def step_table(results: dict, dtype: str) -> str:
    rows = []
    for name in CASES:
        cells = [results.get(f"{name} {dtype} {shape}") for shape in SHAPES]
        large = cells[-1]
        moved = (
            f"{large['moved_bytes']} B, {large['share_of_limit']:.0%}"
            if "bandwidth" in large
            else "–"
        )
        times = [
            f"{milliseconds(c['seconds'])}, **{speed_up(c):.2f}x**" if c else "–" for c in cells
        ]
        rows.append([name, *times, large["peer"], f"{large['state_bytes']:.0f} B", moved])
    return table(["", *SHAPES, "fastest peer on large", "state", "moved, of the limit"], rows)


def compiled_table(results: dict) -> str:
    rows = [
        [
            *(row["optimizer"], row["shape"], milliseconds(row["seconds"])),
            *(milliseconds(row["compiled_seconds"]), f"{row['compile_cpu_seconds']:.0f} s"),
        ]
        for row in results.values()
    ]
    return table(["", "shape", "coinstep", "compiled peer", "its compile time (CPU)"], rows)


def chart(results: dict) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, dtype in zip(figure.subplots(1, len(DTYPES), sharey=True), DTYPES, strict=True):
        for shape, marker in zip(SHAPES, "o^svD", strict=True):
            rows = [row for name in CASES if (row := results.get(f"{name} {dtype} {shape}"))]
            names = [row["optimizer"] for row in rows]
            axes.scatter(list(map(speed_up, rows)), names, marker=marker, label=shape, zorder=2)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlim=(0.7, 40), title=dtype, xlabel="speed-up over the fastest peer")
        axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
        axes.grid(alpha=0.3)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(SHAPES))
    figure.savefig(DOCS / "images/step-speed.png", dpi=90)


def main() -> None:
    results, compiled = (
        json.loads((HERE / f"{n}.json").read_text()) for n in ("results", "compiled")
    )
    tables = {dtype: step_table(results, dtype) for dtype in DTYPES}
    tables["compiled"] = compiled_table(compiled)
    page = DOCS / "performance.md"
    pattern = re.compile(rf"(<!-- ({'|'.join(tables)}) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda m: f"{m[1]}{tables[m[2]]}\n{m[3]}", page.read_text()))
    chart(results)


if __name__ == "__main__":
    main()
