"""The benchmark's data, from the folder that COINSTEP_DATA names and from Debian's packages."""

import hashlib
import os
import re
from collections import Counter
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from coinstep.lab.demos.mnist import load_mnist

Pair = tuple[Tensor, Tensor]
CLOTHES = Path("/usr/share/datasets/fashion-mnist")
MANUAL = Path("/usr/share/doc/python3.11/html/_sources")
MANUAL_VERSION, MANUAL_DIGEST = "3.11.2-6+deb12u9", "4f69e6115088c244"
"""Debian's updates edit the text. That moves the held-out windows, and the losses by about 5%."""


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


@cache
def clothes() -> Pair:
    """Fashion-MNIST's, likewise."""
    (images, labels), _ = load_mnist(_from_debian(CLOTHES, "dataset-fashion-mnist"))
    return images.flatten(1), labels


def halved(images: Tensor) -> Tensor:
    """Rows of 784 pixels as rows of 196."""
    return torch.nn.functional.avg_pool2d(images.view(-1, 28, 28), 2).flatten(1)


def manual() -> Tensor:
    """The ASCII bytes of Python's manual: 11 million."""
    pages = sorted(_from_debian(MANUAL, "python3.11-doc").rglob("*.txt"))
    data = bytearray().join(map(Path.read_bytes, pages))
    if (digest := hashlib.sha256(data).hexdigest()[:16]) != MANUAL_DIGEST:
        raise ValueError(
            f"the saved runs are on the text of python3.11-doc {MANUAL_VERSION}, and {MANUAL} "
            f"differs. Install that version, or set MANUAL_DIGEST to {digest!r} and name the jobs "
            "that read it in --again"
        )
    text = torch.frombuffer(data, dtype=torch.uint8)
    return text[text < 128].long()


def _from_debian(path: Path, package: str) -> Path:
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is missing: install Debian's {package}")
    return path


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
