"""Networks from scratch, on text."""

import corpora
import networks
import torch
from corpora import split
from job import USUAL, job
from networks import mlp as layers
from torch import nn
from torch.nn import functional as F

from coinstep.lab.task import Task


def _language(model, steps: int = 300) -> Task:
    data = split(*corpora.windows(corpora.characters(), 32), held_out=512)
    return Task(model=model, **data, loss=networks.token_loss, steps=steps, batch_size=16, clip=1.0)


@job("language", deep=True, rate=3e-2)
def transformer() -> Task:
    """A two-block transformer on Shakespeare's characters."""
    return _language(lambda: networks.Transformer(nn.Embedding(65, 64), 32, 64, 65, causal=True))


@job("language", deep=True, rate=3e-3)
def short_run() -> Task:
    """The same transformer, started as GPT-2 is, for only 40 steps."""

    def model() -> nn.Module:
        net = networks.Transformer(nn.Embedding(65, 64), 32, 64, 65, causal=True)
        for weight in net.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
        return net

    return _language(model, steps=40)


@job("language", deep=True, rate=3e-2)
def lstm() -> Task:
    """An LSTM on Shakespeare's characters."""
    return _language(
        lambda: networks.Recurrent(nn.Embedding(65, 32), nn.LSTM(32, 96, batch_first=True), 65)
    )


@job("language")
def long_run() -> Task:
    """The next character from the last six, for ten times the usual number of steps."""
    context, following = corpora.windows(corpora.characters(), 6, stride=1)
    return Task(
        model=lambda: nn.Sequential(nn.Embedding(65, 8), nn.Flatten(), layers(48, 96, 65)),
        **split(context, following[:, -1], held_out=20_000),
        loss=F.cross_entropy,
        steps=5000,
        clip=1.0,
        batch_size=64,
    )


@job("language", deep=True, unseen=True, rate=3e-2)
def word_model() -> Task:
    """A plain recurrent network over Shakespeare's 1,000 commonest words."""
    return Task(
        model=lambda: networks.Recurrent(
            nn.Embedding(1000, 24), nn.RNN(24, 32, batch_first=True), 1000
        ),
        **split(*corpora.windows(corpora.words(1000), 8), held_out=1500),
        loss=networks.token_loss,
        steps=300,
        clip=1.0,
        batch_size=24,
    )


@job("tables", rate=3e-2)
def text_cnn() -> Task:
    """A convolution over word vectors on SST-2. The table starts 12 times the filters' size."""
    return Task(
        model=lambda: networks.TextConvolution(3000, 16, 2),
        **split(*corpora.numbered_reviews(3000), held_out=1500),
        loss=F.cross_entropy,
        steps=400,
        batch_size=32,
    )


@job("experts", deep=True)
def expert_transformer() -> Task:
    """A two-block transformer on Shakespeare, each block with eight stacked experts."""
    return _language(
        lambda: networks.Transformer(
            nn.Embedding(65, 48), 32, 48, 65, True, lambda: networks.Experts(8, 48, 24)
        ),
        steps=250,
    )


@job("many epochs", epochs=20, unseen=True, recipes=(*USUAL, {"beta2": 0.999, "weight_decay": 1.0}))
def few_lines() -> Task:
    """The next character from the last four, 20 times over 3,200 examples."""
    context, following = corpora.windows(corpora.characters()[:60_000], 4, stride=1)
    return Task(
        model=lambda: nn.Sequential(nn.Embedding(65, 12), nn.Flatten(), layers(48, 96, 65)),
        **split(context[:13_200], following[:13_200, -1], held_out=10_000),
        loss=F.cross_entropy,
        steps=1000,
        batch_size=64,
        clip=1.0,
    )


def _rung(width: int) -> Task:
    """A two-block transformer, started as GPT-2 is, on 1% of the bytes of Python's manual."""

    def model() -> nn.Module:
        net = networks.Transformer(nn.Embedding(128, width), 64, width, 128, causal=True)
        for weight in net.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
        return net

    return Task(
        model=model,
        **split(*corpora.windows(corpora.manual(), 64), held_out=256),
        loss=networks.token_loss,
        steps=200,
        batch_size=8,
        autocast=torch.bfloat16 if networks.FAST_BFLOAT16 else None,
        clip=1.0,
    )


_RUNG = {"deep": True, "seeds": (0,), "recipes": USUAL[1:]}


@job("ladder", **_RUNG, rate=3e-3)
def width_128() -> Task:
    """The ladder's language model with 0.4M weights."""
    return _rung(128)


@job("ladder", **_RUNG, rate=1e-3, unseen=True)
def width_256() -> Task:
    """The same with 1.7M weights."""
    return _rung(256)


@job("ladder", **_RUNG, rate=1e-3)
def width_512() -> Task:
    """The same with 6.5M weights."""
    return _rung(512)


@job("ladder", **_RUNG, rate=1e-3, unseen=True)
def width_768() -> Task:
    """The same with 14M weights."""
    return _rung(768)
