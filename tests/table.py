"""Every optimizer, with options under which it learns. A new optimizer is one more row."""

from dataclasses import dataclass, field

import pytest

import coinstep


@dataclass(frozen=True)
class Row:
    name: str
    cls: type
    options: dict = field(default_factory=dict)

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


def over(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)
