"""Every optimizer in Lightning and in Accelerate, against a plain loop and across a resume."""

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from small_job import (
    BATCHES,
    HALF,
    STEPS,
    assert_learned,
    assert_same_weights,
    loss_of,
    network,
    plain_run,
)
from table import TABLE, over

import coinstep

CURVE = coinstep.CosineDecay(STEPS, floor=0.5, warmup_steps=2)


class Module(lightning.LightningModule):
    def __init__(self, row, seed, scheduled):
        super().__init__()
        self.net, self.row, self.scheduled = network(seed), row, scheduled

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        optimizer = self.row(self.parameters())
        if not self.scheduled:
            return optimizer
        scheduler = {"scheduler": coinstep.Scheduler(optimizer, CURVE), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def fit(module, folder, resume=None, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    batches = torch.utils.data.DataLoader(BATCHES[:HALF], batch_size=None)
    trainer.fit(module, batches, ckpt_path=resume)
    return module.net


@over(TABLE)
@pytest.mark.filterwarnings("ignore:.*(many workers|dirpath has changed)")
class TestLightning:
    def test_it_equals_a_plain_loop(self, row, tmp_path):
        model = fit(Module(row, 0, scheduled=False), tmp_path)
        assert_same_weights(model, plain_run(row, BATCHES[:HALF] * 2))

    def test_it_learns_and_resumes_with_a_scheduler_and_clipping(self, row, tmp_path):
        options = {"gradient_clip_val": 2.0, "precision": "bf16-mixed"}
        unbroken = fit(Module(row, 0, scheduled=True), tmp_path / "a", **options)
        checkpoint = tmp_path / "a" / "epoch=0.ckpt"
        resumed = fit(Module(row, 1, scheduled=True), tmp_path / "b", checkpoint, **options)
        assert_learned(unbroken)
        assert_same_weights(resumed, unbroken)


def halves(batch):
    return zip(*(part.chunk(2) for part in batch), strict=True)


def accelerated_run(row, folder, first):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = network(seed=first)
    optimizer = row(model.parameters())
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, coinstep.Scheduler(optimizer, CURVE)
    )
    if first:
        accelerator.load_state(folder)
    for index in range(first, STEPS):
        if index == HALF and not first:
            accelerator.save_state(folder)
        for half in halves(BATCHES[index]):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, half))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return model


@over(TABLE)
def test_accelerate_with_accumulation_equals_a_plain_loop_and_resumes(row, tmp_path):
    plain = network()
    optimizer = row(plain.parameters())
    scheduler = coinstep.Scheduler(optimizer, CURVE)
    for batch in BATCHES:
        optimizer.zero_grad()
        for half in halves(batch):
            (loss_of(plain, half) / 2).backward()
        optimizer.step()
        scheduler.step()

    unbroken = accelerated_run(row, tmp_path, first=0)
    assert_learned(unbroken)
    assert_same_weights(unbroken, plain)
    assert_same_weights(accelerated_run(row, tmp_path, first=HALF), unbroken)


def test_a_scheduler_can_be_built_on_the_prepared_optimizer():
    accelerator = Accelerator(cpu=True)
    optimizer = accelerator.prepare(coinstep.SGD(network().parameters(), lr=1.0))
    scheduler = coinstep.Scheduler(optimizer, CURVE)
    optimizer.add_param_group({"params": network().parameters(), "lr": 0.5})
    optimizer.step()
    assert [group["lr"] for group in optimizer.param_groups] == scheduler.get_last_lr()
    assert scheduler.get_last_lr() == [CURVE(0), 0.5 * CURVE(0)]
