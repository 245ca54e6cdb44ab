"""Four problems of two weights each, small enough to watch an optimizer cross."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from coinstep.schedules import Scheduler

EXAMPLES = 128


@dataclass(frozen=True)
class Surface:
    """A mean loss over examples, so that batches are noisy. Its minimum is at the origin."""

    losses: Callable[[Tensor, Tensor], Tensor]
    """From weights (..., 1, 2) and examples (n, 2) to each example's loss (..., n)."""
    examples: Tensor
    start: tuple[float, float]

    def excess(self, weights: Tensor) -> Tensor:
        """How far the loss on all examples lies above its minimum, at weights (..., 2)."""
        examples = self.examples.double()
        lowest = self.losses(torch.zeros(1, 2), examples).mean()
        return self.losses(weights.double().unsqueeze(-2), examples).mean(-1) - lowest


def _scatter(spread: float) -> Tensor:
    """Points in mirrored pairs, which puts the minimum exactly at the origin."""
    half = spread * torch.randn(EXAMPLES // 2, 2, generator=torch.Generator().manual_seed(0))
    return torch.cat([half, -half])


def _bowl(weights: Tensor, points: Tensor) -> Tensor:
    return (weights - points).square().sum(-1) / 2


def _ravine(weights: Tensor, points: Tensor) -> Tensor:
    # The ravine is tilted, since one along an axis would flatter per-weight step sizes.
    x, y = (weights - points).unbind(-1)
    cos, sin = math.cos(math.radians(20)), math.sin(math.radians(20))
    along, across = cos * x + sin * y, cos * y - sin * x
    return (0.2 * along**2 + 12 * across**2) / 2


def _well(weights: Tensor, points: Tensor) -> Tensor:
    return -2 * torch.exp(-_bowl(weights, points))


def _regression(weights: Tensor, features: Tensor) -> Tensor:
    return (weights * features).sum(-1).square() / 2


def _rare_features() -> Tensor:
    """The first feature is in all examples but two, and the second in those two alone."""
    return torch.tensor([[1.0, 0.0]] * (EXAMPLES - 2) + [[0.0, 1.0]] * 2)


SURFACES = {
    "parabola": Surface(_bowl, _scatter(1.0), start=(-4.0, 2.0)),
    "ravine": Surface(_ravine, _scatter(0.2), start=(-3.0, 0.3)),
    "plateau": Surface(_well, _scatter(0.2), start=(-3.2, 1.4)),
    "rare": Surface(_regression, _rare_features(), start=(-1.3, 0.8)),
}


def cross(
    surface: Surface,
    build: Callable[[list[Tensor]], torch.optim.Optimizer],
    steps: int,
    *,
    batch_size: int | None = None,
    schedule: Callable[[int], float] | None = None,
) -> Iterator[tuple[Tensor, torch.optim.Optimizer]]:
    """Yield the weights and the optimizer after each step, and stop early if they diverge.

    A `batch_size` of `None` takes all examples. Other batches are the same for every optimizer.

    Example:
        >>> sgd = lambda weights: torch.optim.SGD(weights, lr=0.5)
        >>> [weights for weights, _ in cross(SURFACES["parabola"], sgd, steps=2)]
        [tensor([-2.,  1.]), tensor([-1.0000,  0.5000])]
    """
    # One row, since Muon takes only matrices.
    weights = torch.tensor([surface.start], requires_grad=True)
    optimizer = build([weights])
    scheduler = Scheduler(optimizer, schedule) if schedule else None
    generator = torch.Generator().manual_seed(0)
    batch = surface.examples

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = surface.losses(weights, batch).mean()
        loss.backward()
        return loss

    # Schedule-free optimizers refuse to step until they are told that this is training.
    getattr(optimizer, "train", lambda: None)()
    for _ in range(steps):
        if batch_size is not None:
            batch = surface.examples[torch.randperm(EXAMPLES, generator=generator)[:batch_size]]
        optimizer.step(closure)  # type: ignore[arg-type]
        if not weights.isfinite().all():
            return
        if scheduler:
            scheduler.step()
        yield weights.detach()[0].clone(), optimizer
