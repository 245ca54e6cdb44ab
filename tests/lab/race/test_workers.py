"""Races on real processes and on a real Dask cluster."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from distributed import Client, LocalCluster
from processes import finish, python

from coinstep.lab import Contender, LabError, Report
from coinstep.lab.race import workers
from coinstep.lab.race.contenders import line_up
from coinstep.lab.race.trials import Experiment, Trial
from coinstep.lab.task.loading import load_task

# Workers must get the job's own modules as they are now, its default dtype, and loader processes.
AWKWARD_JOB = """
    import torch
    import settings
    from coinstep import Task

    torch.set_default_dtype(torch.float64)
    settings.WIDTH = 5
    x = torch.randn(60, 3)

    class Rows(torch.utils.data.TensorDataset):
        pass

    data = Rows(x, x.sum(1, keepdim=True))
    loader = torch.utils.data.DataLoader(data, 10, shuffle=True, num_workers=1)
    stream = torch.utils.data.DataLoader(data, sampler=range(60), batch_size=60, num_workers=1)
    task = Task(settings.model, loader, torch.nn.MSELoss(), validation=stream, steps=10)
"""
SETTINGS = """
    from torch import nn

    WIDTH = 2

    def model():
        return nn.Sequential(nn.Linear(3, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, 1))
"""
SWEPT = "torch.optim.SGD(lr=[0.01, 0.1])"


@pytest.fixture
def awkward_task(write):
    write("settings.py", SETTINGS)
    write("awkward.py", AWKWARD_JOB)
    yield load_task("awkward.py")
    torch.set_default_dtype(torch.float32)


def saved_runs(out):
    return [line for path in Path(out).glob("runs/*") for line in path.read_text().splitlines()]


def losses(report):
    return [run.loss for run in report.standings[0].runs]


def test_workers_agree_with_one_process_and_survive_a_crash(awkward_task, race):
    def crashes(weights):
        os._exit(1)

    report = race(awkward_task, [Contender(crashes), SWEPT], jobs=2, seeds=1)
    assert losses(report) == pytest.approx(losses(race(awkward_task, [SWEPT], seeds=1)), rel=1e-12)
    assert (report.standings[1].status, report.standings[1].name) == ("failed", "crashes")
    assert "its process died" in report.standings[1].message


def test_a_worker_that_grows_keeps_its_task(make_task):
    def hoards(weights):
        sys.hoard = torch.ones(100_000_000)
        time.sleep(1)  # loky looks for leaks once a second.
        return torch.optim.SGD(weights)

    packed = Experiment(make_task(), line_up([hoards, "torch.optim.SGD"])).pack()
    with closing(workers.Processes(packed, 1, ["cpu"])) as pool:
        runs = [pool.submit(Trial(index, None, 0)).result()[0] for index in range(2)]
    assert [run.status for run in runs] == ["finished"] * 2


def test_a_dask_cluster_agrees_with_one_process(awkward_task, race):
    expected = losses(race(awkward_task, [SWEPT], seeds=3))
    Path("settings.py").unlink()  # As on another machine.
    shape = {"n_workers": 2, "threads_per_worker": 2}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **shape) as cluster,
        Client(cluster) as client,
    ):
        report = race(
            awkward_task, [SWEPT], executor=client.get_executor(), jobs=None, out="out", seeds=3
        )
        done = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert losses(report) == pytest.approx(expected, rel=1e-12)
    assert sum(done.values()) == len(saved_runs("out")) == 4


@pytest.mark.skipif(os.name != "posix", reason="sends signals to a process group")
@pytest.mark.parametrize("stop", ["ctrl-c", "kill"])
def test_a_stopped_command_leaves_no_workers_and_resumes(stop, job, write, command, race):
    write("job.py", job)
    write(
        "slow.py",
        """
        import os, time, torch

        class Slow(torch.optim.SGD):
            def step(self):
                time.sleep(60 * os.path.exists("hold"))
        """,
    )
    write("hold", "")
    arguments = ["compare", "job.py:task", "-c", "torch.optim.SGD(lr=0.1)", "-c", "slow.Slow(lr=1)"]
    arguments += ["--seeds", "1"]
    process = psutil.Popen(
        [sys.executable, "-m", "coinstep", *arguments, "--jobs", "2"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background jobs inherit an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while process.poll() is None and not saved_runs("coinstep-results"):
        time.sleep(0.05)
    assert len(process.children()) >= 2
    if stop == "kill":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGINT)
    process.wait()
    errors = process.communicate(timeout=40)[1]  # Returns when the workers have let go of the pipe.
    if stop == "ctrl-c":
        assert process.returncode == 130
        assert "the same command resumes" in errors
        assert "Traceback" not in errors

    Path("hold").unlink()
    assert command(*arguments, "--jobs", "1")[0] == 0
    report = Report.load("coinstep-results")
    assert (report.runs_reused, report.runs_trained) == (1, 1)


def test_a_race_that_ends_leaks_nothing(job, write):
    write("job.py", job)
    arguments = "compare", "job.py:task", "-c", "COCOB", "-c", "KT", "--seeds", "1", "--jobs", "2"
    _, errors = finish(python("from coinstep.cli import main; main()", *arguments))
    assert "leaked" not in errors


def test_a_task_that_cannot_be_pickled_runs_here_unless_jobs_are_asked_for(race, make_task):
    lock = threading.Lock()
    task = make_task(model=lambda: lock and torch.nn.Linear(3, 1))
    assert "took turns in one process" in str(race(task, [SWEPT], jobs=None))
    with pytest.raises(LabError, match="can't be sent to other processes"):
        race(task, [SWEPT], jobs=2)


def test_jobs_default_to_the_gpus_or_to_the_cores_that_memory_allows(monkeypatch):
    monkeypatch.setattr(workers.loky, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * 2**30))
    assert workers.usual_jobs(["cuda:0", "cuda:1"], 2**30) == 2
    assert [workers.usual_jobs(["cpu"], gib * 2**30) for gib in (0, 10, 500)] == [64, 7, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_workers_train_on_the_gpus(race, make_task):
    def loss(output, target):
        assert output.is_cuda
        return (output - target).square().mean()

    report = race(make_task(loss=loss), [SWEPT], jobs=2)
    assert losses(report) == pytest.approx(losses(race(make_task(), [SWEPT], devices="cpu")), 1e-3)
