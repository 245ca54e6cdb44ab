"""One run as a piece of work that any process can do."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

import cloudpickle
import torch

from ..cache.evidence import Evidence, watching_files
from ..errors import located, one_line
from ..origins import belongs_to_the_job, pickled_by_value, users_modules
from ..task import Run, Task, train
from ..task.seeds import FIRST_RUN_SEED, seeded
from ..task.training import batch_and_steps
from .contenders import Contender
from .pruning import Incumbent

Outcome = tuple[Run, Evidence]


@dataclass(frozen=True)
class Trial:
    contender: int
    rate: float | None
    seed: int
    incumbent: Incumbent | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Experiment:
    """What all the trials of a race share."""

    task: Task
    contenders: list[Contender]
    higher_is_better: dict[str, bool] = field(default_factory=dict)

    def size_and_steps(self, contender: Contender) -> tuple[int, int]:
        size, steps = batch_and_steps(self.task, contender.batch_size)
        return size, contender.steps or steps

    def run(self, trial: Trial, device: str) -> Outcome:
        """Train. What the run raises or warns of goes into its result."""
        contender = self.contenders[trial.contender]
        _, steps = self.size_and_steps(contender)
        # Like the generators, the warning filters belong to the process: `seeded` takes the turn.
        with (
            seeded(trial.seed),
            warnings.catch_warnings(record=True) as caught,
            watching_files() as evidence,
        ):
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
                    higher_is_better=self.higher_is_better,
                    give_up=trial.incumbent.outruns if trial.incumbent else None,
                )
            except (Exception, SystemExit) as error:
                return Run(status="failed", message=located(error)), {}
        for warning in caught:
            if not run.message and issubclass(warning.category, UserWarning | RuntimeWarning):
                run.message = one_line(warning.message)  # type: ignore[arg-type]
        return run, evidence

    def pack(self) -> bytes:
        """A pickle, with the settings of torch that a job's script may have changed.

        The job's own code travels whole. Another machine can't import it, and a new import
        here would miss what the script has set in it.
        """
        content = self, torch.get_default_dtype(), torch.get_float32_matmul_precision()
        with pickled_by_value(filter(belongs_to_the_job, users_modules())):
            return cloudpickle.dumps(content)


def unpack(packed: bytes) -> Experiment:
    experiment, dtype, precision = cloudpickle.loads(packed)
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    return experiment
