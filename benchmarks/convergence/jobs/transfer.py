"""Jobs that start from trained weights."""

import copy
import dataclasses

import corpora
import networks
import pretrained
import torch
from corpora import split
from job import USUAL, job
from networks import mlp as layers
from torch import Tensor, nn
from torch.nn import functional as F

from coinstep.lab import train
from coinstep.lab.task import Task
from coinstep.lab.task.seeds import seeded


@job("fine-tune", seeds=(0, 1), recipes=USUAL[:1], rate=1e-4)
def minilm_full() -> Task:
    """Every weight of all-MiniLM-L6-v2, fine-tuned on SST-2."""
    return pretrained.sentiment(lora=False, steps=45)


@job("fine-tune", seeds=(0, 1), recipes=USUAL[:1], rate=1e-4)
def gpt2_full() -> Task:
    """Every weight of distilgpt2, fine-tuned on Shakespeare for 24 steps."""
    return pretrained.verse(lora=False, steps=24)


@job("fine-tune", seeds=(0, 1), recipes=USUAL[:1], rate=1e-2)
def gpt2_lora() -> Task:
    """Rank-8 LoRA on distilgpt2, on Shakespeare."""
    return pretrained.verse(lora=True, steps=40)


@job("fine-tune", seeds=(0, 1), recipes=USUAL[:1], rate=3e-3)
def minilm_lora() -> Task:
    """Rank-8 LoRA and a new head on all-MiniLM-L6-v2, on SST-2."""
    return pretrained.sentiment(lora=True, steps=80)


@job("unfreezing", seeds=(0, 1), recipes=USUAL[:1], rate=3e-4)
def minilm_unfrozen() -> Task:
    """A new head on all-MiniLM-L6-v2, whose body starts to train half way."""
    return pretrained.sentiment(lora=False, steps=60, frozen=0.5)


@job("fine-tune", seeds=(0, 1), recipes=USUAL[:1], rate=1e-3, unseen=True)
def resnet18() -> Task:
    """Every weight of an ImageNet ResNet-18, fine-tuned on Fashion-MNIST."""
    images, labels = (column[:5000] for column in corpora.clothes())
    body = pretrained.ResNet18()
    return Task(
        model=lambda: nn.Sequential(copy.deepcopy(body), nn.Linear(512, 10)),
        **split(3 * images.view(-1, 1, 28, 28) - 1, labels, held_out=1500),
        loss=F.cross_entropy,
        steps=60,
        batch_size=32,
    )


def _trained(task: Task) -> nn.Module:
    """The task's model after a run of AdamW."""
    with seeded(0, "cpu"):
        model = task.build()
    train(
        dataclasses.replace(task, model=lambda: model),
        lambda weights: torch.optim.AdamW(weights, 3e-3),
    )
    return model


def _from_digits(frozen: float) -> Task:
    def model() -> nn.Module:
        blocks = [networks.conv_block(a, b, 2) for a, b in ((1, 16), (16, 32))]
        body = nn.Sequential(nn.Unflatten(1, (1, 14, 14)), *blocks, nn.Flatten(), layers(512, 64))
        return nn.Sequential(body, nn.ReLU(), nn.Linear(64, 10))

    def task(model, images: Tensor, labels: Tensor, steps: int) -> Task:
        data = split(corpora.halved(images), labels, held_out=3000)
        return Task(model, **data, loss=F.cross_entropy, steps=steps, batch_size=32)

    body = _trained(task(model, *corpora.digits(), 1000))[:2]
    return task(
        lambda: nn.Sequential(networks.Thawing(copy.deepcopy(body), frozen), nn.Linear(64, 10)),
        *corpora.clothes(),
        300,
    )


@job("small pretrained")
def digits_to_clothes() -> Task:
    """A convolutional network of 38,000 weights, trained on MNIST, gets a new head and task."""
    return _from_digits(frozen=0)


@job("unfreezing")
def clothes_unfrozen() -> Task:
    """The same, but its body starts to train half way."""
    return _from_digits(frozen=0.5)


def _from_manual(frozen: float) -> Task:
    def task(model, text: Tensor, steps: int) -> Task:
        data = split(*corpora.windows(text, 32), held_out=512)
        return Task(model, **data, loss=networks.token_loss, steps=steps, batch_size=16, clip=1.0)

    def model() -> nn.Module:
        return networks.Recurrent(nn.Embedding(128, 32), nn.LSTM(32, 64, batch_first=True), 128)

    def reused() -> nn.Module:
        net = copy.deepcopy(source)
        net.embed, net.cell = (networks.Thawing(part, frozen) for part in (net.embed, net.cell))
        return net

    source = _trained(task(model, corpora.manual()[:2_000_000], 1200))
    return task(reused, torch.tensor(list(corpora.shakespeare().encode())), 150)


@job("small pretrained", unseen=True)
def manual_to_verse() -> Task:
    """An LSTM of 37,000 weights, trained on Python's manual, goes on with Shakespeare."""
    return _from_manual(frozen=0)


@job("unfreezing", unseen=True)
def verse_unfrozen() -> Task:
    """The same, but only its head trains for the first half."""
    return _from_manual(frozen=0.5)
