"""The jobs on which `Auto` was designed. Each function returns a task for `coinstep compare`."""

import math

import corpora
import networks
import pretrained
import torch
from corpora import generator, split
from matplotlib import cbook, image
from networks import mlp as layers
from torch import Tensor, nn
from torch.nn import functional as F

from coinstep.lab.task import Task


def _digits(model, steps: int, batch_size: int) -> Task:
    data = split(*corpora.digits(), held_out=5000)
    return Task(model=model, **data, loss=F.cross_entropy, steps=steps, batch_size=batch_size)


def logistic() -> Task:
    """Softmax regression on MNIST: convex."""
    return _digits(lambda: nn.Linear(784, 10), steps=600, batch_size=128)


def mlp() -> Task:
    """A 784-128-128-10 ReLU network on MNIST."""
    return _digits(lambda: layers(784, 128, 128, 10), steps=500, batch_size=128)


def convnet() -> Task:
    """Three convolutions with BatchNorm on MNIST."""

    def model() -> nn.Module:
        blocks = [networks.conv_block(a, b, 2) for a, b in ((1, 8), (8, 16), (16, 32))]
        return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *blocks, nn.Flatten(), layers(512, 10))

    return _digits(model, steps=300, batch_size=64)


def autoencoder() -> Task:
    """A 784-96-16-96-784 autoencoder of MNIST."""
    images, _ = corpora.digits()
    return Task(
        model=lambda: layers(784, 96, 16, 96, 784, activation=nn.SiLU),
        **split(images, images, held_out=2000),
        loss=F.binary_cross_entropy_with_logits,
        steps=400,
        batch_size=128,
    )


def _language(model, steps: int = 300) -> Task:
    data = split(*corpora.windows(corpora.characters(), 32), held_out=512)
    return Task(model=model, **data, loss=networks.token_loss, steps=steps, batch_size=16)


def transformer() -> Task:
    """A two-block transformer on Shakespeare's characters."""
    return _language(lambda: networks.Transformer(nn.Embedding(65, 64), 32, 64, 65, causal=True))


def short_run() -> Task:
    """The same transformer, started as GPT-2 is, for only 40 steps."""

    def model() -> nn.Module:
        net = networks.Transformer(nn.Embedding(65, 64), 32, 64, 65, causal=True)
        for weight in net.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
        return net

    return _language(model, steps=40)


def lstm() -> Task:
    """An LSTM on Shakespeare's characters."""
    return _language(
        lambda: networks.Recurrent(nn.Embedding(65, 32), nn.LSTM(32, 96, batch_first=True), 65)
    )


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


def text_cnn() -> Task:
    """A convolution over word vectors on SST-2. The table starts 12 times the filters' size."""
    return Task(
        model=lambda: networks.TextConvolution(3000, 16, 2),
        **split(*corpora.numbered_reviews(3000), held_out=1500),
        loss=F.cross_entropy,
        steps=400,
        batch_size=32,
    )


def _poisson(net: nn.Module, points: Tensor) -> Tensor:
    gradient = networks.slope(net(points), points)
    laplacian = sum(networks.slope(gradient[:, n], points)[:, n] for n in (0, 1))
    source = torch.sin(math.pi * points).prod(1)
    edge = torch.where(points.abs() >= points.abs().flip(1), points.sign(), points).detach()
    return torch.stack([laplacian / (2 * math.pi**2) + source, net(edge)[:, 0]], 1)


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


def siren() -> Task:
    """A sine network, with tiny weights, that fits a photograph from matplotlib's samples."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = torch.tensor(image.imread(file, format="jpg"))[:512].float().mean(2) / 128 - 1
    axis = torch.linspace(-1, 1, 512)
    order = torch.randperm(512 * 512, generator=generator())
    return Task(
        model=lambda: networks.siren(64),
        **split(
            torch.cartesian_prod(axis, axis)[order], photo.reshape(-1, 1)[order], held_out=8192
        ),
        loss=F.mse_loss,
        steps=400,
        batch_size=1024,
    )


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


def long_run() -> Task:
    """The next character from the last six, for ten times the usual number of steps."""
    context, following = corpora.windows(corpora.characters(), 6, stride=1)
    return Task(
        model=lambda: nn.Sequential(nn.Embedding(65, 8), nn.Flatten(), layers(48, 96, 65)),
        **split(context, following[:, -1], held_out=20_000),
        loss=F.cross_entropy,
        steps=5000,
        batch_size=64,
    )


def _small_digits(steps: int, batch_size: int) -> Task:
    images, labels = corpora.digits()
    small = F.avg_pool2d(images.view(-1, 28, 28), 2).flatten(1)
    return Task(
        model=lambda: layers(196, 48, 10),
        **split(small, labels, held_out=5000),
        loss=F.cross_entropy,
        steps=steps,
        batch_size=batch_size,
    )


def tiny_batch() -> Task:
    """A small MLP on half-size MNIST, two images at a time."""
    return _small_digits(steps=1500, batch_size=2)


def huge_batch() -> Task:
    """The same, 8,192 images at a time."""
    return _small_digits(steps=80, batch_size=8192)


def minilm_full() -> Task:
    """Every weight of all-MiniLM-L6-v2, fine-tuned on SST-2 under bfloat16 autocast."""
    return pretrained.sentiment(lora=False, steps=45)


def gpt2_full() -> Task:
    """Every weight of distilgpt2, fine-tuned on Shakespeare for 24 steps under autocast."""
    return pretrained.verse(lora=False, steps=24)


def gpt2_lora() -> Task:
    """Rank-8 LoRA on distilgpt2, on Shakespeare under autocast."""
    return pretrained.verse(lora=True, steps=40)
