"""The algorithms are written without a word of where they run."""

import re
from pathlib import Path

import pytest

import coinstep

FILES = sorted((Path(coinstep.__file__).parent / "optimizers").glob("*.py"))
WORDS = re.compile(r"device|dtype|\branks?\b|cuda|cpu|b?float(16|32|64)|torch\.distributed", re.I)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_no_optimizer_names_a_device_a_dtype_or_a_rank(path):
    assert [line for line in path.read_text("utf-8").splitlines() if WORDS.search(line)] == []
