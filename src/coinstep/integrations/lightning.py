"""A callback for Lightning."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, Trainer

from .watch import Watch


class StepSizeCallback(Callback):
    """Logs the real step size, and validates and saves the averaged weights of an open-ended run.

    Use it as ``Trainer(callbacks=[StepSizeCallback()])``. A checkpoint still resumes exactly, since
    the optimizer's state holds the weights that train.
    """

    _step = 0

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        for watch in map(Watch, trainer.optimizers):
            watch.train_on()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, every = trainer.global_step, getattr(trainer, "log_every_n_steps", 0)
        if trainer.loggers and every and step // every != self._step // every:
            for number, watch in enumerate(map(Watch, trainer.optimizers)):
                prefix = f"optimizer_{number}/" if number else ""
                sizes = {prefix + name: size for name, size in watch.step_sizes().items()}
                for logger in trainer.loggers:
                    logger.log_metrics(sizes, step=step - 1)
        self._step = step
        # Checkpoint callbacks run last, and one that goes by steps or by time saves here.
        if any(_may_save(each, step) for each in trainer.checkpoint_callbacks):
            self._hold_average(trainer)

    def _hold_average(self, trainer: Trainer) -> None:
        # Outside `fit`, the model may have been loaded from any checkpoint.
        for watch in map(Watch, trainer.optimizers if trainer.state.fn == "fit" else ()):
            watch.hold_average()

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        self._hold_average(trainer)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self._hold_average(trainer)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        for watch in map(Watch, trainer.optimizers):
            watch.hold_average()
            watch.end()


def _may_save(checkpoint: Any, step: int) -> bool:
    every = getattr(checkpoint, "_every_n_train_steps", 1)
    return bool(getattr(checkpoint, "_train_time_interval", None) or (every and step % every == 0))
