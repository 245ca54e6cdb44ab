"""Fits of functions, whose aim is the lowest error on the data's own domain."""

import math

import networks
import torch
from corpora import generator, split
from job import EXACT, job
from matplotlib import cbook, image
from networks import mlp as layers
from torch import Tensor, nn
from torch.nn import functional as F

from coinstep.lab.task import Task


def _poisson(net: nn.Module, points: Tensor) -> Tensor:
    gradient = networks.slope(net(points), points)
    laplacian = sum(networks.slope(gradient[:, n], points)[:, n] for n in (0, 1))
    source = torch.sin(math.pi * points).prod(1)
    edge = torch.where(points.abs() >= points.abs().flip(1), points.sign(), points).detach()
    return torch.stack([laplacian / (2 * math.pi**2) + source, net(edge)[:, 0]], 1)


@job("physics", deep=True, recipes=EXACT, rate=0.1)
def poisson() -> Task:
    """A physics-informed network for Poisson's equation on a square."""
    points = 2 * torch.rand(20_000, 2, generator=generator()) - 1
    return Task(
        model=lambda: networks.Physics(layers(2, 32, 32, 32, 1, activation=nn.Tanh), _poisson),
        **split(points, torch.zeros(len(points), 2), held_out=2000),
        loss=F.mse_loss,
        steps=500,
        batch_size=128,
    )


def _burgers(net: nn.Module, points: Tensor) -> Tensor:
    u = net(points)[:, 0]
    u_x, u_t = networks.slope(u, points).T
    u_xx = networks.slope(u_x, points)[:, 0]
    x, t = points.detach().T
    start = net(torch.stack([x, 0 * t], 1))[:, 0] + torch.sin(math.pi * x)
    wall = net(torch.stack([x.sign(), t], 1))[:, 0]
    return torch.stack([u_t + u * u_x - 0.05 * u_xx, start, wall], 1)


@job("physics", deep=True, recipes=EXACT, rate=0.1)
def burgers() -> Task:
    """A physics-informed network for Burgers' equation."""
    points = torch.rand(20_000, 2, generator=generator()) * torch.tensor([2, 1])
    return Task(
        model=lambda: networks.Physics(layers(2, 24, 24, 24, 1, activation=nn.Tanh), _burgers),
        **split(points - torch.tensor([1, 0]), torch.zeros(len(points), 3), held_out=2000),
        loss=F.mse_loss,
        steps=600,
        batch_size=128,
    )


def _oscillator(net: nn.Module, times: Tensor) -> Tensor:
    position = net(times)
    speed = networks.slope(position, times)
    force = networks.slope(speed, times) / 36 + speed / 18 + position
    zero = torch.zeros_like(times).requires_grad_()
    start = net(zero)
    return torch.cat([force, start - 1, networks.slope(start, zero) / 6], 1)


@job("physics", deep=True, unseen=True, recipes=EXACT, rate=3e-2)
def oscillator() -> Task:
    """A physics-informed network for a damped spring."""
    times = 2 * torch.rand(10_000, 1, generator=generator())
    return Task(
        model=lambda: networks.Physics(layers(1, 32, 32, 1, activation=nn.Tanh), _oscillator),
        **split(times, torch.zeros(len(times), 3), held_out=1000),
        loss=F.mse_loss,
        steps=700,
        batch_size=64,
    )


def _photograph(model, steps: int, batch_size: int) -> Task:
    """Brightness from position, in a photograph from matplotlib's samples."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = torch.tensor(image.imread(file, format="jpg"))[:512].float().mean(2) / 128 - 1
    axis = torch.linspace(-1, 1, 512)
    order = torch.randperm(512 * 512, generator=generator())
    pixels = torch.cartesian_prod(axis, axis)[order], photo.reshape(-1, 1)[order]
    data = split(*pixels, held_out=8192)
    return Task(model=model, **data, loss=F.mse_loss, steps=steps, batch_size=batch_size)


@job("sine network", deep=True, recipes=EXACT, rate=1e-3)
def siren() -> Task:
    """A sine network, with tiny weights, that fits a photograph."""
    return _photograph(lambda: networks.siren(2, 64), steps=400, batch_size=1024)


@job("sine network", deep=True, unseen=True, recipes=EXACT, rate=1e-3)
def chirp() -> Task:
    """A sine network that fits a noisy sound of rising pitch."""
    times = 2 * torch.rand(30_000, 1, generator=(random := generator())) - 1
    sound = torch.sin(25 * (times + 1) ** 2) * torch.cos(3 * times)
    return Task(
        model=lambda: networks.siren(1, 48),
        **split(times, sound + 0.02 * torch.randn(times.shape, generator=random), held_out=3000),
        loss=F.mse_loss,
        steps=400,
        batch_size=256,
    )


@job("splats and grids", recipes=EXACT, rate=3e-2)
def splats() -> Task:
    """200 Gaussians whose centres are in pixels, and sizes in logarithms, fit a photograph."""
    return _photograph(lambda: networks.Splats(200, 256), steps=400, batch_size=512)


@job("splats and grids", recipes=EXACT)
def feature_grids() -> Task:
    """Three feature grids that start at 1e-4, under a small MLP, fit a photograph."""
    return _photograph(
        lambda: nn.Sequential(networks.Grids([(0, 1)], (8, 24, 72), 2), layers(6, 32, 1)),
        steps=400,
        batch_size=1024,
    )


@job("splats and grids", unseen=True, recipes=EXACT)
def triplane() -> Task:
    """Three planes of features that start at 1e-4 learn the distance to 20 balls."""
    points = 2 * torch.rand(200_000, 3, generator=(random := generator())) - 1
    distance = torch.cdist(points, 2 * torch.rand(20, 3, generator=random) - 1).amin(1, True)
    planes = [(0, 1), (0, 2), (1, 2)]
    return Task(
        model=lambda: nn.Sequential(networks.Grids(planes, (20,), 6), layers(18, 32, 1)),
        **split(points, distance - 0.2, held_out=5000),
        loss=F.mse_loss,
        steps=400,
        batch_size=512,
    )


def _curve(formula, x: Tensor, truth: list, start: list, noise: float, steps: int) -> Task:
    """Full-batch least squares. Each entry of `start` is one tensor."""
    x = x[torch.randperm(len(x), generator=(random := generator()))]
    y = formula(x, *map(torch.tensor, truth)) + noise * torch.randn(len(x), generator=random)
    return Task(
        model=lambda: networks.Formula(formula, start),
        **split(x, y, held_out=len(x) // 2),
        loss=F.mse_loss,
        steps=steps,
        batch_size=len(x) // 2,
    )


_CURVE = {"recipes": EXACT, "seeds": (0,), "rate": 0.3}


@job("curve fit", **_CURVE)
def ringing() -> Task:
    """A damped wave: four scalars from 0.002 to 600."""

    def formula(t, height, damping, pitch, offset):
        return height * torch.exp(-damping * t) * torch.cos(pitch * t) + offset

    truth, start = [600.0, 0.002, 0.011, 40.0], [300.0, 0.004, 0.01, 0.0]
    return _curve(formula, torch.linspace(0, 1000, 600), truth, start, noise=8, steps=500)


@job("curve fit", **_CURVE)
def spectral_line() -> Task:
    """A peak on a slope, with its five numbers in one vector."""

    def formula(x, p):
        return p[0] * torch.exp(-(((x - p[1]) / p[2]) ** 2)) + p[3] * x + p[4]

    truth, start = [[80.0, 540.0, 25.0, 0.02, 3.0]], [[50.0, 510.0, 40.0, 0.01, 1.0]]
    return _curve(formula, torch.linspace(400, 700, 600), truth, start, noise=1, steps=600)


@job("curve fit", **_CURVE, unseen=True)
def growth() -> Task:
    """A logistic growth curve: three scalars from 0.05 to 12,000."""

    def formula(t, capacity, rate, middle):
        return capacity * torch.sigmoid(rate * (t - middle))

    truth, start = [12_000.0, 0.05, 130.0], [5000.0, 0.1, 80.0]
    return _curve(formula, torch.linspace(0, 300, 600), truth, start, noise=100, steps=400)
