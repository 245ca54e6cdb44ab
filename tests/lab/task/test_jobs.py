"""Jobs as people write them."""

from pathlib import Path

import lightning
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError

from coinstep.lab import LabError, Report, Task, train

ONE_RUN = "-c", "torch.optim.SGD(lr=0.1)", "--seeds", 1, "--jobs", 1


def sgd(weights):
    return torch.optim.SGD(weights, lr=0.1)


@pytest.mark.parametrize("parse", ["parse_args()", "parse_known_args()[0]"])
@pytest.mark.parametrize(("own", "steps"), [((), 7), (("--", "--output_dim", 9), 9)])
def test_a_job_sees_its_own_arguments_and_none_of_ours(parse, own, steps, command, write, job):
    parser = f"""
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--output_dim", type=int, default=7)
task = Task(lambda: parser.{parse} and model(), (x, y), nn.MSELoss(),
            steps=parser.{parse}.output_dim)
"""
    write("job.py", job + parser)
    assert command("compare", "job.py", "--out", "here", *ONE_RUN, *own)[0] == 0
    assert Report.load("here").steps == steps


@pytest.mark.parametrize("when", ["{}", "task = Task(lambda: {} or model(), (x, y), nn.MSELoss())"])
def test_a_job_that_changes_directory_does_not_move_the_results(
    when, command, write, job, tmp_path
):
    write("deep/job.py", job + "\nimport os\n" + when.format("os.chdir(os.path.dirname(__file__))"))
    assert command("compare", "deep/job.py", "--out", "here", "--steps", 5, *ONE_RUN)[0] == 0
    assert [path.parent for path in tmp_path.rglob("results.json")] == [tmp_path / "here"]


@pytest.mark.parametrize(("package", "marked"), [("marked", True), ("unmarked", False)])
def test_a_file_in_a_package_may_use_relative_imports(package, marked, command, write, job):
    for folder in (package, f"{package}/jobs") if marked else ():
        write(f"src/{folder}/__init__.py", "")
    write(f"src/{package}/sizes.py", "STEPS = 4")
    write(f"src/{package}/jobs/more.py", "MORE = 2")
    imports = "from ..sizes import STEPS\nfrom . import more\n"
    write(f"src/{package}/jobs/job.py", imports + job.replace("=10)", "=STEPS + more.MORE)"))
    assert command("compare", f"src/{package}/jobs/job.py", *ONE_RUN)[0] == 0
    assert Report.load("coinstep-results").steps == 6


class Named(nn.Linear):
    def forward(self, features):
        return super().forward(features)


class TakesTheBatch(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["features"])


@pytest.mark.parametrize(
    ("model", "keys", "target"),
    [
        (Named, ["features", "price"], None),
        (nn.Linear, ["features", "y"], None),
        (nn.Linear, ["features", "price"], "price"),
        (TakesTheBatch, ["features", "price", "id"], "price"),
    ],
)
def test_a_dict_batch_may_call_its_target_anything(model, keys, target, points):
    data = dict(zip(keys, (*points, torch.arange(120)), strict=False))
    task = Task(lambda: model(3, 1), data, mse_loss, steps=9, target=target)
    plain = Task(lambda: nn.Linear(3, 1), points, mse_loss, steps=9)
    assert train(task, sgd).loss == train(plain, sgd).loss


@pytest.mark.parametrize(("target", "words"), [(None, "which of"), ("prize", "did you mean price")])
def test_a_target_that_is_in_doubt_is_asked_for(target, words, points):
    data = dict(zip(("features", "price"), points, strict=True))
    with pytest.raises(LabError, match=words):
        train(Task(lambda: nn.Linear(3, 1), data, mse_loss, target=target), sgd)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.error = nn.Linear(3, 1), MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := mse_loss(self.layer(batch[0]), batch[1]), prog_bar=True)
        return {"loss": loss}

    def validation_step(self, batch):
        self.error(output := self.layer(batch[0]), batch[1])
        self.log_dict({"val_loss": mse_loss(output, batch[1]), "val_error": self.error})

    def configure_optimizers(self):
        return sgd(self.parameters())


class Data(lightning.LightningDataModule):
    def setup(self, stage):
        x = torch.randn(120, 3, generator=torch.Generator().manual_seed(0))
        self.examples = TensorDataset(x, x.sum(1, keepdim=True).tanh())

    def train_dataloader(self):
        return DataLoader(self.examples, 12)

    def val_dataloader(self):
        return DataLoader(self.examples, 50)


def test_a_lightning_module_scores_as_it_does_in_lightnings_trainer():
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=10, accelerator="cpu", **quiet)
    task = Task(model := Module(), Data(), steps=10)
    run = train(task, sgd)
    trainer.fit(model, Data())
    expected = {name: value.item() for name, value in trainer.callback_metrics.items()}
    assert run.loss == pytest.approx(expected["val_loss"])
    assert run.metrics == {"val_error": pytest.approx(expected["val_error"])}


def test_a_lightning_module_with_its_own_loaders_is_a_whole_job(command, write):
    source = Path(__file__).read_text("utf-8").partition("def test_a_lightning_module_scores")[0]
    own = "class Job(Module):\n    setup, train_dataloader = Data.setup, Data.train_dataloader"
    write("job.py", source + own)
    arguments = "--steps", 5, "--rank-by", "val_error:min", *ONE_RUN
    status, output, _ = command("compare", "job.py:Job", *arguments)
    assert (status, "held-out val_error" in output) == (0, True)
