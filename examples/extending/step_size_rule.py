"""A new step-size rule for `Auto`: bet on the sign of the cosine, with a falling stake."""

from dataclasses import dataclass

import coinstep


@dataclass(frozen=True)
class SignBettor:
    state = ("bets",)

    stake: float = 1.5

    def update(self, ops, x, cosine, relative_norm, weight):
        x.bets = x.bets + weight
        coin = ops.where(cosine > 0, relative_norm, -relative_norm)
        x.step_size = x.step_size * ops.exp(weight * coin * self.stake / (x.bets + 20))


CONFIG = coinstep.AutoConfig(step_size=SignBettor())
