import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import coinstep
from coinstep.lab import Report
from coinstep.lab.demos import mnist

SGD = "torch.optim.SGD(lr=0.1)"


def test_with_no_task_the_classics_race_on_mnist(command, race):
    status, output, errors = command("compare", "--steps", 6, "--seeds", 1, "--jobs", 1)
    standings = {s.name: s for s in Report.load("coinstep-results").standings}
    assert status == 0
    assert "training: " in errors
    assert len(standings) == 19
    assert all(name in output and s.status == "finished" for name, s in standings.items())
    sizes = [standings[name].batch_size for name in ("full-batch GD", "single-sample SGD", "Auto")]
    assert "took 300 steps of 1 example." in output
    assert sizes == [5000, 1, 50]
    assert standings["Adam"].metrics["error"] < 0.6


def test_the_example_job_runs_with_the_default_contenders(command, race):
    example = Path(__file__).parents[2] / "examples/my_job.py"
    status, output, _ = command("compare", f"{example}:task", "--steps", 20, "--seeds", 1, "-j", 1)
    report = Report.load("coinstep-results")
    assert status == 0
    assert {s.status for s in report.standings} == {"finished"}
    assert {"Auto", "AdamW"} <= {s.name for s in report.standings}
    assert report.winners[0].code in output


@pytest.mark.parametrize("address", ["job.py", "job.py:make", "job:task", "./my job.py:task"])
def test_a_task_is_found_by_file_or_module(address, command, write, job, race):
    for name in ("job.py", "my job.py"):
        write(name, job + "\ndef make(): return task")
    name = "[bold]<b>x</b>:smile:"
    contender = f"torch.optim.SGD(lr=0.1, name='{name}')"
    status, output, _ = command("compare", address, "-c", contender, "-j", 1, "--out", "a/b")
    assert status == 0
    assert f"{name} wins." in output
    assert Path("a/b/report.html").exists()


def test_the_status_is_1_when_nothing_finishes(command, write, job):
    write("job.py", job)
    status, output, _ = command("compare", "job.py", "-c", "torch.optim.SGD(lr=1e30)", "-j", 1)
    assert (status, "No contender finished." in output) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py:task"], "there is no file missing.py"),
        (["missing:task"], "No module named 'missing'"),
        (["job.py:tsak"], "job.py defines no 'tsak'; did you mean task?"),
        (["job.py:x"], "job.py:x is a Tensor, not a coinstep.Task"),
        (["job.py:model"], "job.py:model returns a Linear, not a coinstep.Task"),
        (["syntax.py"], "SyntaxError"),
        (["raises.py"], "KeyError: 'lr' (raises.py, line 2)"),
        (["job.py", "-c", "Adamm"], "did you mean Adam"),
        (["job.py", "--seed", "2"], "No such option"),
        (["job.py", "--seeds", "many"], "--seeds"),
        (["job.py", "--steps", "0"], "steps must be"),
        (["job.py", "--steps", 10**12], "steps must be a whole number from 1 to"),
        (["job.py", "--seeds", 10**6], "seeds must be a whole number from 1 to"),
        (["job.py", "--jobs", 10**6], "jobs must be a whole number from 1 to"),
        (["job.py", "-c", f"Adam(steps={10**12})"], "steps must be a whole number from 1 to"),
        (["job.py", "Auto"], "unexpected extra argument"),
        (["job.py", "--checkpoint", "first"], "--checkpoint"),
        (["job.py", "--rank-by", "accuracy"], "no metric 'accuracy'"),
        (["job.py", "--data", "."], "--data and --download are for MNIST"),
        (["job.py", "-c", SGD, "--out", "job.py"], "job.py/runs: Not a directory"),
        (["--data", "nowhere"], "nowhere is not a folder"),
        (["--data", "."], "has no train-images-idx3-ubyte"),
        (["--data", "cut"], "train-images-idx3-ubyte.gz is truncated"),
    ],
)
def test_wrong_input_gets_one_line_that_names_the_cause(arguments, words, command, write, job):
    write("job.py", job)
    write("syntax.py", "task = (")
    write("raises.py", "options = {}\noptions['lr']")
    cut = shutil.copytree(mnist.SUBSET, Path("cut")) / "train-images-idx3-ubyte.gz"
    cut.write_bytes(cut.read_bytes()[:1000])
    status, output, errors = command("compare", *arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert words in errors


def test_info_lists_the_executors(command):
    status, output, _ = command("info")
    assert status == 0
    assert all(f"{row.device}: {row.executor}" in output for row in coinstep.executors())


@pytest.mark.parametrize(
    "arguments",
    [
        ["schedule", "100, floor=0.1"],
        ["paths", "Adam(lr=0.1)", "--surface", "ravine", "--steps", 5],
    ],
)
def test_the_pictures_are_drawn(arguments, command):
    assert command(*arguments)[0] == 0
    assert Path(f"{arguments[0]}.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_loads_neither_matplotlib_nor_numba_until_it_needs_them():
    check = "import sys, coinstep.cli; sys.exit(bool({'matplotlib', 'numba'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
