import sys
import textwrap

import pytest
import torch
from torch import nn

from coinstep.cli import main
from coinstep.lab import Task, compare
from coinstep.lab.origins import users_modules


@pytest.fixture
def points():
    x = torch.randn(120, 3, generator=torch.Generator().manual_seed(0))
    return x, x.sum(1, keepdim=True).tanh()


@pytest.fixture
def make_task(points):
    def make(**changes):
        usual = {
            "model": lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)),
            "data": points,
            "loss": nn.functional.mse_loss,
            "steps": 20,
            "batch_size": 12,
        }
        return Task(**usual | changes)

    return make


@pytest.fixture
def race(monkeypatch):
    """`compare` in this process, without the charts, which take longer than these races."""
    monkeypatch.setattr("coinstep.lab.report.charts.Chart.svg", lambda chart: "")
    monkeypatch.setattr("coinstep.lab.report.charts.picture", lambda report: b"")

    def run(task, contenders, **options):
        return compare(task, contenders, **{"out": None, "jobs": 1, "progress": False} | options)

    return run


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Work in an empty folder, write files there, and forget their modules afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_file(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        sys.modules.pop(name.removesuffix(".py"), None)

    yield write_file
    for name in [name for name, file in users_modules().items() if str(tmp_path) in file]:
        del sys.modules[name]


@pytest.fixture
def command(capsys, write):
    """Run the command line in an empty folder. Returns the status, the output and the errors."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def job():
    """The text of a job file."""
    return textwrap.dedent("""
        import torch
        from torch import nn
        from coinstep import Task

        x = torch.randn(100, 3)
        y = x.sum(1, keepdim=True)

        def model():
            return nn.Linear(3, 1)

        task = Task(model, (x, y), nn.functional.mse_loss, steps=10)
    """)
