"""The optimizers, their peers and the model shapes that the step benchmarks share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import parameterfree
import prodigyopt
import schedulefree
import torch

import coinstep

Shapes = list[tuple[int, ...]]


def transformer(layers: int, width: int, vocabulary: int = 0) -> Shapes:
    block = []
    for rows, columns in (3, 1), (1, 1), (4, 1), (1, 4):
        block += [(rows * width, columns * width), (rows * width,)]
    return [(vocabulary, width)] * bool(vocabulary) + (block + [(width,)] * 4) * layers


def convnet(blocks: int, channels: int) -> Shapes:
    return [(channels, channels, 3, 3), (channels,), (channels,)] * blocks


SHAPES: dict[str, Shapes] = {
    "tiny": [(128, 784), (128,), (10, 128), (10,)],
    "many": transformer(16, 80),
    "medium": transformer(6, 256),
    "large": transformer(12, 512, 8192),
    "convnet": convnet(40, 24),
    "billion": transformer(20, 2048),
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Case:
    ours: Callable
    peers: dict[str, Callable]
    traffic: tuple[int, int, int] | None
    """How often a step must read or write each weight, its gradient and its state."""
    matrices_only: bool = False


def drop_in(name: str, state: int, *, fused: bool = True, **options: float) -> Case:
    peer = partial(getattr(torch.optim, name), **options)
    forms = {"torch default": peer, "torch foreach": partial(peer, foreach=True)}
    forms |= {"torch fused": partial(peer, fused=True)} if fused else {}
    return Case(partial(getattr(coinstep, name), **options), forms, (2, 1, 2 * state))


def schedule_free(params: list, **options: bool) -> torch.optim.Optimizer:
    optimizer = schedulefree.AdamWScheduleFree(params, **options)
    optimizer.train()
    return optimizer


ADAMW = drop_in("AdamW", 2)
CASES = {
    # The guard reads the gradient once before the update does.
    "COCOB": Case(coinstep.COCOB, {"parameterfree": parameterfree.COCOB}, (2, 2, 8)),
    "KT": Case(coinstep.KT, {"parameterfree": parameterfree.KT}, (3, 2, 3)),
    "Prodigy": Case(coinstep.Prodigy, {"prodigyopt": prodigyopt.Prodigy}, (3, 2, 8)),
    "ScheduleFreeAdamW": Case(
        coinstep.ScheduleFreeAdamW,
        {"schedulefree": schedule_free, "schedulefree loop": partial(schedule_free, foreach=False)},
        (2, 1, 4),
    ),
    "SGD": drop_in("SGD", 1, momentum=0.9),
    "Adagrad": drop_in("Adagrad", 1),
    "RMSprop": drop_in("RMSprop", 1, fused=False),
    "Adam": drop_in("Adam", 2),
    "AdamW": ADAMW,
    "AdamW-compact": Case(partial(coinstep.AdamW, compact=True), ADAMW.peers, ADAMW.traffic),
    "Muon": Case(coinstep.Muon, {"torch": torch.optim.Muon}, None, matrices_only=True),
}
