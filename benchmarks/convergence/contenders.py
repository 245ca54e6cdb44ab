"""The optimizers that race, each built as its authors advise, all without weight decay."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import nn
from torch.optim import Optimizer

import coinstep


@dataclass(frozen=True)
class Contender:
    build: Callable[..., Optimizer]
    """Takes the model, the run's steps and the setting's options."""
    schedule: Callable[[int], Callable[[int], float]] | None = None
    changes: dict[str, object] = field(default_factory=dict)
    """Names in coinstep.optimizers to replace during the run."""


@contextmanager
def changed(constants: dict[str, object]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(mock.patch(f"coinstep.optimizers.{name}", value))
        yield


def warm_cosine(steps: int, warm: float = 0.05) -> Callable[[int], float]:
    warmup = round(warm * steps)

    def multiplier(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2

    return multiplier


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def adamw(model, steps, lr, beta2=0.999):
    return torch.optim.AdamW(trained(model), lr, (0.9, beta2), weight_decay=0, fused=True)


class MuonWithAdamW(Optimizer):
    """torch's Muon on hidden matrices and flattened filters, and AdamW on everything else."""

    def __init__(self, model, steps, lr):
        super().__init__(trained(model), {"lr": lr})
        layers = [
            part for part in model.modules() if isinstance(getattr(part, "weight", 0), nn.Parameter)
        ]
        outer = {part.weight for part in layers if isinstance(part, nn.Embedding | nn.EmbeddingBag)}
        outer.add(layers[-1].weight)
        hidden = [weight for weight in trained(model) if weight.ndim > 1 and weight not in outer]
        self.matrices = {weight: weight.detach().flatten(1) for weight in hidden}
        rest = [weight for weight in trained(model) if weight not in self.matrices]
        self.parts = [
            torch.optim.AdamW([{"params": rest}], betas=(0.9, 0.99), weight_decay=0, fused=True),
            torch.optim.Muon(
                [{"params": list(self.matrices.values())}],
                weight_decay=0,
                adjust_lr_fn="match_rms_adamw",
            ),
        ]

    def step(self):
        for weight, matrix in self.matrices.items():
            matrix.grad = weight.grad.flatten(1)
        for part in self.parts:
            part.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            part.step()


def prodigy(model, steps):
    from prodigyopt import Prodigy

    return Prodigy(trained(model), lr=1.0)


def schedule_free(model, steps):
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(trained(model), warmup_steps=round(0.05 * steps))


def mechanic(model, steps):
    from mechanic_pytorch import mechanize

    return mechanize(torch.optim.AdamW)(trained(model), lr=1.0, weight_decay=0)


def prodigy_plus(model, steps):
    from prodigyplus import ProdigyPlusScheduleFree

    return ProdigyPlusScheduleFree(trained(model), lr=1.0)


def auto(model, steps, **options):
    return coinstep.Auto(trained(model), total_steps=steps, **options)


def hosted_auto(model, steps):
    return coinstep.Auto(trained(model))


def our_adamw(model, steps, lr, beta2, compact):
    return coinstep.AdamW(trained(model), lr, (0.9, beta2), weight_decay=0, compact=compact)


def cocob(model, steps, compact):
    return coinstep.COCOB(trained(model), compact=compact)


LOW_START = {"auto_bettor.FIRST_SHARE": 0.35 / 20}
NO_BETS = {"auto_bettor.BET": 0.0}
ABLATIONS = {
    "no whitening, only a scale for each line": Contender(auto, changes={"auto_factors.BLOCK": 1}),
    "no betting: the first step size throughout": Contender(auto, changes=NO_BETS),
    "a first step size 20 times smaller": Contender(auto, changes=LOW_START),
    "the same, and no betting": Contender(auto, changes=LOW_START | NO_BETS),
    "no warm-up or decay": Contender(hosted_auto),
    "no answer to oversized weights": Contender(
        auto, changes={"auto_bettor._oversize": lambda *_: 0.0}
    ),
    "no look-ahead": Contender(auto, changes={"auto_direction.LOOK_AHEAD": 0.0}),
    "every line taken as steady": Contender(
        auto, changes={"auto_factors.BURST_DAMPING": 0.0, "auto_factors.BURST_FLOOR": 0.0}
    ),
    "every line taken as bursty": Contender(auto, changes={"auto_factors.STEADY": math.inf}),
    "no evening of short sides": Contender(auto, changes={"auto_factors.SHORT": 0}),
    "no longer stride for tables": Contender(auto, changes={"auto_bettor.LONGEST_STRIDE": 1.0}),
}
RIVALS = ("Prodigy", "Schedule-Free", "Mechanic", "ProdigyPlusScheduleFree")
HOSTED = "Auto, host's schedule"

CONTENDERS = ABLATIONS | {
    "AdamW": Contender(adamw, warm_cosine),
    "Muon": Contender(MuonWithAdamW, warm_cosine),
    "Prodigy": Contender(prodigy, lambda steps: warm_cosine(steps, warm=0)),
    "Schedule-Free": Contender(schedule_free),
    "Mechanic": Contender(mechanic, warm_cosine),
    "ProdigyPlusScheduleFree": Contender(prodigy_plus),
    "Auto": Contender(auto),
    HOSTED: Contender(hosted_auto, warm_cosine),
    "coinstep.AdamW": Contender(our_adamw, warm_cosine),
    "COCOB": Contender(cocob),
}
