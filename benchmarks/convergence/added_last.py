"""The jobs that `Auto` first met after the last change to its design."""

import corpora
import networks
import torch
from corpora import generator, split
from networks import mlp as layers
from torch import nn
from torch.nn import functional as F

from coinstep.lab.task import Task


def wide_mlp() -> Task:
    """A GELU network with LayerNorm and half a million weights, on half-size MNIST."""
    images, labels = corpora.digits()
    return Task(
        model=lambda: layers(
            196, 640, 640, 10, activation=lambda: nn.Sequential(nn.LayerNorm(640), nn.GELU())
        ),
        **split(F.avg_pool2d(images.view(-1, 28, 28), 2).flatten(1), labels, held_out=3000),
        loss=F.cross_entropy,
        steps=120,
        batch_size=128,
    )


def raw_convnet() -> Task:
    """Two convolutions with no normalisation, on pixels from 0 to 255."""
    images, labels = corpora.digits()

    def model() -> nn.Module:
        first, second = nn.Conv2d(1, 8, 5, 2), nn.Conv2d(8, 16, 3, 2)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), layers(400, 10))

    data = split(255 * images.view(-1, 1, 28, 28), labels, held_out=3000)
    return Task(model=model, **data, loss=F.cross_entropy, steps=300, batch_size=64)


def word_model() -> Task:
    """A plain recurrent network over Shakespeare's 1,000 commonest words."""
    return Task(
        model=lambda: networks.Recurrent(
            nn.Embedding(1000, 24), nn.RNN(24, 32, batch_first=True), 1000
        ),
        **split(*corpora.windows(corpora.words(1000), 8), held_out=1500),
        loss=networks.token_loss,
        steps=300,
        batch_size=24,
    )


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
