"""The models that the jobs train from scratch."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from coinstep._base.matrices import product_dtype

FAST_BFLOAT16 = product_dtype(torch.device("cpu")) == torch.bfloat16
"""Other processors emulate bfloat16 products, at many times the cost of float32 ones."""


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def conv_block(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def token_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), target.flatten())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.causal = causal

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    """Pre-norm blocks over `embed(x)`, with a linear head at each position."""

    def __init__(
        self,
        embed: nn.Module,
        length: int,
        width: int,
        classes: int,
        causal: bool,
        feed_forward: Callable[[], nn.Module] | None = None,
        layers: int = 2,
    ):
        super().__init__()
        self.embed = embed
        self.position = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential()
        for _ in range(layers):
            self.blocks.append(Residual(nn.LayerNorm(width), Attention(width, causal)))
            inner = (
                feed_forward() if feed_forward else mlp(width, 4 * width, width, activation=nn.GELU)
            )
            self.blocks.append(Residual(nn.LayerNorm(width), inner))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(x) + self.position))


class Recurrent(nn.Module):
    def __init__(self, embed: nn.Module, cell: nn.RNNBase, classes: int) -> None:
        super().__init__()
        self.embed, self.cell, self.head = embed, cell, nn.Linear(cell.hidden_size, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.cell(self.embed(x))[0])


class TextConvolution(nn.Module):
    def __init__(self, words: int, width: int, classes: int) -> None:
        super().__init__()
        self.embed, self.conv = nn.Embedding(words, width), nn.Conv1d(width, width, 3, padding=1)
        self.head = nn.Linear(width, classes)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.conv(self.embed(words).mT).relu().amax(2))


class Factors(nn.Module):
    """Scores pairs by the product of a row from each of two tables, plus the second's bias."""

    def __init__(self, left: int, right: int, rank: int) -> None:
        super().__init__()
        self.left, self.right = nn.Embedding(left, rank), nn.Embedding(right, rank)
        self.bias = nn.Embedding(right, 1)
        nn.init.normal_(self.left.weight, std=0.1)
        nn.init.normal_(self.right.weight, std=0.1)
        nn.init.zeros_(self.bias.weight)

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return (self.left(left) * self.right(right)).sum(-1) + self.bias(right).squeeze(-1)


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(30 * x)


def siren(inputs: int, width: int) -> nn.Sequential:
    """Sitzmann et al.'s sine network, whose inner weights start near 0.005."""
    net = mlp(inputs, width, width, width, 1, activation=Sine)
    nn.init.uniform_(net[0].weight, -1 / inputs, 1 / inputs)
    bound = math.sqrt(6 / width) / 30
    for layer in net[2::2]:
        nn.init.uniform_(layer.weight, -bound, bound)
    return net


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


class Physics(nn.Module):
    """Returns the residuals of a differential equation, `residuals(network, points)`."""

    def __init__(self, net: nn.Module, residuals: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.net, self.residuals = net, residuals

    def forward(self, points: Tensor) -> Tensor:
        with torch.enable_grad():
            return self.residuals(self.net, points.clone().requires_grad_())


class Experts(nn.Module):
    """Each input goes through two experts, whose weights are `[experts, rows, columns]`."""

    def __init__(self, experts: int, width: int, hidden: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, hidden, width) / math.sqrt(3 * width))
        self.down = nn.Parameter(torch.randn(experts, width, hidden) / math.sqrt(3 * hidden))

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).softmax(-1)
        gates = scores * (scores >= scores.topk(2).values[..., 1:])
        hidden = F.gelu(torch.einsum("...w,ehw->...eh", x, self.up)) * gates[..., None]
        return torch.einsum("...eh,ewh->...w", hidden, self.down)


class Splats(nn.Module):
    """A sum of Gaussians, on a canvas that reaches `pixels` each way from its centre."""

    def __init__(self, count: int, pixels: int) -> None:
        super().__init__()
        self.pixels = pixels
        self.centres = nn.Parameter(pixels * (2 * torch.rand(count, 2) - 1))
        self.log_sizes = nn.Parameter(torch.full((count, 2), math.log(pixels / 10)))
        self.shades = nn.Parameter(0.01 * torch.randn(count, 1))

    def forward(self, points: Tensor) -> Tensor:
        x, sharpness = self.pixels * points, (-2 * self.log_sizes).exp()
        distances = x.square() @ sharpness.T - 2 * x @ (sharpness * self.centres).T
        distances = distances + (sharpness * self.centres.square()).sum(1)
        return (-distances.clamp(0, 30)).exp() @ self.shades


class Grids(nn.Module):
    """Interpolates features from a grid of each size, on each plane of two coordinates."""

    def __init__(self, planes: list[tuple[int, int]], sizes: tuple[int, ...], features: int):
        super().__init__()
        self.planes = [list(plane) for plane in planes for _ in sizes]
        self.grids = nn.ParameterList(
            1e-4 * (2 * torch.rand(1, features, n, n) - 1) for _ in planes for n in sizes
        )

    def forward(self, points: Tensor) -> Tensor:
        found = [
            F.grid_sample(grid, points[None, None, :, plane], align_corners=True)[0, :, 0]
            for grid, plane in zip(self.grids, self.planes, strict=True)
        ]
        return torch.cat(found).T


class Formula(nn.Module):
    def __init__(self, formula: Callable[..., Tensor], start: list) -> None:
        super().__init__()
        self.formula, self.numbers = formula, nn.ParameterList(map(torch.tensor, start))

    def forward(self, x: Tensor) -> Tensor:
        return self.formula(x, *self.numbers)


class Clock(nn.Module):
    """Called once in each forward pass, it returns the share of the run that is over."""

    steps, taken = 1, 0

    def forward(self) -> float:
        if not self.training:
            return 1.0
        self.taken += 1
        return (self.taken - 1) / self.steps


class Thawing(nn.Module):
    """`inner` gets no gradient for the first `frozen` share of the run."""

    def __init__(self, inner: nn.Module, frozen: float) -> None:
        super().__init__()
        self.inner, self.frozen, self.clock = inner, frozen, Clock()

    def forward(self, *inputs, **named):
        with torch.set_grad_enabled(self.clock() >= self.frozen):
            return self.inner(*inputs, **named)
