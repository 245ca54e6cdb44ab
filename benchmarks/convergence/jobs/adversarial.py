"""GANs. The cost is the sliced Wasserstein distance between drawn and real points."""

import dataclasses
import math
from collections.abc import Callable

import corpora
import torch
from corpora import generator
from job import EXACT, Loop, Optimize, job
from networks import mlp as layers
from torch import Tensor, nn
from torch.nn import functional as F

Players = Callable[[], tuple[nn.Module, nn.Module]]


def _sliced_distance(drawn: Tensor, real: Tensor) -> float:
    directions = F.normalize(torch.randn(real.size(1), 128, generator=generator()), dim=0)
    gaps = (drawn @ directions).sort(0).values - (real @ directions).sort(0).values
    return gaps.square().mean().sqrt().nan_to_num(math.inf, math.inf).item()


def _perceptrons(latent: int, size: int, *hidden: int, last=nn.Identity) -> Players:
    return lambda: (
        nn.Sequential(layers(latent, *hidden, size), last()),
        layers(size, *hidden, 1, activation=lambda: nn.LeakyReLU(0.2)),
    )


def _logistic(score: Tensor) -> Tensor:
    """The non-saturating game of Goodfellow and others."""
    return F.softplus(-score)


def _gan(real: Tensor, latent: int, players: Players, steps: int, cost=_logistic) -> Loop:
    """With an optimizer for each player. `cost` is that of a score which should say "real"."""

    def train(optimize: Optimize, steps: int, seed: int) -> float:
        torch.manual_seed(seed)
        forger, critic = players()
        forging, judging = optimize(forger), optimize(critic)
        for _ in range(steps):
            fake, true = forger(torch.randn(64, latent)), real[torch.randint(len(real), (64,))]
            judging.zero_grad()
            (cost(critic(true)) + cost(-critic(fake.detach()))).mean().backward()
            judging.step()
            forging.zero_grad()
            cost(critic(fake)).mean().backward()
            forging.step()
        getattr(forging, "eval", lambda: None)()
        return _sliced_distance(forger(torch.randn(4000, latent)).detach(), real[:4000])

    return Loop(train, steps)


_GAN = {
    "recipes": (EXACT[0], {"beta1": 0.5, "beta2": 0.999, "weight_decay": 0.0}),
    "rate": 3e-3,
    # A game is chaotic: runs differ by a factor of two or more from seed to seed.
    "seeds": tuple(range(32)),
}


def _ring(width: int) -> Loop:
    angle = torch.randint(8, (20_000, 1), generator=(random := generator())) * math.pi / 4
    centres = 2 * torch.cat([angle.cos(), angle.sin()], 1)
    real = centres + 0.1 * torch.randn(centres.shape, generator=random)
    return _gan(real, 8, _perceptrons(8, 2, width, width), steps=800)


@job("GAN", **_GAN | {"seeds": tuple(range(32, 64))})
def gan_ring() -> Loop:
    """Eight Gaussians on a ring. These seeds and the lower ones have each chosen a constant."""
    return _ring(48)


@job("GAN", **_GAN | {"seeds": tuple(range(12))})
def gan_wide_ring() -> Loop:
    """The same, with layers wide enough to be orthogonalised."""
    return _ring(128)


@job("GAN", **_GAN)
def gan_digits() -> Loop:
    """MNIST at 7×7."""
    real = F.avg_pool2d(corpora.digits()[0].view(-1, 28, 28), 4).flatten(1)
    return _gan(real, 16, _perceptrons(16, 49, 64, 64, last=nn.Sigmoid), steps=800)


@job("GAN", **_GAN, unseen=True)
def gan_spiral() -> Loop:
    """A noisy helix in three dimensions."""
    turn = 3 * math.pi * torch.rand(20_000, 1, generator=(random := generator()))
    helix = torch.cat([turn.cos(), turn.sin(), turn / 5 - 1], 1)
    real = helix + 0.05 * torch.randn(helix.shape, generator=random)
    return _gan(real, 6, _perceptrons(6, 3, 40, 40), steps=600)


@job("GAN", **_GAN | {"seeds": tuple(range(8))})
def gan_grid() -> Loop:
    """25 Gaussians on a grid, three hidden layers, and least squares (Mao and others 2017)."""
    centres = torch.randint(-2, 3, (20_000, 2), generator=(random := generator()))
    real = centres + 0.05 * torch.randn(centres.shape, generator=random)
    return _gan(real, 4, _perceptrons(4, 2, 96, 96, 96), 600, lambda score: (score - 1).square())


@job("GAN", **_GAN | {"seeds": tuple(range(4))})
def gan_long_grid() -> Loop:
    """The same, for four times as long."""
    return dataclasses.replace(gan_grid(), steps=2400)


@job("GAN", **_GAN | {"seeds": tuple(range(8))}, unseen=True)
def gan_moons() -> Loop:
    """Two half moons, and a critic under spectral normalisation (Miyato and others 2018)."""
    angle = 2 * math.pi * torch.rand(20_000, 1, generator=(random := generator()))
    moons = 2 * torch.cat([angle.cos() + (angle > math.pi), angle.sin()], 1)
    real = moons + 0.1 * torch.randn(moons.shape, generator=random)

    def players() -> tuple[nn.Module, nn.Module]:
        forger, critic = _perceptrons(6, 2, 72, 72)()
        for layer in critic[::2]:
            nn.utils.parametrizations.spectral_norm(layer)
        return forger, critic

    return _gan(real, 6, players, steps=600)


@job("GAN", **_GAN | {"seeds": tuple(range(4))}, unseen=True)
def gan_clothes() -> Loop:
    """Fashion-MNIST at 14×14, with convolutions and batch normalisation, after DCGAN."""

    def players() -> tuple[nn.Module, nn.Module]:
        forger = nn.Sequential(
            *(nn.Linear(16, 16 * 49), nn.Unflatten(1, (16, 7, 7)), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Sigmoid(), nn.Flatten()),
        )
        critic = nn.Sequential(
            *(nn.Unflatten(1, (1, 14, 14)), nn.Conv2d(1, 8, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.LeakyReLU(0.2)),
            *(nn.Flatten(), nn.Linear(16 * 16, 1)),
        )
        return forger, critic

    return _gan(corpora.halved(corpora.clothes()[0]), 16, players, steps=600)
