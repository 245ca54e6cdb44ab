"""The benchmark's data, read from the folder that COINSTEP_DATA names."""

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from coinstep.lab.mnist import load_mnist

Pair = tuple[Tensor, Tensor]


def folder() -> Path:
    if "COINSTEP_DATA" not in os.environ:
        raise FileNotFoundError(
            "set COINSTEP_DATA (or pass --data) to the folder that holds mnist/, sst2/ and "
            "tinyshakespeare.txt"
        )
    return Path(os.environ["COINSTEP_DATA"])


def generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def split(*columns: Tensor, held_out: int) -> dict[str, tuple[Tensor, ...]]:
    """A task's `data` and `validation`: the last rows are held out."""
    return {
        "data": tuple(column[:-held_out] for column in columns),
        "validation": tuple(column[-held_out:] for column in columns),
    }


@cache
def digits() -> Pair:
    """MNIST's 60,000 training images as rows of 784 pixels in [0, 1], and their labels."""
    (images, labels), _ = load_mnist(folder() / "mnist")
    return images.flatten(1), labels


def shakespeare() -> str:
    return (folder() / "tinyshakespeare.txt").read_text(encoding="utf-8")


@cache
def characters() -> Tensor:
    """Shakespeare as numbers below 65."""
    return torch.tensor(list(shakespeare().encode())).unique(return_inverse=True)[1]


def numbering(words: list[str], size: int) -> dict[str, int]:
    """Numbers from 1 for the commonest words, which leaves 0 for the others."""
    return {word: n for n, (word, _) in enumerate(Counter(words).most_common(size - 1), 1)}


def words(size: int) -> Tensor:
    """Shakespeare as word numbers below `size`."""
    text = re.findall(r"[a-z']+", shakespeare().lower())
    numbers = numbering(text, size)
    return torch.tensor([numbers.get(word, 0) for word in text])


def windows(tokens: Tensor, length: int, stride: int | None = None) -> Pair:
    """Shuffled runs of tokens, and the same runs one token later."""
    rows = tokens.unfold(0, length + 1, stride or length)
    rows = rows[torch.randperm(len(rows), generator=generator())]
    return rows[:, :-1], rows[:, 1:]


def numbered_reviews(size: int) -> Pair:
    """SST-2 as rows of word numbers below `size`, padded with 0, and the labels."""
    texts, labels = reviews()
    numbers = numbering(" ".join(texts).split(), size)
    rows = [torch.tensor([numbers.get(word, 0) for word in text.split()]) for text in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), labels


def reviews() -> tuple[list[str], Tensor]:
    """Shuffled SST-2 sentences and their labels."""
    lines = [
        line.rsplit("\t", 1)
        for name in ("train", "dev")
        for line in (folder() / f"sst2/{name}.tsv").read_text(encoding="utf-8").splitlines()
    ]
    lines = [lines[n] for n in torch.randperm(len(lines), generator=generator())]
    return [text for text, _ in lines], torch.tensor([int(label) for _, label in lines])
