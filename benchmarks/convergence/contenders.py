"""The optimizers that race, each built as its authors advise."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

import coinstep
from coinstep.directions import Adam, Caution, Momentum, Soap
from coinstep.schedules import LinearDecay
from coinstep.step_sizes import Bettor, FirstGuess, LearnedDecay


@dataclass(frozen=True)
class Contender:
    build: Callable[..., Optimizer]
    """Takes the model, the run's steps and the setting's options."""
    schedule: Callable[[int], Callable[[int], float]] | None = None
    takes_epochs: bool = False

    def optimizer(self, model: nn.Module, steps: int, **options) -> Optimizer:
        """The optimizer, which moves along its schedule after each step."""
        optimizer = self.build(model, steps, **options)
        if self.schedule:
            scheduler = coinstep.Scheduler(optimizer, self.schedule(steps))
            optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer


def warm_cosine(steps: int, warm: float = 0.05) -> Callable[[int], float]:
    warmup = round(warm * steps)

    def multiplier(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2

    return multiplier


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def decayed(weights: list[nn.Parameter], weight_decay: float) -> list[dict]:
    """Groups in which only the matrices decay."""
    return [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]


def adamw(model, steps, lr, beta1=0.9, beta2=0.999, weight_decay=0.0):
    return torch.optim.AdamW(decayed(trained(model), weight_decay), lr, (beta1, beta2), fused=True)


def muon(model, steps, lr, beta1=0.95, weight_decay=0.0):
    """Muon on the hidden matrices and filters, and AdamW on everything else."""
    layers = [part for part in model.modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    tables = [part for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    outer = {part.weight for part in tables + layers[-1:]}
    hidden = [weight for weight in trained(model) if weight.ndim > 1 and weight not in outer]
    rest = decayed([weight for weight in trained(model) if weight not in {*hidden}], weight_decay)
    groups = [{"params": hidden}, *({**group, "orthogonalize": False} for group in rest)]
    return coinstep.Muon(groups, lr, weight_decay, beta1, adjust_lr_fn="match_rms_adamw")


def prodigy(model, steps):
    from prodigyopt import Prodigy

    return Prodigy(trained(model), lr=1.0)


def schedule_free(model, steps):
    from schedulefree import AdamWScheduleFree

    optimizer = AdamWScheduleFree(trained(model), warmup_steps=round(0.05 * steps))
    optimizer.train()
    return optimizer


def auto(model, steps, **options):
    return coinstep.Auto(trained(model), total_steps=steps, **options)


def hosted_auto(model, steps):
    return coinstep.Auto(trained(model), lr=3e-4)


class OpenEnded(coinstep.Auto):
    """Auto with no length. Trainers call `eval()` before they score the model."""

    def __init__(self, model, steps):
        super().__init__(trained(model))
        self.scoring = ExitStack()

    def eval(self):
        self.scoring.enter_context(self.averaged())

    def train(self):
        self.scoring.close()


class Accumulating(coinstep.Auto):
    """Auto, with one step for each two batches."""

    def __init__(self, model, steps, epochs=None):
        super().__init__(trained(model), math.ceil(steps / 2), epochs=epochs)
        self.batches_left, self.sums = steps, {}

    def step(self):
        # The sums are kept apart, since a GAN's second pass adds to its critic's gradients.
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                self.sums[weight] = self.sums.get(weight, 0) + weight.grad / 2
        self.batches_left -= 1
        if self.batches_left % 2 == 0:
            for weight in self.param_groups[0]["params"]:
                weight.grad = self.sums.pop(weight, None)
            super().step()


def our_adamw(model, steps, lr, beta1=0.9, beta2=0.999, weight_decay=0.0, compact=False):
    groups = decayed(trained(model), weight_decay)
    return coinstep.AdamW(groups, lr, (beta1, beta2), compact=compact)


def cocob(model, steps, compact=False):
    return coinstep.COCOB(trained(model), compact=compact)


def variant(**parts) -> Contender:
    return Contender(partial(auto, config=coinstep.AutoConfig(**parts)), takes_epochs=True)


_GUESS = FirstGuess()
_TENTH = {name: getattr(_GUESS, name) / 10 for name in ("share", "vector", "short_vector", "loose")}
FOR_LOW_STARTS = "Kesten's clock, both from a start 10 times too low"
ABLATIONS = {
    "whitening": (variant(matrices=Adam()), "autoencoder", "poisson", "gan_wide_ring"),
    "Newton–Schulz steps": (
        variant(matrices=Soap(ns_from=())),
        *("mlp", "transformer", "width_128"),
    ),
    "whitening before and after them": (
        variant(matrices=Soap(ns_power=0)),
        *("mlp", "transformer", "width_128"),
    ),
    "taking the momentum out of the factors": (
        variant(matrices=Soap(belief=0)),
        *("two_regressions", "feature_grids", "siren", "transformer"),
    ),
    "Newton–Schulz steps only on wide matrices": (
        variant(matrices=Soap(ns_from=(4, 128))),
        *("gan_ring", "rare_positives", "bag_of_words"),
    ),
    "a variance for each weight": (
        variant(matrices=Soap(factored_from=0)),
        *("unscaled", "loans", "feature_grids"),
    ),
    "shorter steps for large inputs": (
        variant(matrices=Soap(column_tolerance=None)),
        *("unscaled", "loans"),
    ),
    "Nesterov's share": (variant(momentum=Momentum(nesterov=0)), "siren", "burgers", "splats"),
    "a momentum for each tensor": (
        variant(momentum=Momentum(adaptivity=0)),
        *("burgers", "poisson", "gan_digits"),
    ),
    "the learned decay": (
        variant(decay=LearnedDecay(rate=0)),
        *("raw_pixels", "rare_positives", "ratings", "siren"),
    ),
    "noticing a game": (
        variant(caution=Caution(math.inf)),
        *("gan_wide_ring", "gan_ring", "gan_digits", "gan_grid", "few_clothes"),
    ),
    "the pull in a game": (variant(caution=Caution(pull=0)), "gan_grid", "gan_long_grid"),
    "betting": (
        variant(step_size=Bettor(stake=0)),
        *("siren", "ratings", "logistic", "gan_wide_ring"),
    ),
    FOR_LOW_STARTS: (
        variant(step_size=Bettor(kesten=0), first_guess=FirstGuess(**_TENTH)),
        *("splats", "feature_grids", "ratings"),
    ),
    "letting that clock run back": (
        variant(step_size=Bettor(kesten=1)),
        *("scaling", "variational", "gan_digits", "few_clothes"),
    ),
    "losing while gradients zigzag": (
        variant(step_size=Bettor(zigzag=0)),
        *("unscaled", "burgers", "siren"),
    ),
    "winning back while they keep their course": (
        variant(step_size=Bettor(recovery=0)),
        *("new_targets", "new_labels", "unscaled"),
    ),
    "doubting wins while gradients swell": (
        variant(step_size=Bettor(suspicion=0)),
        *("few_clothes", "gru", "raw_pixels", "burgers", "new_labels"),
    ),
    "noticing a new task": (variant(renewed_count=math.inf), "new_targets", "new_labels"),
    "a higher start in short runs": (
        variant(first_guess=FirstGuess(length_power=0)),
        *("huge_batch", "short_run"),
    ),
    "a lower start for long vectors": (
        variant(first_guess=FirstGuess(vector=_GUESS.short_vector)),
        *("transformer", "siren", "gru"),
    ),
    "a size for blank matrices": (
        variant(first_guess=FirstGuess(blank=0.001)),
        *("feature_grids", "gpt2_lora"),
    ),
    "a low start for trained weights": (
        variant(first_guess=FirstGuess(trained_width=1e9, trained_most=1, trained_vector=1)),
        *("minilm_full", "gpt2_full"),
    ),
    "the decay": (variant(curve=LinearDecay(share=1e-9)), "poisson", "lstm"),
    "the warm-up": (
        variant(curve=LinearDecay(warmup_steps=1)),
        *("clothes_unfrozen", "loans", "new_labels", "huge_batch"),
    ),
}
"""For each part: Auto without it, and the design jobs that it is there for."""
RIVALS = ("Prodigy", "Schedule-Free")
DEFAULT_ADAM = "Adam, the library's default"
HOSTED, OPEN_ENDED, LOW_START = "Auto, host's schedule", "Auto, no length", "Auto, low start"
ACCUMULATING = "Auto, accumulating"
BASELINES = {FOR_LOW_STARTS: LOW_START}
"""The ablations that are measured against something other than Auto as it ships."""

CONTENDERS = {f"without {part}": contender for part, (contender, *_) in ABLATIONS.items()} | {
    "AdamW": Contender(adamw, warm_cosine),
    DEFAULT_ADAM: Contender(adamw),
    "Muon": Contender(muon, warm_cosine),
    "Prodigy": Contender(prodigy, lambda steps: warm_cosine(steps, warm=0)),
    "Schedule-Free": Contender(schedule_free),
    "Auto": Contender(auto, takes_epochs=True),
    HOSTED: Contender(hosted_auto, warm_cosine),
    OPEN_ENDED: Contender(OpenEnded),
    ACCUMULATING: Contender(Accumulating, takes_epochs=True),
    LOW_START: variant(first_guess=FirstGuess(**_TENTH)),
    "coinstep.AdamW": Contender(our_adamw, warm_cosine),
    "COCOB": Contender(cocob),
}
