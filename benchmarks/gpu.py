"""Trains a language model with Auto, swept AdamW and swept Muon, and times Auto's share of a step.

The text is the Python source of the installed torch, as bytes, so nothing is downloaded. Each
contender's runs are kept in `--results`, and `table` prints what is there.

python benchmarks/gpu.py {Auto,AdamW,Muon,table} [--width 64 --layers 1 ...]
"""

import argparse
import json
import math
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from convergence.contenders import CONTENDERS
from convergence.networks import Transformer, token_loss
from torch import nn

RECIPES = {"AdamW": {"beta2": 0.95, "weight_decay": 0.1}, "Muon": {"weight_decay": 0.1}}


def text(length: int) -> torch.Tensor:
    """Shuffled rows of `length` bytes."""
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))
    data = bytearray().join(file.read_bytes() for file in files)
    rows = torch.frombuffer(data, dtype=torch.uint8)[: len(data) // length * length].view(
        -1, length
    )
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def train(name: str, rows: torch.Tensor, args: argparse.Namespace, **options) -> dict:
    torch.manual_seed(0)
    embed = nn.Embedding(256, args.width)
    nn.init.normal_(embed.weight, std=0.02)
    model = Transformer(embed, args.length, args.width, 256, True, layers=args.layers)
    model.to(args.device)
    optimizer = CONTENDERS[name].optimizer(model, args.steps, **options)

    def loss(batch: torch.Tensor) -> torch.Tensor:
        batch = batch.long()
        with torch.autocast(args.device, torch.bfloat16):
            return token_loss(model(batch[:, :-1]), batch[:, 1:])

    def now() -> torch.Event:
        event = torch.Event(args.device, enable_timing=True)
        event.record()
        return event

    held_out, *rest = rows.split(args.rows)
    if len(rest) <= args.steps:
        raise SystemExit(f"the text has {len(rest)} batches, too few for {args.steps} steps")
    marks = [now()]
    for batch in rest[: args.steps]:
        optimizer.zero_grad()
        loss(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        marks.append(now())
        optimizer.step()
        marks.append(now())
    with torch.no_grad():
        final = loss(held_out).nan_to_num(math.inf).item()
    # The first third compiles and warms up.
    spans = [start.elapsed_time(end) for start, end in pairwise(marks[args.steps // 3 * 2 :])]
    model_ms, step_ms = fmean(spans[::2]), fmean(spans[1::2])
    weights = sum(weight.numel() for weight in model.parameters())
    return {"loss": final, "model_ms": model_ms, "step_ms": step_ms, "weights": weights, **options}


def sweep(name: str, rows: torch.Tensor, args: argparse.Namespace) -> list[dict]:
    """Rates half a decade apart, until the best lies inside the grid."""
    runs, best = {}, -6
    while missing := {best - 1, best, best + 1} - runs.keys():
        for notch in missing:
            runs[notch] = train(name, rows, args, lr=10 ** (notch / 2), **RECIPES[name])
        best = min(runs, key=lambda notch: runs[notch]["loss"])
    return list(runs.values())


def table(results: dict) -> str:
    lines = ["| | weights | runs | best rate | held-out loss | its step adds |", "| --- " * 6 + "|"]
    for name, runs in results.items():
        best = min(runs, key=lambda run: run["loss"])
        rate = f"{best['lr']:.0e}" if "lr" in best else "–"
        cells = f"{best['weights']:,} | {len(runs)} | {rate} | {best['loss']:.4f}"
        lines.append(f"| {name} | {cells} | {best['step_ms'] / best['model_ms']:.1%} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["Auto", *RECIPES, "table"])
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("gpu.json"))
    parser.add_argument("--device", default="cuda")
    sizes = {"width": 768, "layers": 8, "length": 512, "rows": 128, "steps": 300}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    if args.part != "table":
        rows = text(args.length + 1).to(args.device)
        swept = args.part in RECIPES
        results[args.part] = sweep(args.part, rows, args) if swept else [train("Auto", rows, args)]
        args.results.write_text(json.dumps(results, indent=1) + "\n")
    print(table(results))


if __name__ == "__main__":
    main()
