"""Embedding tables and tabular data."""

import math

import corpora
import networks
import torch
from corpora import generator, split
from job import job
from networks import mlp as layers
from torch import nn
from torch.nn import functional as F

from coinstep.lab.task import Task


@job("tables", rate=3e-2)
def skipgram() -> Task:
    """Word vectors by negative sampling: two tables of 8,000 rows, most of them rare."""
    text = corpora.words(8000)
    word, following = corpora.windows(text, 1)
    noise = text[torch.randint(len(text), (len(word), 3), generator=generator())]
    candidates = torch.cat([following, noise], 1)
    return Task(
        model=lambda: networks.Factors(8000, 8000, 16),
        **split(word, candidates, torch.zeros(len(word), dtype=torch.long), held_out=20_000),
        loss=F.cross_entropy,
        steps=400,
        batch_size=512,
    )


@job("tables", rate=0.1)
def bag_of_words() -> Task:
    """Sentiment from the mean of word vectors: a table of 10,000 rows, and little data."""
    return Task(
        model=lambda: nn.Sequential(nn.EmbeddingBag(10_000, 16, padding_idx=0), nn.Linear(16, 2)),
        **split(*corpora.numbered_reviews(10_000), held_out=1500),
        loss=F.cross_entropy,
        steps=200,
        batch_size=32,
    )


@job("tables", rate=3e-2)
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


@job("raw scales", rate=0.1)
def unscaled() -> Task:
    """Friedman's second problem, raw: inputs from 0.5 to 1,700 and targets in the hundreds."""
    low, high = torch.tensor([0, 40 * math.pi, 0, 1]), torch.tensor([100, 560 * math.pi, 1, 11])
    x = low + (high - low) * torch.rand(40_000, 4, generator=generator())
    resistance, frequency, inductance, capacity = x.T
    impedance = torch.hypot(resistance, frequency * inductance - 1 / (frequency * capacity))
    return Task(
        model=lambda: layers(4, 64, 64, 1),
        **split(x, impedance[:, None], held_out=4000),
        loss=F.mse_loss,
        steps=600,
        batch_size=128,
    )


@job("raw scales", unseen=True, rate=1.0)
def prices() -> Task:
    """Generated prices near 200,000, from 12 features whose scales run from 0.1 to 100."""
    random = generator()
    x = torch.randn(30_000, 12, generator=random)
    worth = (x @ torch.randn(12, 3, generator=random) / 3).tanh().sum(1, keepdim=True)
    price = 2e5 * (0.3 * worth + 0.05 * torch.randn(len(x), 1, generator=random)).exp()
    return Task(
        model=lambda: layers(12, 64, 64, 1),
        **split((x + 1) * torch.logspace(-1, 2, 12), price, held_out=3000),
        loss=F.mse_loss,
        steps=600,
        batch_size=64,
    )


@job("raw scales", rate=3e-3)
def loans() -> Task:
    """A yes or no from ten raw columns: an income, an age, shares and flags."""
    z = torch.randn(40_000, 10, generator=(random := generator()))
    z[:, 6:] = (z[:, 6:] > 0.5).float() * 2 - 0.6
    odds = z @ torch.randn(10, generator=random) + 2 * (z[:, 0] * z[:, 2]).tanh()
    approved = torch.bernoulli(odds.sigmoid(), generator=random).long()
    units = torch.tensor([500, 12, 0.1, 0.2, 3, 40, 0.5, 0.5, 0.5, 0.5])
    return Task(
        model=lambda: layers(10, 32, 32, 2),
        **split((z + 2) * units, approved, held_out=8000),
        loss=F.cross_entropy,
        steps=500,
        batch_size=64,
    )
