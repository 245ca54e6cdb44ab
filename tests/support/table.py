"""Every optimizer, with options under which it learns. A new optimizer is one more row."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import coinstep

sys.path.append(str(Path(__file__).parents[2] / "examples"))
from extending import direction, elementwise_optimizer, step_size_rule


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    cls: type
    options: dict = field(default_factory=dict)
    example: str = ""

    def __call__(self, params, **options):
        return self.cls(params, **{**self.options, **options})

    @property
    def free(self):
        return not self.cls.needs_learning_rate

    @property
    def lr(self):
        return self.options.get("lr", 1.0)


TABLE = [
    Row("Auto", coinstep.Auto),
    Row("COCOB", coinstep.COCOB),
    Row("KT", coinstep.KT, {"w": 1.0}),
    Row("Prodigy", coinstep.Prodigy),
    Row("ScheduleFreeAdamW", coinstep.ScheduleFreeAdamW, {"lr": 0.05}),
    Row("SGD", coinstep.SGD, {"lr": 0.05, "momentum": 0.9}),
    Row("Adagrad", coinstep.Adagrad, {"lr": 0.1}),
    Row("RMSprop", coinstep.RMSprop, {"lr": 0.01}),
    Row("Adam", coinstep.Adam, {"lr": 0.02}),
    Row("AdamW", coinstep.AdamW, {"lr": 0.02, "weight_decay": 0.0}),
    Row("Muon", coinstep.Muon, {"lr": 0.02, "weight_decay": 0.0}),
]
FREE = [row for row in TABLE if row.free]

EXAMPLES = [
    Row("Lion", elementwise_optimizer.Lion, {"lr": 0.02}, "elementwise_optimizer"),
    Row("Auto", coinstep.Auto, {"config": direction.CONFIG}, "direction"),
    Row("Auto", coinstep.Auto, {"config": step_size_rule.CONFIG}, "step_size_rule"),
]
"""The manual's examples of extending coinstep, which go through the contract too."""
CONTRACT = TABLE + EXAMPLES
FREE_CONTRACT = [row for row in CONTRACT if row.free]


def over(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.example or row.name)
