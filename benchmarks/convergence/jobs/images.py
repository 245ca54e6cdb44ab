"""Networks from scratch, on images."""

import corpora
import networks
import torch
from corpora import generator, split
from job import USUAL, job
from networks import Residual
from networks import mlp as layers
from torch import nn
from torch.nn import functional as F

from coinstep.lab.task import Task


def _digits(model, steps: int, batch_size: int) -> Task:
    data = split(*corpora.digits(), held_out=5000)
    return Task(model=model, **data, loss=F.cross_entropy, steps=steps, batch_size=batch_size)


@job("convex", rate=3e-2)
def logistic() -> Task:
    """Softmax regression on MNIST: convex."""
    return _digits(lambda: nn.Linear(784, 10), steps=600, batch_size=128)


@job("images", deep=True)
def mlp() -> Task:
    """A 784-128-128-10 ReLU network on MNIST."""
    return _digits(lambda: layers(784, 128, 128, 10), steps=500, batch_size=128)


@job("images", deep=True, rate=3e-2)
def convnet() -> Task:
    """Three convolutions with BatchNorm on MNIST."""

    def model() -> nn.Module:
        blocks = [networks.conv_block(a, b, 2) for a, b in ((1, 8), (8, 16), (16, 32))]
        return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *blocks, nn.Flatten(), layers(512, 10))

    return _digits(model, steps=300, batch_size=64)


@job("images", deep=True, rate=3e-2)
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


@job("batch size")
def tiny_batch() -> Task:
    """A small MLP on half-size MNIST, two images at a time."""
    return _small_digits(steps=1500, batch_size=2)


@job("batch size", rate=0.1)
def huge_batch() -> Task:
    """The same, 8,192 images at a time."""
    return _small_digits(steps=80, batch_size=8192)


@job("images", deep=True)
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


# Three seeds of this job differ by a tenth, which is more than its margin at half the steps.
@job("images", deep=True, rate=3e-2, seeds=tuple(range(12)))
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


@job("raw scales", deep=True)
def raw_pixels() -> Task:
    """A residual MLP of four blocks, with no normalisation, on pixels from 0 to 255."""
    images, labels = corpora.digits()

    def model() -> nn.Module:
        blocks = [Residual(layers(48, 48, 48)) for _ in range(4)]
        return nn.Sequential(nn.Linear(784, 48), *blocks, nn.Linear(48, 10))

    data = split(255 * images, labels, held_out=5000)
    return Task(model=model, **data, loss=F.cross_entropy, steps=500, batch_size=128)


@job("images", deep=True, rate=3e-2)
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


@job("images", deep=True, unseen=True, rate=3e-3)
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


@job("raw scales", deep=True, unseen=True, rate=3e-3)
def raw_convnet() -> Task:
    """Two convolutions with no normalisation, on pixels from 0 to 255."""
    images, labels = corpora.digits()

    def model() -> nn.Module:
        first, second = nn.Conv2d(1, 8, 5, 2), nn.Conv2d(8, 16, 3, 2)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), layers(400, 10))

    data = split(255 * images.view(-1, 1, 28, 28), labels, held_out=3000)
    return Task(model=model, **data, loss=F.cross_entropy, steps=300, batch_size=64)


@job("images", deep=True, unseen=True)
def residual_convnet() -> Task:
    """Residual blocks of depthwise and pointwise convolutions, on half-size Fashion-MNIST."""
    images, labels = corpora.clothes()

    def model() -> nn.Module:
        blocks = [
            Residual(
                nn.Conv2d(24, 24, 3, padding=1, groups=24),
                nn.BatchNorm2d(24),
                nn.Conv2d(24, 48, 1),
                nn.GELU(),
                nn.Conv2d(48, 24, 1),
            )
            for _ in range(2)
        ]
        return nn.Sequential(nn.Conv2d(1, 24, 2, 2), *blocks, nn.Flatten(), layers(24 * 49, 10))

    data = split(corpora.halved(images).view(-1, 1, 14, 14), labels, held_out=3000)
    return Task(model=model, **data, loss=F.cross_entropy, steps=300, batch_size=32)


@job("experts", deep=True, unseen=True)
def expert_classifier() -> Task:
    """A layer of six stacked experts on half-size Fashion-MNIST."""
    images, labels = corpora.clothes()
    return Task(
        model=lambda: nn.Sequential(
            nn.Linear(196, 40),
            Residual(nn.LayerNorm(40), networks.Experts(6, 40, 24)),
            layers(40, 10),
        ),
        **split(corpora.halved(images), labels, held_out=5000),
        loss=F.cross_entropy,
        steps=500,
        batch_size=64,
    )


@job("many epochs", epochs=16, recipes=(*USUAL, {"beta2": 0.999, "weight_decay": 1.0}))
def few_clothes() -> Task:
    """An MLP that sees 2,000 images of Fashion-MNIST 16 times."""
    images, labels = (column[:7000] for column in corpora.clothes())
    return Task(
        model=lambda: layers(196, 128, 128, 10),
        **split(corpora.halved(images), labels, held_out=5000),
        loss=F.cross_entropy,
        steps=500,
        batch_size=64,
    )


class TwoTowers(nn.Module):
    """Returns the InfoNCE loss of matching each image's top half to its bottom half."""

    def __init__(self) -> None:
        super().__init__()
        self.top, self.bottom = layers(392, 96, 96, 32), layers(392, 96, 96, 32)
        self.log_scale = nn.Parameter(torch.tensor(2.66))

    def forward(self, top: torch.Tensor, bottom: torch.Tensor) -> torch.Tensor:
        pairs = F.normalize(self.top(top)) @ F.normalize(self.bottom(bottom)).T
        return F.cross_entropy(self.log_scale.exp() * pairs, torch.arange(len(top)))


@job("images", deep=True, unseen=True)
def contrastive() -> Task:
    """Two towers with a learned temperature, as in CLIP, on the halves of Fashion-MNIST."""
    halves = corpora.clothes()[0].chunk(2, 1)
    return Task(model=TwoTowers, **split(*halves, held_out=2560), steps=500, batch_size=128)


@job("images", deep=True, unseen=True)
def mixer() -> Task:
    """A two-block MLP-Mixer on 7×7 patches of Fashion-MNIST."""

    def model() -> nn.Module:
        def block() -> list[nn.Module]:
            across = nn.Conv1d(16, 32, 1), nn.GELU(), nn.Conv1d(32, 16, 1)
            within = layers(40, 80, 40, activation=nn.GELU)
            return [Residual(nn.LayerNorm(40), *across), Residual(nn.LayerNorm(40), within)]

        head = nn.LayerNorm(40), nn.AvgPool2d((16, 1)), nn.Flatten(), nn.Linear(40, 10)
        return nn.Sequential(nn.Linear(49, 40), *block(), *block(), *head)

    images, labels = corpora.clothes()
    patches = F.unfold(images.view(-1, 1, 28, 28), 7, stride=7).mT.contiguous()
    data = split(patches, labels, held_out=3000)
    return Task(model=model, **data, loss=F.cross_entropy, steps=400, batch_size=64)
