"""Statistical models with no network, whose numbers start near zero and have far to go."""

import math

import corpora
import torch
from corpora import generator, split
from job import EXACT, job
from networks import Formula
from torch import Tensor, nn
from torch.distributions import MultivariateNormal, NegativeBinomial
from torch.nn import functional as F

from coinstep.lab.task import Task

_ESTIMATE = {"kind": "estimation", "recipes": EXACT, "rate": 0.3}


@job(**_ESTIMATE, seeds=(0,))
def gaussian_process() -> Task:
    """Four length scales, a height and a noise, by the marginal likelihood of 160 points."""
    x = 10 * torch.rand(320, 4, generator=(random := generator()))
    y = 8 * torch.sin(2 * x[:, :1]) + 2 * x[:, 1:2] + torch.randn(320, 1, generator=random)

    def cost(rows, *raw):
        (lengths, height, noise), (x, y) = map(F.softplus, raw), rows.split(4, 1)
        kernel = height * torch.exp(-((x[:, None] - x) / lengths).square().sum(2) / 2)
        root, _ = torch.linalg.cholesky_ex(kernel + (noise + 1e-3) * torch.eye(len(x)))
        normal = MultivariateNormal(0 * y[:, 0], scale_tril=root, validate_args=False)
        return -normal.log_prob(y.T).mean() / len(x)

    start = [[0.0] * 4, 0.0, 0.0]
    data = split(torch.cat([x, y - 10], 1), held_out=160)
    return Task(lambda: Formula(cost, start), **data, steps=150, batch_size=160)


@job(**_ESTIMATE)
def variational() -> Task:
    """A mean-field posterior for a linear regression on 60 inputs, by its evidence bound."""
    x = torch.randn(24_000, 60, generator=(random := generator()))
    y = x @ (3 * torch.randn(60, 1, generator=random)) + torch.randn(len(x), 1, generator=random)

    def cost(rows, mean, log_spread):
        drawn = mean + log_spread.exp() * torch.randn(len(rows), 60)
        divergence = (mean**2 + (2 * log_spread).exp()) / 18 - log_spread + math.log(3) - 0.5
        errors = (rows[:, :60] * drawn).sum(1) - rows[:, 60]
        return (errors**2 / 2 + divergence.sum() / 20_000).mean()

    data = split(torch.cat([x, y], 1), held_out=4000)
    return Task(lambda: Formula(cost, [[0.0] * 60] * 2), **data, steps=600, batch_size=128)


class Layout(nn.Embedding):
    def __init__(self, points: int) -> None:
        super().__init__(points, 2)
        nn.init.normal_(self.weight, std=0.01)

    def forward(self, pairs: Tensor) -> Tensor:
        return super().forward(pairs).diff(dim=1)[:, 0].norm(dim=1)


@job(**_ESTIMATE)
def scaling() -> Task:
    """Multidimensional scaling: 200 digits start in a speck, and end about 20 apart."""
    pairs = torch.combinations(torch.arange(200))
    order = torch.randperm(len(pairs), generator=generator())
    distances = 5 * torch.pdist(corpora.halved(corpora.digits()[0][:200]))
    data = split(pairs[order], distances[order], held_out=4000)
    return Task(model=lambda: Layout(200), **data, loss=F.mse_loss, steps=200, batch_size=4000)


@job(**_ESTIMATE, unseen=True)
def counts() -> Task:
    """Overdispersed counts of about 50, with three inputs and an effect for each of 150 shops."""
    shop = torch.randint(150, (30_000,), generator=(random := generator()))
    x, effects = torch.randn(len(shop), 3, generator=random), torch.randn(150, generator=random)
    log_mean = 4 + effects[shop] + x @ torch.tensor([0.5, -0.2, 0.05])
    y = torch.poisson((log_mean + 0.3 * torch.randn(len(x), generator=random)).exp(), random)

    def cost(rows, effects, slopes, level, log_shape):
        log_mean = level + effects[rows[:, 3].long()] + rows[:, :3] @ slopes
        odds = {"logits": log_mean - log_shape, "validate_args": False}
        return -NegativeBinomial(log_shape.exp(), **odds).log_prob(rows[:, 4]).mean()

    start = [[0.0] * 150, [0.0] * 3, 0.0, 0.0]
    data = split(torch.column_stack([x, shop, y]), held_out=5000)
    return Task(lambda: Formula(cost, start), **data, steps=400, batch_size=128)


class HiddenMarkov(nn.Module):
    def __init__(self, states: int, symbols: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.zeros(states))
        self.moves = nn.Parameter(0.1 * torch.randn(states, states))
        self.emissions = nn.Parameter(0.1 * torch.randn(symbols, states))

    def forward(self, rows: Tensor) -> Tensor:
        """The forward algorithm's mean cost of a symbol."""
        belief, moves, chances = self.first.softmax(0), self.moves.softmax(1), []
        for likelihood in self.emissions.softmax(0)[rows.T]:
            chances.append((belief * likelihood).sum(1, keepdim=True))
            belief = belief * likelihood / chances[-1] @ moves
        return -torch.cat(chances, 1).log().mean()


@job(**_ESTIMATE, unseen=True)
def hidden_markov() -> Task:
    """A hidden Markov model of Shakespeare's letters, with 24 states."""
    rows, _ = corpora.windows(corpora.characters(), 12)
    return Task(
        lambda: HiddenMarkov(24, 65), **split(rows, held_out=3000), steps=300, batch_size=64
    )
