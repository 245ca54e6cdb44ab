"""The built-in race: a small network on MNIST, and the classic optimizers against coin betting."""

from typing import Any

from torch import Tensor, nn

from ..race import Contender
from ..task import Metric, Task
from .mnist import Digits

BATCH_SIZE = 50
# Two passes over the embedded digits. Each of single-sample descent's runs takes this many steps.
LEAST_EXAMPLES = 10_000

CLASSICS: dict[str, tuple[str, dict[str, Any]]] = {
    "COCOB": ("COCOB", {}),
    "full-batch GD": ("SGD", {"batch_size": "full"}),
    "single-sample SGD": ("SGD", {"batch_size": 1}),
    "mini-batch SGD": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "Adagrad": ("Adagrad", {}),
    "RMSprop": ("RMSprop", {}),
    "Adam": ("Adam", {}),
}


def mnist_task(training: Digits, held_out: Digits) -> Task:
    return Task(
        model=_network,
        data=(training[0].flatten(1), training[1]),
        loss=nn.functional.cross_entropy,
        validation=(held_out[0].flatten(1), held_out[1]),
        steps=max(LEAST_EXAMPLES, len(training[0])) // BATCH_SIZE,
        batch_size=BATCH_SIZE,
        name=f"MNIST, {len(training[0]):,} digits",
        metrics={"error": Metric(error_rate, higher_is_better=False)},
    )


def mnist_contenders() -> list[Contender]:
    """Auto, and each classic with a constant rate and with cosine decay."""
    contenders = [Contender("Auto")]
    for name, (optimizer, options) in CLASSICS.items():
        contenders.append(Contender(optimizer, name=name, schedule="constant", **options))
        contenders.append(Contender(optimizer, name=f"{name} + cosine", **options))
    return contenders


def error_rate(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) != labels).float().mean()


def _network() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
