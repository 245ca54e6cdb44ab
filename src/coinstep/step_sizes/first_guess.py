"""Each tensor's first step size, from a look at its weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.matrices import Matrices, is_matrix, matrices_of, whole_real
from .._base.options import POSITIVE, Group, check_fields
from .._base.sharding import local
from .._engine import TINY, Scalar, move
from .._engine.scalars import TensorOps

SAMPLE = 128, 1024
"""The most lines, and the most weights of each, that the test for training reads."""
SIGNIFICANT = 8.0
"""How many standard errors from a random draw trained weights must lie."""
FEWEST_LINES, SHORTEST_LINE = 4, 32
"""A smaller tensor may be trained and not show it, so it follows the majority of the weights."""
BLANK = 1 / 30
"""A matrix under this share of its usual size is as good as zero."""
UNSET = 0.2
"""The size that a loose number is taken to have if it starts at zero."""


class WeightStats(NamedTuple):
    """What was seen of one tensor."""

    shape: Matrices
    is_matrix: bool
    rms: Tensor
    trained: Tensor


class Guess(NamedTuple):
    """Numbers for one tensor, each a 0-d tensor."""

    step_size: Tensor
    trained: Tensor
    """1 if the weights hold what was learned before, else 0."""
    reference: Tensor
    """If above 0, each weight's step is multiplied by the weight's own size over this."""


def looks_trained(matrix: Tensor) -> Tensor:
    """Whether the lines overlap more, or the tails are heavier, than in a random draw."""
    lines = (matrix if len(matrix) <= matrix.size(1) else matrix.T)[: SAMPLE[0], : SAMPLE[1]]
    (count, length), mean = lines.shape, lines.float().mean()
    # What is left of a constant is rounding error, which must not be magnified.
    lines = lines.float() - mean
    lines = lines / (lines.square().mean() + 1e-8 * mean * mean + TINY).sqrt()
    # Of independent weights, the overlap is 1 ± 2 / count, and the excess kurtosis at most 0.
    products = (lines @ lines.T).triu(1)
    overlap = 2 * products.square().sum() / (max(count - 1, 1) * count * length)
    kurtosis = lines.pow(4).mean() - 3
    overlaps = overlap - 1 > 2 * SIGNIFICANT / count
    return overlaps | (kurtosis > max(SIGNIFICANT * math.sqrt(24 / lines.numel()), 0.5))


def weight_stats(param: Tensor, group: Group) -> WeightStats:
    """The first matrix of a stack stands for all."""
    shape = matrices_of(param, group)
    matrix = whole_real(param).reshape(shape)[0] if param.numel() else local(param).new_zeros(1, 1)
    dtype = torch.promote_types(matrix.dtype, torch.float32)
    rms = torch.linalg.vector_norm(matrix, dtype=dtype) / math.sqrt(matrix.numel())
    return WeightStats(shape, is_matrix(param), rms, looks_trained(matrix))


@dataclass(frozen=True)
class FirstGuess:
    """A share of the weights' size, and a much smaller one if they are trained.

    Args:
        share: a fresh matrix's step size, over its size. That size is the geometric mean of its
            root mean square and of 1/√(3·columns), which is that of torch's initialisation.
        blank: the size of a matrix that starts at or near zero.
        vector: the step size of biases and gains. They are not whitened, so their steps disturb
            a wide layer most.
        short_vector: the same under 32 numbers, as in an output's bias, which may have far to go.
        loose: in a model with no matrices, the step size of a short vector over its own size.
        trained_width: a trained matrix starts lower by this over its shorter side, since a
            whitened step changes a wide layer's output more.
        trained_most: the most that this factor can be.
        trained_vector: the same factor for vectors, and for matrices of very few lines.
        short_run: a run of T steps, fewer than this, has little time to bet. It starts higher,
        length_power: by `short_run` / T to this power.
    """

    share: float = 0.19
    blank: float = 0.06
    vector: float = 0.002
    short_vector: float = 0.004
    loose: float = 0.04
    trained_width: float = 8.0
    trained_most: float = 0.3
    trained_vector: float = 0.1
    short_run: int = 500
    length_power: float = 0.4

    def __post_init__(self) -> None:
        check_fields(self, **dict.fromkeys(vars(self).keys() - {"length_power"}, POSITIVE))

    def __call__(self, tensors: Sequence[WeightStats], alone: bool, steps: Scalar) -> list[Guess]:
        """Guesses for tensors that join together, with `steps` left to run.

        `alone` says that the model has no matrices.
        """
        boost = (
            TensorOps.maximum(self.short_run / TensorOps.maximum(steps, 1.0), 1.0)
            ** self.length_power
        )
        guesses = []
        for stats, discount in zip(tensors, self.discounts(tensors), strict=True):
            fresh, reference = self._fresh(stats, alone)
            step_size = move(boost, fresh.device) * (discount * fresh)
            guesses.append(Guess(step_size, (discount < 1).to(fresh.dtype), reference))
        return guesses

    def discounts(self, tensors: Sequence[WeightStats]) -> list[Tensor]:
        """For tensors that join together: 1 for each fresh one, and less for each trained one."""
        if not tensors:
            return []
        device = tensors[0].rms.device
        votes = [(2.0 * stats.trained - 1).to(device) * math.prod(stats.shape) for stats in tensors]
        mostly_trained, discounts = torch.stack(votes).sum() > 0, []
        for stats in tensors:
            (short, long), trained = sorted(stats.shape[1:]), stats.trained
            if short < FEWEST_LINES or long < SHORTEST_LINE:
                trained = trained | mostly_trained.to(trained.device)
            factor = min(self.trained_width / max(short, 1), self.trained_most)
            factor = factor if short >= FEWEST_LINES else self.trained_vector
            discounts.append(torch.where(trained, factor, torch.ones_like(stats.rms)))
        return discounts

    def _fresh(self, stats: WeightStats, alone: bool) -> tuple[Tensor, Tensor]:
        """The step size of a fresh tensor, and its `Guess.reference`."""
        rms, none = stats.rms, torch.zeros_like(stats.rms)
        if stats.is_matrix:
            usual = 1 / math.sqrt(3 * stats.shape.columns)
            size = torch.where(rms < BLANK * min(usual, 0.1), self.blank, (rms * usual).sqrt())
            return self.share * size, none
        if max(stats.shape) >= SHORTEST_LINE:
            return none + self.vector, none
        if alone:
            size = torch.where(rms > 0, rms, UNSET)
            return self.loose * size, size
        return none + self.short_vector, none
