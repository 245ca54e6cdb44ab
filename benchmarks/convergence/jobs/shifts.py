"""Jobs whose gradients are far from steady: the task changes, alternates or is rare."""

import corpora
import torch
from corpora import generator, split
from job import job
from networks import Clock
from networks import mlp as layers
from torch import Tensor, nn
from torch.nn import functional as F

from coinstep.lab.task import Task


class Switching(nn.Module):
    """Returns the loss of one task for the first half of the run, and then of another."""

    def __init__(self, net: nn.Module, loss) -> None:
        super().__init__()
        self.net, self.loss, self.clock = net, loss, Clock()

    def forward(self, x: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return self.loss(self.net(x), first if self.clock() < 0.5 else second)


@job("changing task")
def new_labels() -> Task:
    """Separable clusters, whose loss reaches zero. Then MNIST digits hidden beside them count."""
    images, labels = corpora.digits()
    cluster = torch.randint(10, labels.shape, generator=generator())
    x = torch.cat([corpora.halved(images), 3 * F.one_hot(cluster)], 1)
    return Task(
        model=lambda: Switching(layers(206, 64, 10), F.cross_entropy),
        **split(x, cluster, labels, held_out=5000),
        steps=800,
        batch_size=64,
    )


@job("changing task")
def new_targets() -> Task:
    """A regression on a line that it can fit exactly, and then on a larger, noisy wave."""
    x = torch.randn(40_000, 6, generator=(random := generator()))
    wave = 3 * torch.sin(x @ torch.randn(6, 2, generator=random) / 2)
    noisy = wave + 0.2 * torch.randn(wave.shape, generator=random)
    return Task(
        model=lambda: Switching(layers(6, 48, 48, 2), F.mse_loss),
        **split(x, 0.3 * x[:, :2], noisy, held_out=4000),
        steps=800,
        batch_size=64,
    )


@job("changing task")
def new_question() -> Task:
    """Whether a piece of clothing is a shoe, which is easy, and then which of ten kinds it is."""
    images, labels = corpora.clothes()
    shoe = torch.isin(labels, torch.tensor([5, 7, 9])).long()
    return Task(
        model=lambda: Switching(layers(196, 48, 10), F.cross_entropy),
        **split(corpora.halved(images), shoe, labels, held_out=5000),
        steps=600,
        batch_size=64,
    )


@job("changing task", unseen=True)
def new_direction() -> Task:
    """From six letters of Shakespeare, the one before them, and then the one after."""
    letters, later = corpora.windows(corpora.characters(), 7)

    def model() -> nn.Module:
        net = nn.Sequential(nn.Embedding(65, 12), nn.Flatten(), layers(72, 96, 65))
        return Switching(net, F.cross_entropy)

    data = split(letters[:, 1:], letters[:, 0], later[:, -1], held_out=8000)
    return Task(model=model, **data, steps=700, batch_size=96)


class Alternating(nn.Module):
    """Trains two heads on one body in turn, the first with its loss times `weight`.

    The score is the product of the two losses, so that neither can be neglected.
    """

    def __init__(self, body: nn.Module, heads: list[nn.Module], losses, weight: float) -> None:
        super().__init__()
        self.body, self.heads, self.losses = body, nn.ModuleList(heads), losses
        self.weights, self.turn = (weight, 1.0), 1

    def forward(self, x: Tensor, *targets: Tensor) -> Tensor:
        def loss(n: int) -> Tensor:
            return self.losses[n](self.heads[n](self.body(x)), targets[n])

        if not self.training:
            return (loss(0) * loss(1)).sqrt()
        self.turn = 1 - self.turn
        return self.weights[self.turn] * loss(self.turn)


@job("losses in turn")
def two_regressions() -> Task:
    """Two regressions take turns, and one's loss is 1,000 times the other's."""
    x = torch.randn(30_000, 16, generator=(random := generator()))
    hidden = (x @ torch.randn(16, 12, generator=random) / 4).tanh()
    y = hidden @ torch.randn(12, 4, generator=random) / 2
    y += 0.1 * torch.randn(y.shape, generator=random)

    def model() -> nn.Module:
        body = nn.Sequential(nn.Linear(16, 48), nn.Tanh())
        return Alternating(body, [nn.Linear(48, 2), nn.Linear(48, 2)], [F.mse_loss] * 2, 1000)

    return Task(model=model, **split(x, *y.chunk(2, 1), held_out=3000), steps=600, batch_size=32)


@job("losses in turn", unseen=True)
def rebuild_and_name() -> Task:
    """Rebuilding an image, summed over its pixels, takes turns with classifying it."""
    images, labels = corpora.clothes()
    small = corpora.halved(images)

    def model() -> nn.Module:
        heads = [nn.Linear(64, 196), nn.Linear(64, 10)]
        body = nn.Sequential(nn.Linear(196, 64), nn.GELU())
        return Alternating(body, heads, [F.mse_loss, F.cross_entropy], 196)

    data = split(small, small, labels, held_out=3000)
    return Task(model=model, **data, steps=600, batch_size=64)


def _rare(model, x: Tensor, y: Tensor, held_out: int, odds: float, steps: int) -> Task:
    """The loss gives the rare class as much weight as the common one."""

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        weight = torch.tensor(odds)
        return F.binary_cross_entropy_with_logits(logits[:, 0], target.float(), pos_weight=weight)

    return Task(model, **split(x, y, held_out=held_out), loss=loss, steps=steps, batch_size=32)


# The few rare examples make one seed's loss differ from the next by up to a third.
_RARE = {"rate": 3e-3, "seeds": tuple(range(16))}


@job("rare class", **_RARE)
def rare_positives() -> Task:
    """One example in 400 is positive, and lies a little apart."""
    y = torch.rand(130_000, generator=(random := generator())) < 1 / 400
    x = torch.randn(len(y), 10, generator=random) + 1.5 * y[:, None] * (torch.arange(10) < 3)
    return _rare(lambda: layers(10, 32, 1), x, y, held_out=80_000, odds=399, steps=1500)


@job("rare class", **_RARE)
def rare_shirts() -> Task:
    """One image in 150 is a shirt."""
    images, labels = corpora.clothes()
    kept = (labels != 6) | (torch.rand(len(labels), generator=generator()) < 9 / 149)
    x, y = corpora.halved(images[kept]), labels[kept] == 6
    return _rare(lambda: layers(196, 32, 1), x, y, held_out=25_000, odds=149, steps=900)


@job("rare class", **_RARE, unseen=True)
def rare_capitals() -> Task:
    """Whether eight letters of Shakespeare come before a capital W, as one in 300 do."""
    letters, later = corpora.windows(corpora.characters(), 8, stride=4)
    y = later[:, -1] == sorted(set(corpora.shakespeare())).index("W")

    def model() -> nn.Module:
        return nn.Sequential(nn.Embedding(65, 6), nn.Flatten(), layers(48, 24, 1))

    return _rare(model, letters, y, held_out=100_000, odds=299, steps=1200)
