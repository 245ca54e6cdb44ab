"""A callback for Hugging Face's Trainer, and the trainers that are built on it."""

from __future__ import annotations

from typing import Any

from transformers import Trainer, TrainerCallback

from .watch import Watch


class StepSizeCallback(TrainerCallback):
    """Logs the real step size, and validates and saves the averaged weights of an open-ended run.

    Use it as ``trainer.add_callback(StepSizeCallback(trainer))``. It needs the trainer in order to
    get ahead of the loggers. A checkpoint still resumes exactly, since the optimizer's state holds
    the weights that train.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._handler = trainer.callback_handler

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        # The first callback decides when to log, evaluate and save.
        first, *rest = (each for each in self._handler.callbacks if each is not self)
        self._handler.callbacks = [first, self, *rest]

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        Watch(given["optimizer"]).train_on()

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_evaluate or control.should_save or control.should_training_stop:
            Watch(given["optimizer"]).hold_average()

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        watch = Watch(given["optimizer"])
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            watch.hold_average()
        watch.end()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if "learning_rate" in given["logs"]:
            sizes = Watch(given["optimizer"]).step_sizes()
            given["logs"].update(sizes)
            state.log_history[-1].update(sizes)
