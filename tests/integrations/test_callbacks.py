"""The callbacks, in the real Trainer and the real Lightning."""

import csv

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file
from small_job import BATCHES, HALF, assert_same_weights, loss_of, network
from table import Row
from test_hugging_face import STEPS, trainer_for
from test_hugging_face import loss_of as language_loss
from transformers import TrainerCallback

import coinstep
from coinstep.integrations import lightning as for_lightning
from coinstep.integrations import transformers as for_trainer
from coinstep.integrations import unwrap

AUTO, SCHEDULE_FREE = Row("Auto", coinstep.Auto), Row("", coinstep.AdamWScheduleFree, {"lr": 0.02})
both = pytest.mark.parametrize("row", [AUTO, SCHEDULE_FREE], ids=lambda row: row.cls.__name__)


def take_average(optimizer):
    (optimizer.hold_average if isinstance(optimizer, coinstep.Auto) else optimizer.eval)()


class Logger(TrainerCallback):
    """Stands where TensorBoard's callback does, ahead of the user's own."""

    def __init__(self):
        self.rows, self.sizes = [], []

    def on_log(self, args, state, control, logs, optimizer, **given):
        if "loss" in logs:
            self.rows.append(dict(logs))
            self.sizes.append(unwrap(optimizer).step_sizes())


def watched(row, folder, **options):
    trainer = trainer_for(row, "class", False, folder, **options)
    trainer.add_callback(for_trainer.StepSizeCallback(trainer))
    return trainer


def test_trainers_loggers_get_the_step_size(tmp_path):
    trainer = watched(AUTO, tmp_path, logging_steps=4)
    trainer.callback_handler.callbacks.insert(1, logger := Logger())
    trainer.train()
    assert [[row["step_size"], row["step_size_1"]] for row in logger.rows] == logger.sizes
    assert 0 < logger.rows[0]["step_size"] < 0.1 * logger.rows[0]["learning_rate"]
    kept = [row["step_size"] for row in trainer.state.log_history if "loss" in row]
    assert kept == [row["step_size"] for row in logger.rows]


@both
def test_trainer_validates_saves_and_ships_the_average_and_resumes(row, tmp_path):
    options = {"lr_scheduler_type": "constant"}
    plain = trainer_for(row, "class", False, tmp_path / "plain", **options)
    plain.train()
    take_average(unwrap(plain.optimizer))
    (trainer := watched(row, tmp_path / "a", **options)).train()
    assert_same_weights(trainer.model, plain.model)
    last = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log][-1]
    assert last == pytest.approx(language_loss(plain.model), rel=1e-5)
    saved = load_file(tmp_path / "a" / f"checkpoint-{STEPS}" / "model.safetensors")
    torch.testing.assert_close(saved, plain.model.state_dict(), rtol=0, atol=0)

    resumed = watched(row, tmp_path / "b", **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "a" / f"checkpoint-{STEPS // 2}"))
    assert_same_weights(resumed.model, plain.model)


def test_a_run_that_has_decayed_ships_its_last_weights(tmp_path):
    (plain := trainer_for(AUTO, "class", False, tmp_path / "plain")).train()
    (trainer := watched(AUTO, tmp_path / "a")).train()
    assert_same_weights(trainer.model, plain.model)


class Module(lightning.LightningModule):
    def __init__(self, row):
        super().__init__()
        self.net, self.row = network(), row

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("held_out", loss_of(self.net, batch))

    def configure_optimizers(self):
        return self.row(self.parameters())


def fit(row, folder, resume=None, **saving):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=[saver, for_lightning.StepSizeCallback()],
        logger=CSVLogger(folder, "", ""),
        log_every_n_steps=HALF,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = (
        torch.utils.data.DataLoader(b, batch_size=None) for b in (BATCHES[:HALF], BATCHES[:1])
    )
    trainer.fit(module := Module(row), *loaders, ckpt_path=resume)
    return module.net, trainer


@both
@pytest.mark.filterwarnings("ignore:.*(many workers|dirpath has changed|not empty|mid-epoch)")
@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": HALF}], ids=["epochs", "steps"])
def test_lightning_logs_validates_saves_and_ships_the_average(row, saving, tmp_path):
    optimizer = row((plain := network()).parameters())
    for batch in BATCHES[:HALF] * 2:
        optimizer.zero_grad()
        loss_of(plain, batch).backward()
        optimizer.step()
    take_average(optimizer)

    model, trainer = fit(row, tmp_path / "a", **saving)
    saved = torch.load(tmp_path / "a" / f"step={2 * HALF}.ckpt")["state_dict"]
    resumed, _ = fit(row, tmp_path / "b", tmp_path / "a" / f"step={HALF}.ckpt", **saving)
    # Schedule-Free swaps by arithmetic, which rounds.
    exactly = {"rtol": 0, "atol": 0 if row is AUTO else 1e-5}
    for weights in model.state_dict(), resumed.state_dict(), saved:
        torch.testing.assert_close([*weights.values()], [*plain.state_dict().values()], **exactly)
    held_out = trainer.callback_metrics["held_out"].item()
    assert held_out == pytest.approx(loss_of(plain, BATCHES[0]).item(), rel=1e-4)
    if row is AUTO:
        with (tmp_path / "a" / "metrics.csv").open() as file:
            logged = [
                float(line["step_size"]) for line in csv.DictReader(file) if line["step_size"]
            ]
        assert logged[-1] == pytest.approx(optimizer.step_sizes()[0])
