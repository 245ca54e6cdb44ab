"""The jobs that `Auto` did not meet while it was designed."""

import math

import corpora
import networks
import pretrained
import torch
from corpora import generator, split
from networks import Residual
from networks import mlp as layers
from torch import Tensor, nn
from torch.nn import functional as F

from coinstep.lab.task import Task


def vision_transformer() -> Task:
    """A two-block transformer on 7×7 patches of MNIST."""
    images, labels = corpora.digits()
    patches = images.view(-1, 4, 7, 4, 7).transpose(2, 3).reshape(-1, 16, 49)
    return Task(
        model=lambda: networks.Transformer(nn.Linear(49, 32), 16, 32, 10, causal=False),
        **split(patches, labels, held_out=3000),
        loss=lambda logits, target: F.cross_entropy(logits.mean(1), target),
        steps=300,
        batch_size=32,
    )


def gru() -> Task:
    """A GRU that reads half-size MNIST row by row."""
    images, labels = corpora.digits()
    return Task(
        model=lambda: networks.Recurrent(nn.Identity(), nn.GRU(14, 48, batch_first=True), 10),
        **split(F.avg_pool2d(images.view(-1, 28, 28), 2), labels, held_out=5000),
        loss=lambda logits, target: F.cross_entropy(logits[:, -1], target),
        steps=400,
        batch_size=64,
    )


def raw_pixels() -> Task:
    """A residual MLP of four blocks, with no normalisation, on pixels from 0 to 255."""
    images, labels = corpora.digits()

    def model() -> nn.Module:
        blocks = [Residual(layers(48, 48, 48)) for _ in range(4)]
        return nn.Sequential(nn.Linear(784, 48), *blocks, nn.Linear(48, 10))

    data = split(255 * images, labels, held_out=5000)
    return Task(model=model, **data, loss=F.cross_entropy, steps=500, batch_size=128)


def bag_of_words() -> Task:
    """Sentiment from the mean of word vectors: a table of 10,000 rows, and little data."""
    return Task(
        model=lambda: nn.Sequential(nn.EmbeddingBag(10_000, 16, padding_idx=0), nn.Linear(16, 2)),
        **split(*corpora.numbered_reviews(10_000), held_out=1500),
        loss=F.cross_entropy,
        steps=200,
        batch_size=32,
    )


def ratings() -> Task:
    """Matrix factorisation of generated ratings, with users and items drawn by a power law."""
    random = generator()
    users, items = (
        torch.multinomial(torch.arange(1.0, n + 1) ** -0.8, 200_000, True, generator=random)
        for n in (3000, 2000)
    )
    taste, traits = (torch.randn(n, 6, generator=random) for n in (3000, 2000))
    noise = 0.3 * torch.randn(len(users), generator=random)
    rating = (taste[users] * traits[items]).sum(1) / math.sqrt(6) + noise
    return Task(
        model=lambda: networks.Factors(3000, 2000, 12),
        **split(users, items, rating, held_out=20_000),
        loss=F.mse_loss,
        steps=800,
        batch_size=512,
    )


def denoiser() -> Task:
    """A convolutional encoder and decoder with GroupNorm, which removes noise from MNIST."""
    clean = F.avg_pool2d(corpora.digits()[0][:20_000].view(-1, 1, 28, 28), 2)
    noisy = clean + 0.3 * torch.randn(clean.shape, generator=generator())

    def model() -> nn.Module:
        down = nn.Conv2d(16, 32, 4, 2, 1), nn.GroupNorm(4, 32), nn.SiLU()
        inner = Residual(*down, nn.ConvTranspose2d(32, 16, 4, 2, 1))
        return nn.Sequential(nn.Conv2d(1, 16, 3, 1, 1), inner, nn.SiLU(), nn.Conv2d(16, 1, 1))

    data = split(noisy, clean, held_out=1000)
    return Task(model=model, **data, loss=F.mse_loss, steps=300, batch_size=16)


def _burgers(net: nn.Module, points: Tensor) -> Tensor:
    u = net(points)[:, 0]
    u_x, u_t = networks.slope(u, points).T
    u_xx = networks.slope(u_x, points)[:, 0]
    x, t = points.detach().T
    start = net(torch.stack([x, 0 * t], 1))[:, 0] + torch.sin(math.pi * x)
    wall = net(torch.stack([x.sign(), t], 1))[:, 0]
    return torch.stack([u_t + u * u_x - 0.05 * u_xx, start, wall], 1)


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


def minilm_lora() -> Task:
    """Rank-8 LoRA and a new head on all-MiniLM-L6-v2, on SST-2 under autocast."""
    return pretrained.sentiment(lora=True, steps=80)
