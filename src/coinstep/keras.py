"""COCOB and the schedules for Keras 3, on its TensorFlow, JAX and torch back ends.

Import this module before `keras.saving.load_model`, so that Keras knows these classes.
"""

import dataclasses
import math
import warnings
from numbers import Real
from types import SimpleNamespace
from typing import Any

try:
    import keras
except ModuleNotFoundError as error:
    if error.name == "keras":
        error.msg = "coinstep.keras needs Keras 3: pip install 'coinstep[keras]'"
    raise
from keras import ops

from ._base import guard
from ._base.free import SUSPICIOUS_LR
from ._base.options import NON_NEGATIVE, optional
from ._engine import TINY
from .optimizers.cocob import STATE, cocob
from .schedules import CosineDecay

__all__ = ["COCOB", "Schedule"]

_CONFIG_VERSION = 1
# Saved models hold these numbers in this order.
_LEDGER = ("peak", "recent", "taken", "skipped", "reach")
# Keras computes in float32, and JAX and Apple's GPUs have nothing wider.
_FLOAT32_ROUNDING = 1e-6


@keras.saving.register_keras_serializable(package="coinstep")
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A `CosineDecay` as the `learning_rate` of any Keras optimizer.

    Args:
        curve: the curve, over the steps that Keras counts, which are batches.
        peak: the rate at the curve's peak. Leave it at 1 for `COCOB`.

    Example:
        >>> schedule = Schedule(CosineDecay(100), peak=0.01)
        >>> optimizer = keras.optimizers.Adam(schedule)
        >>> round(float(schedule(50)), 6)
        0.005
    """

    def __init__(self, curve: CosineDecay, peak: float = 1.0) -> None:
        if not isinstance(curve, CosineDecay):
            raise TypeError(f"curve must be a coinstep.CosineDecay, got {curve!r}")
        NON_NEGATIVE("peak", peak)
        self.curve, self.peak = curve, float(peak)

    def __call__(self, step: Any) -> Any:
        step = ops.cast(ops.convert_to_tensor(step), "float32")
        return self.peak * self.curve._evaluate(ops, step, _FLOAT32_ROUNDING)

    def get_config(self) -> dict[str, Any]:
        curve = dataclasses.asdict(self.curve)
        return {"version": _CONFIG_VERSION, "curve": curve, "peak": self.peak}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Schedule":
        config = _readable(config)
        return cls(CosineDecay(**config["curve"]), config["peak"])


@keras.saving.register_keras_serializable(package="coinstep")
class COCOB(keras.optimizers.Optimizer):
    """`coinstep.COCOB` for Keras: the same rule, and the same guard against bad batches.

    Args:
        learning_rate: a multiplier on the moves, or a `Schedule`. It is not a rate to tune.
        alpha: holds the bets down for about this many steps. The first move is 1 / `alpha`.
        eps: the least that a weight's largest gradient is taken to be.
        weight_decay: adds this multiple of the weight to its gradient.
        **kwargs: the options of every Keras optimizer, such as `clipnorm` and `use_ema`.

    Example:
        >>> weight = keras.Variable([1.0])
        >>> optimizer = COCOB()
        >>> for _ in range(10):
        ...     optimizer.apply([ops.array([0.1])], [weight])
        >>> round(float(weight.numpy()[0]), 4)
        0.8453
    """

    def __init__(
        self,
        learning_rate: Any = 1.0,
        alpha: float = 100.0,
        eps: float = 1e-8,
        weight_decay: float | None = None,
        **kwargs: Any,
    ) -> None:
        NON_NEGATIVE("alpha", alpha)
        NON_NEGATIVE("eps", eps)
        optional(NON_NEGATIVE)("weight_decay", weight_decay)
        if not callable(learning_rate):
            NON_NEGATIVE("learning_rate", learning_rate)
            learning_rate = float(learning_rate)
        peak = getattr(learning_rate, "peak", learning_rate)
        if isinstance(peak, Real) and 0 < float(peak) < SUSPICIOUS_LR:
            warnings.warn(
                f"COCOB finds its own step size, and a learning_rate of {peak:g} only multiplies "
                "it, so training will be slow. Leave it at 1",
                stacklevel=2,
            )
        super().__init__(learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)
        self.alpha, self.eps = float(alpha), float(eps)

    @property
    def skipped_steps(self) -> int:
        """How many steps were voided for a gradient that was not finite or far too large."""
        return int(self._read_ledger().skipped) if self.built else 0

    def build(self, variables: list[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self._ledger = self.add_variable(
            (len(_LEDGER),), dtype="float32", aggregation="only_first_replica", name="ledger"
        )
        self._games = [[self._add_state(v, name) for name in STATE] for v in variables]

    def _add_state(self, variable: Any, name: str) -> Any:
        if keras.backend.standardize_dtype(variable.dtype) in ("float32", "float64"):
            return self.add_variable_from_reference(variable, name)
        # Sums of gradients stop growing in 16 bits.
        return self.add_variable(variable.shape, dtype="float32")

    def _read_ledger(self) -> SimpleNamespace:
        numbers = ops.unstack(ops.convert_to_tensor(self._ledger))
        return SimpleNamespace(**dict(zip(_LEDGER, numbers, strict=True)))

    def _apply_weight_decay(self, variables: list[Any]) -> None:
        """The rule does the decay. Keras's own would scale it by a rate, and here that is 1."""

    def _backend_update_step(self, grads: list[Any], variables: list[Any], rate: Any) -> None:
        """Judge the whole gradient, and pass a rate of 0 to `update_step` if the step is void."""
        grads, shared = [_dense(grad) for grad in grads], self._read_ledger()
        rate = ops.convert_to_tensor(rate)
        norm = ops.sqrt(sum(ops.sum(ops.square(ops.cast(grad, "float32"))) for grad in grads))
        shared.reach = ops.maximum(shared.reach, ops.where(shared.peak > 0, 0.0, _reach(variables)))
        norm = ops.where(rate > 0, _over_replicas(norm), 0.0)
        false_start = guard.is_false_start(shared, norm)
        sound = guard.screen(ops, shared, ops.where(false_start, math.inf, norm))
        for name in ("peak", "recent", "taken"):
            setattr(shared, name, ops.where(false_start, 0.0, getattr(shared, name)))
        self._ledger.assign(ops.stack([getattr(shared, name) for name in _LEDGER]))
        super()._backend_update_step(grads, variables, ops.where(sound, rate, 0.0))

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        game = self._games[self._get_variable_index(variable)]
        targets = dict(zip(("weight", *STATE), (variable, *game), strict=True))
        dtype, shared = game[0].dtype, self._read_ledger()
        old = {name: ops.cast(target, dtype) for name, target in targets.items()}
        x = SimpleNamespace(grad=ops.cast(gradient, dtype), **old)
        decays = self.weight_decay and self._use_weight_decay(variable)
        cocob(
            ops,
            x,
            lr=ops.cast(learning_rate, dtype),
            alpha=self.alpha,
            eps=ops.cast(self.eps * guard.eps_scale(ops, shared.peak) + TINY, dtype),
            weight_decay=self.weight_decay if decays else None,
            reach=ops.cast(shared.reach, dtype),
        )
        # After a false start no step counts as taken, and the games begin again.
        old |= {name: ops.where(shared.taken > 0, old[name], 0.0) for name in STATE}
        for name, target in targets.items():
            self.assign(target, ops.where(learning_rate > 0, getattr(x, name), old[name]))

    def get_config(self) -> dict[str, Any]:
        own = {"version": _CONFIG_VERSION, "alpha": self.alpha, "eps": self.eps}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "COCOB":
        # A saved rate may have been lowered by a callback, which is no cause for a warning.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "COCOB finds its own step size")
            return super().from_config(_readable(config), custom_objects)


def _readable(config: dict[str, Any]) -> dict[str, Any]:
    """The config without its version, which must be one that this release knows."""
    config = dict(config)
    if (version := config.pop("version", _CONFIG_VERSION)) > _CONFIG_VERSION:
        raise ValueError(
            f"the saved config has version {version}, and this coinstep reads up to version "
            f"{_CONFIG_VERSION}: upgrade coinstep"
        )
    return config


def _reach(variables: list[Any]) -> Any:
    """The largest starting weight, or 1 if that is more."""
    return ops.max(
        ops.stack([ops.max(ops.abs(ops.cast(v, "float32")), initial=1) for v in variables])
    )


def _dense(gradient: Any) -> Any:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        # Keras leaves an embedding's IndexedSlices as they are.
        if isinstance(gradient, tf.IndexedSlices):
            return tf.convert_to_tensor(gradient)
    return ops.convert_to_tensor(gradient, sparse=False)


def _over_replicas(norm: Any) -> Any:
    """Under tf.distribute each replica has its own gradient so far, and all must judge alike."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if context := tf.distribute.get_replica_context():
            return context.all_reduce("sum", norm)
    return norm
