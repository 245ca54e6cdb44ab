"""One run as a piece of work that any process can do."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import cloudpickle
import torch

from .contenders import Contender
from .errors import located, one_line
from .origins import belongs_to_the_job
from .seeds import FIRST_RUN_SEED, seeded
from .task import Task
from .training import Run, batch_and_steps, train


@dataclass(frozen=True)
class Trial:
    contender: int
    rate: float | None
    seed: int


@dataclass(frozen=True)
class Course:
    """What all the trials of a race share."""

    task: Task
    contenders: list[Contender]

    def size_and_steps(self, contender: Contender) -> tuple[int, int]:
        size, steps = batch_and_steps(self.task, contender.batch_size)
        return size, contender.steps or steps

    def run(self, trial: Trial, device: str) -> Run:
        """Train. What the run raises or warns of goes into its result."""
        contender = self.contenders[trial.contender]
        _, steps = self.size_and_steps(contender)
        # Like the generators, the warning filters belong to the process: `seeded` takes the turn.
        with seeded(trial.seed), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            try:
                run = train(
                    self.task,
                    lambda weights: contender.optimizer(
                        weights, **contender.arguments(trial.rate, steps)
                    ),
                    contender.curve(steps),
                    FIRST_RUN_SEED + trial.seed,
                    batch_size=contender.batch_size,
                    steps=steps,
                    device=device,
                )
            except (Exception, SystemExit) as error:
                return Run(status="failed", message=located(error))
        for warning in caught:
            if not run.message and issubclass(warning.category, UserWarning | RuntimeWarning):
                run.message = one_line(warning.message)  # type: ignore[arg-type]
        return run

    def pack(self, modules: Iterable[str]) -> bytes:
        """Pickle the course, with the settings of torch that a job's script may have changed.

        The job's own code travels whole. Another machine can't import it, and a new import
        here would miss what the script has set in it.
        """
        content = self, torch.get_default_dtype(), torch.get_float32_matmul_precision()
        names = (
            set(filter(belongs_to_the_job, modules)) - cloudpickle.list_registry_pickle_by_value()
        )
        for name in names:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            return cloudpickle.dumps(content)
        finally:
            for name in names:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def unpack(packed: bytes) -> Course:
    course, dtype, precision = cloudpickle.loads(packed)
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    return course
