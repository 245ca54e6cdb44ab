"""100,000 steps of COCOB: memory, step time, and drift from a float64 peer. Linux only."""

import statistics

import parameterfree
import torch
from memory import resident
from timing import seconds

import coinstep

STEPS, REPORTS = 100_000, 5


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    best, curvature = torch.randn(2048).double(), torch.logspace(-2, 1, 2048).double()
    mine, exact = torch.zeros(2048, requires_grad=True), torch.zeros_like(best, requires_grad=True)
    optimizer, reference = coinstep.COCOB([mine]), parameterfree.COCOB([exact])
    for report in range(1, REPORTS + 1):
        times = []
        for _ in range(STEPS // REPORTS):
            aim = best + torch.randn(2048)
            mine.grad = (curvature * (mine.detach() - aim)).float()
            exact.grad = curvature * (exact.detach() - aim)
            times.append(seconds(optimizer.step, "cpu"))
            reference.step()
        print(
            f"step {report * STEPS // REPORTS:7,}: {statistics.median(times) * 1e6:5.1f} µs,"
            f" {resident() / 1e6:.1f} MB, largest drift {(mine - exact).abs().max():.1e},"
            f" float64's own largest error {(exact - best).abs().max():.1e}"
        )


if __name__ == "__main__":
    main()
