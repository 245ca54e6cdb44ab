"""Auto's state on GPT-2 small's shapes, and its cost on ever longer embedding tables."""

import time

import torch
from torch import nn

import coinstep

BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
GPT2_SMALL = [(50257, 768), (1024, 768), *BLOCK * 12, (768,), (768,)]


def stepped(shapes, device: str, **options) -> coinstep.Auto:
    weights = [nn.Parameter(0.02 * torch.randn(shape, device=device)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = coinstep.Auto(weights, **options)
    optimizer.step()
    return optimizer


def bytes_per_weight(optimizer: coinstep.Auto) -> float:
    held = {id(tensor): tensor for state in optimizer.state.values() for tensor in state.values()}
    return sum(t.nbytes for t in held.values()) / sum(weight.numel() for weight in optimizer.state)


def main() -> None:
    torch.set_num_threads(1)
    for compact in (False, True):
        size = bytes_per_weight(stepped(GPT2_SMALL, "meta", compact=compact))
        print(f"GPT-2 small, compact={compact}: {size:.2f} bytes a weight")
    for rows in (12_500, 50_000, 200_000):
        optimizer = stepped([(rows, 64)], "cpu")
        optimizer.step()
        started = time.process_time()
        for _ in range(20):
            optimizer.step()
        nanoseconds = (time.process_time() - started) / 20 / (rows * 64) * 1e9
        size = bytes_per_weight(optimizer)
        print(f"{rows:,} × 64 table: {nanoseconds:.1f} ns and {size:.2f} bytes a weight")


if __name__ == "__main__":
    main()
