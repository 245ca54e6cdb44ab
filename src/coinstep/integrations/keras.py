"""COCOB and the schedules for Keras 3, on its TensorFlow, JAX and torch back ends.

Import `coinstep.keras` before `keras.saving.load_model`, so that Keras knows these classes.
"""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

try:
    import keras
except ModuleNotFoundError as error:
    if error.name == "keras":
        error.msg = "coinstep.keras needs Keras 3: pip install 'coinstep[keras]'"
    raise
import numpy as np
import torch
from keras import ops

from .._base import guard
from .._base.options import NON_NEGATIVE, POSITIVE, optional
from .._engine import TINY
from ..optimizers.cocob import STATE, cocob
from ..schedules import CosineDecay
from ..step_sizes.first_guess import FirstGuess, weight_stats

__all__ = ["COCOB", "Schedule"]

_CONFIG_VERSION = 2
# Saved models hold these numbers in this order, and then each variable's initial wealth.
# Version 1 has only the first five.
_SCALARS = (
    *("peak", "recent", "taken", "skipped", "reach"),
    *("skipped_in_a_row", "spikes", "boost", "peak_lr"),
)
# Keras computes in float32, and JAX and Apple's GPUs have nothing wider.
_FLOAT32_ROUNDING = 1e-6


@keras.saving.register_keras_serializable(package="coinstep")
class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A `CosineDecay` as the `learning_rate` of any Keras optimizer.

    Args:
        curve: the curve, over the steps that Keras counts, which are batches.
        peak: the rate at the curve's peak.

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
        learning_rate: a number or a schedule. Only its ratios over time count.
        alpha: holds the bets down for about this many steps. The first move is `wealth / alpha`.
        eps: the least that a weight's largest gradient is taken to be.
        weight_decay: adds this multiple of the weight to its gradient.
        wealth: each weight's initial wealth. By default 1, and less for variables that are trained.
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
        *,
        wealth: float | None = None,
        **kwargs: Any,
    ) -> None:
        optional(POSITIVE)("wealth", wealth)
        NON_NEGATIVE("alpha", alpha)
        NON_NEGATIVE("eps", eps)
        optional(NON_NEGATIVE)("weight_decay", weight_decay)
        if not callable(learning_rate):
            NON_NEGATIVE("learning_rate", learning_rate)
            learning_rate = float(learning_rate)
        super().__init__(learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)
        self.alpha, self.eps, self.wealth = float(alpha), float(eps), wealth

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a gradient that was not finite."""
        return int(self._read_scalars().skipped) if self.built else 0

    def build(self, variables: list[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        numbers = [guard.START.get(name, 0.0) for name in _SCALARS]
        start = np.array([*numbers, *self._initial_wealths(variables)], "float32")
        self._scalars = self.add_variable(
            start.shape,
            initializer=lambda shape, dtype: ops.convert_to_tensor(start),
            dtype="float32",
            aggregation="only_first_replica",
            name="scalars",
        )
        self._games = [[self._add_state(v, name) for name in STATE] for v in variables]

    def load_own_variables(self, store: Any) -> None:
        store = {key: store[key] for key in store.keys()}  # noqa: SIM118  (it is no dict)
        for place, variable in enumerate(self.variables if self.built else ()):
            if variable is self._scalars and np.shape(store.get(str(place))) == (5,):
                # Version 1 took the rate's peak and every initial wealth as 1.
                added = [0.0, 0.0, *[1.0] * (variable.shape[0] - 7)]
                store[str(place)] = np.append(store[str(place)], added)
        super().load_own_variables(store)

    def _initial_wealths(self, variables: list[Any]) -> list[float]:
        if self.wealth:
            return [self.wealth] * len(variables)
        with _eagerly():
            arrays = [ops.convert_to_numpy(ops.cast(v, "float32")) for v in variables]
        # Keras keeps the outputs in the last dimension, and torch in the first.
        tensors = [torch.tensor(np.moveaxis(a, -1, 0) if a.ndim else a) for a in arrays]
        looks = [weight_stats(tensor, {"stacked": False}) for tensor in tensors]
        return [float(discount) for discount in FirstGuess().discounts(looks)]

    def _add_state(self, variable: Any, name: str) -> Any:
        if keras.backend.standardize_dtype(variable.dtype) in ("float32", "float64"):
            return self.add_variable_from_reference(variable, name)
        # Sums of gradients stop growing in 16 bits.
        return self.add_variable(variable.shape, dtype="float32")

    def _read_scalars(self) -> SimpleNamespace:
        numbers = ops.unstack(ops.convert_to_tensor(self._scalars)[: len(_SCALARS)])
        return SimpleNamespace(**dict(zip(_SCALARS, numbers, strict=True)))

    def _apply_weight_decay(self, variables: list[Any]) -> None:
        """The rule does the decay. Keras's own would scale it by a rate, and here that is 1."""

    def _backend_update_step(self, grads: list[Any], variables: list[Any], rate: Any) -> None:
        """Judge the whole gradient, and pass the outcome to `update_step` in the rate's place."""
        grads, shared = [_dense(grad) for grad in grads], self._read_scalars()
        rate = ops.convert_to_tensor(rate)
        norm = ops.sqrt(sum(ops.sum(ops.square(ops.cast(grad, "float32"))) for grad in grads))
        shared.reach = ops.maximum(shared.reach, ops.where(shared.peak > 0, 0.0, _reach(variables)))
        guard.judge(
            ops,
            shared,
            squared_norm=ops.where(rate > 0, _over_replicas(norm) ** 2, 0.0),
            highest_lr=ops.maximum(rate, getattr(self._learning_rate, "peak", 0.0)),
        )
        numbers = ops.stack([getattr(shared, name) for name in _SCALARS])
        wealths = ops.convert_to_tensor(self._scalars)[len(_SCALARS) :]
        self._scalars.assign(ops.concatenate([numbers, wealths]))
        # A compiled step can't raise. A lasting NaN gets through, and shows in the loss.
        moving = (shared.accepted > 0) | (shared.skipped_in_a_row >= guard.PATIENCE)
        rate = ops.where(moving, rate / (shared.peak_lr + TINY), 0.0)
        step = ops.stack([rate, shared.gain, shared.eps_scale])
        super()._backend_update_step(grads, variables, step)

    def update_step(self, gradient: Any, variable: Any, step: Any) -> None:
        game = self._games[index := self._get_variable_index(variable)]
        targets = dict(zip(("weight", *STATE), (variable, *game), strict=True))
        dtype, scalars = game[0].dtype, ops.convert_to_tensor(self._scalars)
        rate, gain, eps_scale = ops.unstack(ops.cast(step, dtype))
        old = {name: ops.cast(target, dtype) for name, target in targets.items()}
        wealth = ops.cast(scalars[len(_SCALARS) + index], dtype)
        x = SimpleNamespace(grad=ops.cast(gradient, dtype), initial_wealth=wealth, **old)
        decays = self.weight_decay and self._use_weight_decay(variable)
        cocob(
            ops,
            x,
            lr=rate,
            alpha=self.alpha,
            peak_lr=1.0,
            eps=self.eps,
            eps_scale=eps_scale,
            weight_decay=self.weight_decay if decays else None,
            gain=gain,
            reach=ops.cast(scalars[_SCALARS.index("reach")], dtype),
        )
        for name, target in targets.items():
            self.assign(target, ops.where(rate > 0, getattr(x, name), old[name]))

    def get_config(self) -> dict[str, Any]:
        own = {"alpha": self.alpha, "eps": self.eps, "wealth": self.wealth}
        return super().get_config() | own | {"version": _CONFIG_VERSION}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "COCOB":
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


def _eagerly() -> AbstractContextManager[Any]:
    """TensorFlow builds an optimizer while it traces the step, when variables have no values."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.init_scope()
    return nullcontext()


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
