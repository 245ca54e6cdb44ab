"""Step time of each optimizer beside its peers and the memory limit.

python benchmarks/step/speed.py [--optimizers ...] [--shapes ...] [--dtypes ...] [--out FILE]
"""

import argparse
import json
import math
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from cases import CASES, DTYPES, SHAPES
from timing import Bandwidth, Stepper, race

LARGE = 2 * 10**7
"""From this many weights on, no cache holds the model and bandwidth is the limit."""


def measure(name: str, shape: str, dtype: str, args: argparse.Namespace, probe: Bandwidth) -> dict:
    case = CASES[name]
    shapes = [s for s in SHAPES[shape] if len(s) == 2 or not case.matrices_only]
    build = partial(Stepper, shapes=shapes, dtype=DTYPES[dtype], device=args.device)
    weights = sum(map(math.prod, shapes))
    ours = build(partial(case.ours, executor=args.executor))
    row = {"optimizer": name, "shape": shape, "dtype": dtype, "tensors": len(shapes)}
    peers = {label: build(make) for label, make in case.peers.items()}
    if args.compiled:
        torch.compiler.reset()
        compiled = peers["compiled"] = build(next(iter(case.peers.values())))
        compiled.step()
        compiled.call = torch.compile(compiled.call)
        start = sum(os.times()[:4])
        compiled.step(), compiled.step()
        row["compile_cpu_seconds"] = sum(os.times()[:4]) - start
    runners = {"ours": ours.step} | {label: peer.step for label, peer in peers.items()}
    times = race(runners | ({"probe": probe} if weights >= LARGE else {}), args.seconds)
    bandwidth = probe.bytes / times.pop("probe", math.inf)
    row["seconds"], row["compiled_seconds"] = times.pop("ours"), times.pop("compiled", None)
    row["peer"] = next(iter(times)) if args.against_default else min(times, key=times.get)
    row |= {"peer_seconds": times[row["peer"]], "all_peers": times, "weights": weights}
    row["state_bytes"] = ours.state_bytes() / weights
    if case.traffic and weights >= LARGE:
        state = next(t for t in ours.optimizer.state[ours.params[0]].values() if t.ndim == 2)
        sizes = DTYPES[dtype].itemsize, DTYPES[dtype].itemsize, state.itemsize
        row["moved_bytes"] = sum(n * size for n, size in zip(case.traffic, sizes, strict=True))
        row["bandwidth"] = bandwidth
        row["share_of_limit"] = row["moved_bytes"] * weights / row["seconds"] / row["bandwidth"]
    return row


def describe(row: dict) -> str:
    """A line of a Markdown table."""
    text = (
        f"| {row['optimizer']} | {row['shape']}, {row['dtype']} | {row['seconds'] * 1e3:.3g} ms "
        f"| {row['peer_seconds'] / row['seconds']:.2f}x | {row['peer']} | "
    )
    if "bandwidth" in row:
        text += f"{row['share_of_limit']:.0%} of {row['bandwidth'] / 1e9:.0f} GB/s"
    if row["compiled_seconds"]:
        text += f"  compiled {row['compiled_seconds'] * 1e3:.3f} ms"
        text += f" after {row['compile_cpu_seconds']:.0f} CPU s"
    return f"{text} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["tiny", "many", "large"])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--executor", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each optimizer in a cell")
    parser.add_argument("--compiled", action="store_true", help="add the peer under torch.compile")
    parser.add_argument("--against-default", action="store_true", help="not the fastest peer")
    parser.add_argument("--out", type=Path, help="a JSON file whose matching rows are replaced")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    # A cold cache, and compilers that are our own children, so that their time is counted.
    cache = tempfile.TemporaryDirectory()
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache.name, TORCHINDUCTOR_COMPILE_THREADS="1")
    probe = Bandwidth(args.device)
    saved = json.loads(args.out.read_text()) if args.out and args.out.exists() else {}
    print("| | shape | a step | speed-up | over | memory traffic |\n" + "| --- " * 6 + "|")
    for dtype in args.dtypes:
        for name in args.optimizers:
            for shape in args.shapes:
                if CASES[name].matrices_only and all(len(s) != 2 for s in SHAPES[shape]):
                    continue
                row = saved[f"{name} {dtype} {shape}"] = measure(name, shape, dtype, args, probe)
                print(describe(row), flush=True)
                if args.out:
                    args.out.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
