"""Results from a changed task are never reused, and those from an unchanged one are."""

import threading
from functools import partial, update_wrapper

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coinstep.lab.digest import Digest
from coinstep.lab.jobs import load_task

FILES = {
    "shift.txt": "0.0",
    "parts.py": """
        import functools
        from torch import nn

        LATE = {"scale": 1.0}

        @functools.cache
        def gain():
            return 1.0

        class Net(nn.Linear):
            calls = 0

            def forward(self, x):
                self.calls += 1
                late = LATE["scale"] * gain() * self.boost
                return super().forward(x) * (late if self.calls > 3 else 1)

            @property
            def boost(self):
                return 1.0 + 0

        def penalty(error):
            return error.square().clamp(max=1e9)
    """,
    "my_task.py": """
        import pathlib, torch
        from coinstep import Task

        x = torch.randn(40, 3)
        x[37, 1] = 0.25

        class FromDisk(torch.utils.data.Dataset):
            def __len__(self):
                return 40

            def __getitem__(self, row):
                shift = float(pathlib.Path("shift.txt").read_text()) if row == 21 else 0.0
                return x[row], x[row, :1] + shift

        def loss(output, target, power=1):
            import parts
            return parts.penalty(output - target).mean() ** power

        def model():
            from parts import Net
            return Net(3, 1)

        task = Task(model, FromDisk(), loss, steps=10, batch_size=4, clip=100.0)
    """,
}


@pytest.mark.parametrize(
    ("file", "old", "new", "reused"),
    [
        ("my_task.py", "def model():", "# A comment.\n        def model():", 1),
        ("my_task.py", "import pathlib,", "unused = 5; import pathlib,", 1),
        ("my_task.py", "0.25", "0.26", 0),
        ("my_task.py", "power=1", "power=2", 0),
        ("my_task.py", "Net(3, 1)", "Net(3, 1, bias=False)", 0),
        ("my_task.py", "steps=10", "steps=11", 0),
        ("my_task.py", "batch_size=4", "batch_size=5", 0),
        ("my_task.py", "clip=100.0", "clip=0.1", 0),
        ("parts.py", '"scale": 1.0', '"scale": 2.0', 0),
        ("parts.py", "return 1.0\n", "return 2.0\n", 0),
        ("parts.py", "1.0 + 0", "1.0 + 1", 0),
        ("parts.py", "calls > 3", "calls > 4", 0),
        ("parts.py", "max=1e9", "max=1e8", 0),
        ("shift.txt", "0.0", "0.5", 0),
    ],
)
def test_runs_are_reused_only_after_an_edit_that_cannot_matter(file, old, new, reused, race, write):
    assert old in FILES[file]
    for files in (FILES, FILES | {file: FILES[file].replace(old, new)}):
        for name, text in files.items():
            write(name, text)
        report = race(load_task("my_task.py"), ["torch.optim.SGD(lr=0.1)"], out="out", seeds=1)
    assert report.runs_reused == reused


def test_an_edited_optimizer_is_run_again(race, make_task, write, monkeypatch):
    monkeypatch.syspath_prepend(".")
    source = "import torch\nclass Mine(torch.optim.SGD):\n  def step(self): super().step(); {}"
    reused = []
    for ending in ("pass", "pass", "super().step()"):
        write("mine.py", source.format(ending))
        reused.append(race(make_task(), ["mine.Mine(lr=0.1)"], out="out", seeds=1).runs_reused)
    assert reused == [0, 1, 0]


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(0, 2)
    | st.text("ab:1", max_size=2)
    | st.binary(max_size=1),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a", max_size=1), inner),
    max_leaves=5,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(values, values)
def test_values_hash_alike_only_when_they_are_alike(first, second):
    assert (Digest(first).hex() == Digest(second).hex()) == (repr(first) == repr(second))


def test_tensors_hash_by_value_whatever_their_layout():
    grid = torch.arange(6.0).reshape(2, 3)
    assert Digest(grid.t()).hex() == Digest(grid.t().contiguous()).hex()
    others = [grid, grid.t(), grid.bfloat16(), grid.to_sparse(), grid[:0], grid[0, 0], grid[:1, 1]]
    assert len({Digest(tensor).hex() for tensor in others}) == len(others)


def test_a_wrapper_counts_with_what_it_adds():
    first, second = (update_wrapper(partial(round, ndigits=n), round) for n in (1, 2))
    assert Digest(first).hex() != Digest(second).hex()


def test_cycles_and_what_cannot_be_pickled_are_hashed():
    def knot(value):
        items = [threading.Lock(), value]
        items.append(items)
        return Digest(items).hex()

    assert knot(1) == knot(1) != knot(2)
