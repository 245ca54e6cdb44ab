"""Results from a changed task are never reused, and those from an unchanged one are."""

import shutil
import threading
from functools import partial, update_wrapper
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import finish, python

import coinstep
from coinstep.lab.cache import fingerprint as hashing
from coinstep.lab.cache.fingerprint import data_fingerprint, fingerprint
from coinstep.lab.task.loading import load_task

FILES = {
    "shift.txt": "0.0",
    "settings.json": '{"late": 1.0}',
    "notes.txt": "to do",
    "lazy.py": "FACTOR = 1.0",
    "parts.py": """
        import functools, json, os, pathlib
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
                if self.calls > 8:
                    import lazy
                    settings = json.loads(pathlib.Path("settings.json").read_text())
                    late *= lazy.FACTOR * settings["late"]
                x = x * float(os.environ.get("JOB_SCALE", 1))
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
        ("notes.txt", "to do", "done", 1),
        ("settings.json", "1.0", "1.5", 0),
        ("lazy.py", "1.0", "1.5", 0),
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


def reused_after(change, race, write):
    counts = []
    for act in (lambda: None, lambda: None, change):
        act()
        hashing.environment.cache_clear()
        for name, text in FILES.items():
            write(name, text)
        report = race(load_task("my_task.py"), ["torch.optim.SGD(lr=0.1)"], out="out", seeds=1)
        counts.append(report.runs_reused)
    hashing.environment.cache_clear()
    return counts


def test_a_change_of_an_environment_variable_shows_in_the_replay(race, write, monkeypatch):
    assert reused_after(lambda: monkeypatch.setenv("JOB_SCALE", "1.1"), race, write) == [0, 1, 0]


def test_a_new_version_of_a_library_trains_again(race, write, monkeypatch, tmp_path):
    (installed := tmp_path / "site-packages" / "helpful-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(installed.parent)
    upgrade = partial(installed.rename, installed.with_name("helpful-1.1.dist-info"))
    assert reused_after(upgrade, race, write) == [0, 1, 0]


def test_an_edit_to_one_of_coinsteps_helpers_trains_again(race, write, monkeypatch, tmp_path):
    copy = shutil.copytree(Path(coinstep.__file__).parent, tmp_path / "copy")
    monkeypatch.setattr(hashing, "__file__", str(copy / "lab" / "cache" / "fingerprint.py"))
    edit = partial((copy / "directions" / "eigenbasis.py").write_text, "RIDGE = 1")
    assert reused_after(edit, race, write) == [0, 1, 0]


SCRIPT = """
    import sys, threading, torch, coinstep

    class Net(torch.nn.Linear):
        names = {"a", "set", "whose", "order", "varies"}
        calls = 0

        def forward(self, x):
            self.calls += bool(self.names)
            return super().forward(x) * (LATE if self.calls > 8 else 1)

    torch.manual_seed(0)
    x = torch.randn(50, 3)
    task = coinstep.Task(lambda: Net(3, 1), (x, x[:, :1]), torch.nn.MSELoss(), steps=20)
    coinstep.lab.Report.save = lambda *_: None
    for LATE in map(float, sys.argv[1:]):
        report = coinstep.compare(task, ["torch.optim.SGD"], jobs=1, progress=False)
        print(report.runs_trained > 0)
"""


def test_a_script_trains_nothing_in_a_second_process_until_a_global_changes(write):
    assert finish(python(SCRIPT, 1, PYTHONHASHSEED="1"))[0].split() == ["True"]
    assert finish(python(SCRIPT, 1, 2, PYTHONHASHSEED="2"))[0].split() == ["False", "True"]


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
    assert (data_fingerprint(first) == data_fingerprint(second)) == (repr(first) == repr(second))


def test_tensors_hash_by_value_whatever_their_layout():
    grid = torch.arange(6.0).reshape(2, 3)
    assert fingerprint(grid.t()) == fingerprint(grid.t().contiguous())
    others = [grid, grid.t(), grid.bfloat16(), grid.to_sparse(), grid[:0], grid[0, 0], grid[:1, 1]]
    assert len({fingerprint(tensor) for tensor in others}) == len(others)


def test_a_wrapper_counts_with_what_it_adds():
    first, second = (update_wrapper(partial(round, ndigits=n), round) for n in (1, 2))
    assert fingerprint(first) != fingerprint(second)


def test_cycles_and_what_cannot_be_pickled_are_hashed():
    def knot(value):
        items = [threading.Lock(), value]
        items.append(items)
        return fingerprint(items)

    assert knot(1) == knot(1) != knot(2)
