"""What happens around a step, in new processes: forks, missing libraries and bad caches."""

import pytest
from problem import DEVICE, finish, python

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="about the CPU executor")

TRAIN = """
    import sys, warnings, torch
    sys.modules.update(dict.fromkeys(sys.argv[1:]))
    import coinstep
    assert not {"numba", "matplotlib", "triton"} & {k for k, v in sys.modules.items() if v}
    warnings.simplefilter("always", UserWarning)
    torch.set_num_threads(1)
    for options in {}, {"momentum": 0.5}:
        weight = torch.ones(200_000, requires_grad=True)
        weight.grad = torch.ones(200_000)
        coinstep.SGD([weight], lr=0.25, **options).step()
        assert weight.eq(0.75).all()
    assert torch.get_num_threads() == 1
    print(coinstep.executors()[0].executor)
"""


def outcome(process):
    out, err = finish(process)
    return out.strip(), err.count("slower than usual")


def test_a_cache_shared_by_racing_processes_and_then_damaged(tmp_path):
    env = {"COINSTEP_CACHE_DIR": str(tmp_path / "cache"), "PATH": "", "CC": "/none"}
    racing = [python(TRAIN, **env) for _ in range(2)]
    assert [outcome(process) for process in racing] == [("numba", 0)] * 2
    compiled = list(tmp_path.glob("cache/__pycache__/*.nb?"))
    assert compiled
    for path in compiled:
        path.write_bytes(path.read_bytes()[:40])
    assert outcome(python(TRAIN, **env)) == ("numba", 1)
    for path in tmp_path.glob("cache/*.py"):
        path.write_text("raise SystemExit(3)")
    assert outcome(python(TRAIN, **env)) == ("numba", 0)


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert outcome(python(TRAIN, COINSTEP_CACHE_DIR=str(tmp_path / "file/cache"))) == ("numba", 1)


@pytest.mark.parametrize(("missing", "asked"), [("numba", "auto"), ("triton", "triton")])
def test_a_missing_library(missing, asked):
    assert outcome(python(TRAIN, missing, COINSTEP_EXECUTOR=asked)) == ("torch", 1)


FORK = """
    import os, threading, torch, coinstep

    def train():
        weight = torch.ones(200_000, requires_grad=True)
        weight.grad = torch.ones(200_000)
        optimizer = coinstep.SGD([weight], lr=1 / 256)
        optimizer.step()
        return weight, optimizer

    def go_on(weight, optimizer):
        for _ in range(127):
            optimizer.step()

    torch.set_num_threads(2)
    runs = [train(), train()]
    if not os.fork():
        go_on(*runs[0])
        os._exit(0 if (runs[0][0].detach().numpy() == 0.5).all() else 1)
    assert os.wait()[1] == 0
    threads = [threading.Thread(target=go_on, args=run) for run in runs]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    print(all(weight.eq(0.5).all() for weight, _ in runs))
"""


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_a_forked_child_and_two_threads_after_a_parallel_step(layer):
    assert finish(python(FORK, NUMBA_THREADING_LAYER=layer))[0].strip() == "True"
