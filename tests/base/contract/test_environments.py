"""What happens around a step, in new processes: forks, missing libraries and bad caches."""

import pytest
from problem import DEVICE
from processes import Forked, finish, python

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="about the CPU executor")

TRAIN = """
    import sys, warnings, torch
    sys.modules.update(dict.fromkeys(sys.argv[1:]))
    before = set(sys.modules)
    import coinstep
    assert not {"numba", "matplotlib", "triton"} & (set(sys.modules) - before)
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
    racing = [Forked(TRAIN, **env) for _ in range(2)]
    assert [outcome(process) for process in racing] == [("numba", 0)] * 2
    compiled = list(tmp_path.glob("cache/*/__pycache__/*.nb?"))
    assert compiled
    for path in compiled:
        # Damage in the middle leaves a file readable, and its machine code wrong.
        data = path.read_bytes()
        path.write_bytes(
            data[:40] if path.suffix == ".nbi" else data[:600] + bytes(900) + data[1500:]
        )
        if path.suffix == ".nbi" and "drive" not in path.name:
            path.write_bytes(data)
    assert outcome(Forked(TRAIN, **env)) == ("numba", 1)
    for path in tmp_path.glob("cache/*/*.py"):
        path.write_text("raise SystemExit(3)")
    assert outcome(Forked(TRAIN, **env)) == ("numba", 0)


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert outcome(Forked(TRAIN, COINSTEP_CACHE_DIR=str(tmp_path / "file/cache"))) == ("numba", 1)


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
    assert finish(Forked(FORK, NUMBA_THREADING_LAYER=layer))[0].strip() == "True"


HALVES = """
    import torch, coinstep
    weight = torch.ones(1000, dtype=torch.float16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    coinstep.SGD([weight], lr=0.25).step()
    print(weight.eq(0.75).all().item())
"""


@pytest.mark.parametrize("env", [{"NUMBA_CPU_NAME": "generic"}, {"NUMBA_ENABLE_AVX": "0"}], ids=str)
def test_float16_trains_whatever_processor_numba_compiles_for(env):
    assert finish(Forked(HALVES, **env))[0].strip() == "True"


NO_PRIVATE_NAMES = """
    import torch, torch._dynamo
    from torch._C._dynamo import guards
    from problem import assert_equal, descend, weights

    gone = {
        guards: ["TensorGuards"],
        torch: ["_disable_dynamo", *(name for name in dir(torch) if name.startswith("_foreach"))],
        torch._C: ["_DisableAutocast", "_disabled_torch_function_impl"],
        torch._utils: ["_flatten_dense_tensors", "_unflatten_dense_tensors"],
        torch.autograd: ["_profiler_enabled"],
    }
    theirs = descend(torch.optim.AdamW(weights(), amsgrad=True), 3)
    for module, names in gone.items():
        for name in names:
            delattr(module, name)
    import coinstep
    from table import TABLE

    mine = descend(coinstep.AdamW(weights(), amsgrad=True, executor="torch"), 3)
    torch.testing.assert_close(mine, theirs)
    for row in TABLE:
        both = [row(weights(dtype=torch.float64), executor=e) for e in ("auto", "torch")]
        torch.testing.assert_close(*(descend(each, 3) for each in both), rtol=1e-3, atol=1e-3)
"""


def test_it_trains_alike_when_torch_has_dropped_its_private_names():
    finish(Forked(NO_PRIVATE_NAMES))


WHOLE_TABLE = """
    import os, sys, torch
    sys.modules.update(dict.fromkeys(sys.argv[1:]))
    from problem import descend, distance, weights
    from table import TABLE

    def learn(optimizers):
        return all(distance(descend(each, 5)) < distance(weights()) for each in optimizers)

    torch.set_num_threads(1)
    optimizers = [row(weights()) for row in TABLE]
    assert learn(optimizers)
    if not os.fork():
        os._exit(not learn(optimizers))
    print(os.wait()[1])
"""


def test_every_optimizer_trains_and_forks_with_no_compiler_no_numba_or_a_damaged_cache(tmp_path):
    env = {"COINSTEP_CACHE_DIR": str(tmp_path), "PATH": "", "CC": "/none"}
    assert outcome(python(WHOLE_TABLE, "numba", "triton", **env)) == ("0", 1)
    assert outcome(Forked(WHOLE_TABLE, **env)) == ("0", 0)
    for path in sorted(tmp_path.glob("*/__pycache__/*.nbc"))[::4]:
        data = path.read_bytes()
        path.write_bytes(data[:600] + bytes(900) + data[1500:])
    assert outcome(Forked(WHOLE_TABLE, **env)) == ("0", 1)
