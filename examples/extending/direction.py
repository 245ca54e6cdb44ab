"""A new direction for `Auto`: Adamax's (Kingma and Ba 2015), momentum over a fading maximum."""

from dataclasses import dataclass

import coinstep
from coinstep.directions import Direction


@dataclass(frozen=True)
class Adamax(Direction):
    state = ("largest",)

    beta: float = 0.999

    def transform(self, ops, x, grad, momentum):
        x.largest = ops.maximum(x.largest * (1 - x.moving * (1 - self.beta)), ops.abs(grad))
        return momentum / (x.largest + 1e-30)


CONFIG = coinstep.AutoConfig(matrices=Adamax(), vectors=Adamax())
