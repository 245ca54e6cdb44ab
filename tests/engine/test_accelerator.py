"""The GPU's code paths. Without a GPU, Triton's interpreter and compiler stand in for one."""

import json
import math

import pytest
import torch
from problem import (
    DEVICE,
    assert_equal,
    assert_moves_alike,
    copies,
    descend,
    noise,
    set_grads,
    weights,
)
from processes import finish, python
from table import FREE, TABLE, over
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import coinstep
from coinstep._engine import householder, launch, orthonormalize

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
off_gpu = pytest.mark.skipif(DEVICE != "cpu", reason="stands in for a GPU")


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    """A test of Triton would also pass on the executor that takes over from a faulty kernel."""
    monkeypatch.setattr("coinstep._engine.launch.faults", faults := [])
    yield
    assert not faults


@over(TABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_triton_follows_torch(row, dtype):
    start = weights([(33, 40), (0,), (7,)], dtype)
    options = {"d0": 0.01} if row.name == "Prodigy" else {}
    runs = [descend(row(copies(start), executor=e, **options), 3) for e in ("triton", "torch")]
    assert coinstep._engine.choose("triton", DEVICE).executor == "triton"
    assert_moves_alike(*runs, start, 0.03 if dtype.itemsize == 2 or row.name == "Muon" else 1e-4)


@over(TABLE)
def test_an_empty_tensor_beside_one_that_no_kernel_can_address(row):
    def run(executor):
        params = [*weights([(0,)]), nn.Parameter(noise((12,), 0)[::2])]
        return descend(row(params, executor=executor), 2)

    assert_close(run("triton"), run("torch"), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_triton_crosses_chunks_and_stays_inside_its_tensor(offset):
    buffer, size = torch.full((20_000,), 7.0, device=DEVICE), 16384 + 2048 + 5
    view = buffer[4 + offset :][:size].copy_(noise((size,), 0))
    theirs = descend(torch.optim.AdamW([nn.Parameter(view.clone())], amsgrad=True), 2)
    mine = descend(coinstep.AdamW([nn.Parameter(view)], amsgrad=True, executor="triton"), 2)
    assert_close(mine, theirs)
    view.fill_(7)
    assert buffer.eq(7).all()


@off_gpu
@over(TABLE)
def test_scalars_kept_in_tensors_give_the_same_run(row, scalars_in_tensors):
    def run(executor):
        rate = torch.tensor(row.lr, dtype=torch.float64)
        optimizer = row(weights(dtype=torch.float64), lr=rate, executor=executor)
        scales = [1e4, 1, 1, math.nan, 1, 1] if row.free else [1, 1, 1]
        for step, scale in enumerate(scales):
            descend(optimizer, 1, start=step, scale=scale)
        rate.zero_()
        return descend(optimizer, 1)

    with pytest.warns(UserWarning, match="skipped|limited") if row.free else torch.enable_grad():
        expected = run("numba")
    scalars_in_tensors()
    assert_close(run("triton"), expected, rtol=1e-4, atol=1e-4)


@off_gpu
@over([row for row in TABLE if row.name not in ("Auto", "Muon")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_elementwise_step_takes_at_most_four_launches(
    row, dtype, scalars_in_tensors, monkeypatch
):
    from coinstep._engine import gpu

    class Launches(TorchDispatchMode):
        """Counts Triton's launches and torch's. A copy between host and device is not one."""

        def __init__(self):
            super().__init__()
            self.names = []

        def __call__(self, *args):
            self.names.append("triton")

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            name = operation.__name__
            if not (operation.is_view or "empty" in name or name.startswith("copy_")):
                self.names.append(name)
            return operation(*args, **(kwargs or {}))

    scalars_in_tensors()
    set_grads(params := weights([(6, 5), (5,), (3, 2)], dtype), 0)
    optimizer = row(params, executor="triton")
    for _ in range(3):
        optimizer.step()
    for name in "kernel", "count_kernel":
        monkeypatch.setattr(gpu, name, lambda *key: launches)
    with Launches() as launches:
        # The first step under a dispatch mode makes its plan anew.
        for _ in range(2):
            launches.names.clear()
            optimizer.step()
    assert 1 <= len(launches.names) <= 4, launches.names


@off_gpu
@over(FREE)
@pytest.mark.filterwarnings("ignore:.*skipped a step")
def test_a_nan_in_the_first_step_does_not_discredit_the_kernels(
    row, scalars_in_tensors, monkeypatch
):
    monkeypatch.setattr(launch, "_checked", set())
    scalars_in_tensors()
    descend(row(weights(), executor="triton"), 1, scale=math.nan)
    assert launch._checked


def test_auto_refuses_a_cuda_graph_before_any_write(monkeypatch):
    before = copies(descend(optimizer := coinstep.Auto(params := weights()), 3))
    monkeypatch.setattr("coinstep._base.per_tensor.capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="outside the graph"):
        optimizer.step()
    assert_equal(params, before)


@pytest.mark.parametrize("fault", ["raises", "mixes up its options"])
def test_a_kernel_that_fails_or_disagrees_is_never_used_and_is_reported_once(fault, monkeypatch):
    from coinstep._engine import gpu

    def faulty(*key):
        def kernel(*args):
            if fault == "raises":
                raise RuntimeError("no kernel image")
            sound(*key)(*args[:6], *args[:5:-1])

        return kernel

    sound = gpu.kernel
    monkeypatch.setattr(gpu, "kernel", faulty)
    monkeypatch.setattr(launch, "faults", [])
    monkeypatch.setattr(launch, "_checked", set())
    with pytest.warns(UserWarning, match="slower than usual: a fused kernel") as said:
        mine = descend(coinstep.AdamW(weights(), executor="triton"), 3)
    assert sum(warning.category is UserWarning for warning in said) == 1
    assert_close(mine, descend(torch.optim.AdamW(weights()), 3))


@pytest.mark.parametrize("size", [1, 2, 9, 16, 33, *([64, 100, 128, 129] * (DEVICE == "cuda"))])
def test_the_qr_kernel_gives_an_orthonormal_basis_that_makes_the_matrix_triangular(size):
    full = noise((size, size), size)
    faint = full[:, :1] @ full[:1] + 1e-4 * torch.linalg.qr(full).Q
    identity = torch.eye(size, device=DEVICE)
    stack = torch.stack([full, faint, identity, 0 * full, full * (full[0] > 0)])
    basis = orthonormalize(stack, "triton")
    assert householder.serves(stack) == (size <= 128)
    assert_close(basis.mT @ basis, identity.expand_as(stack), rtol=0, atol=1e-5)
    assert (basis.mT @ stack).tril(-1).abs().max() <= 1e-6 * stack.norm()
    assert_close(basis[0].abs(), torch.linalg.qr(full).Q.abs(), rtol=0, atol=1e-3)


def test_a_wrong_qr_kernel_is_never_used(monkeypatch):
    monkeypatch.setattr(householder, "orthonormalize", lambda stack: torch.linalg.qr(stack).Q.mT)
    monkeypatch.setattr(launch, "faults", [])
    monkeypatch.setattr(launch, "_checked", set())
    stack = noise((2, 5, 5), 0)
    with pytest.warns(UserWarning, match="a fused kernel disagreed"):
        assert_equal([orthonormalize(stack, "triton")], [torch.linalg.qr(stack).Q])


def test_triton_is_the_default_on_cuda():
    assert coinstep._engine.choose("auto", "cuda").executor == "triton"


@over(TABLE)
def test_triton_leaves_idle_tensors_alone(row):
    def run(executor):
        optimizer = row(params := weights([(6, 5), (4, 3), (5,)]), executor=executor)
        for step in range(3):
            optimizer.zero_grad()
            set_grads(params[step:], step)
            optimizer.step()
        return params

    assert_close(run("triton"), run("torch"), rtol=1e-3, atol=1e-3)


@over(TABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_step_reads_from_the_device(row, dtype):
    """A meta tensor holds no numbers, so any attempt to read one raises."""
    shapes = [(6, 5), (5,), (300, 257), (2, 30, 30)]
    params = [nn.Parameter(torch.empty(s, dtype=dtype, device="meta")) for s in shapes]
    optimizer = row(params)
    optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
    for _ in range(2):
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer.step()
    assert all(param._version > 0 for param in params)


QUICKLY = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
COMPILE = """
    import json, re, torch, triton
    from triton.backends.compiler import GPUTarget
    from problem import descend, weights
    from table import TABLE
    from coinstep._engine import eager, gpu, householder, scalars

    def ptx(kernel, **types):
        signature = {name: types.get(name, "*fp64") for name in kernel.function.arg_names}
        source = triton.compiler.ASTSource(kernel.function, signature)
        options = {"num_warps": kernel.warps}
        return triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]

    programs, run = {}, eager.TorchLane.run
    def spy(lane, program, *args):
        programs[program] = label
        return run(lane, program, *args)
    eager.TorchLane.run = spy
    # As on a GPU, the shared numbers go through kernels too.
    scalars.HOSTS.clear()
    for row in TABLE:
        halves = (torch.bfloat16, torch.float16) if row.name in ("AdamW", "COCOB") else ()
        for dtype in torch.float32, *halves:
            label = f"{row.name} {dtype}"
            descend(row(weights(dtype=dtype), executor="torch"), 1)
    found = []
    for program, label in programs.items():
        pointers = tuple(n % 2 == 0 for n in range(len(program.options)))
        numbers = {f"input{n}": "i64" for n, pointer in enumerate(pointers) if not pointer}
        text = ptx(gpu.kernel(program, pointers, True), addresses="*i64", chunks="*i64", **numbers)
        vector = r"[.]global\\S*[.](v4.b32|v2.b32|v2.b64)"
        wide = [len(re.findall(op + vector, text)) for op in ("ld", "st")]
        columns = [sum(value.op == "load" for value in program.values), len(program.stores)]
        approximate = re.findall(r"(?:div.full|sqrt.approx)\\S*.f32", text)
        found.append([label, wide, columns, approximate])
    integers = dict.fromkeys(["rows", "width", "column"], "i32")
    ptx(gpu.count_kernel(torch.float32, True), addresses="*i64", **integers)
    ptx(householder.kernel(64), matrices="*fp32", bases="*fp32", size="i32")
    print(json.dumps(found))
"""


@off_gpu
def test_every_kernel_compiles_for_sm_90_with_vector_loads_and_exact_arithmetic():
    kernels = json.loads(finish(python(COMPILE, TRITON_INTERPRET="0", **QUICKLY))[0])
    assert {label.split()[0] for label, *_ in kernels} >= {row.name for row in FREE} | {"AdamW"}
    for label, (loads, stores), (read, written), approximate in kernels:
        assert loads >= read, label
        assert stores >= written, label
        assert not approximate, label


@on_gpu
@over(TABLE)
def test_steps_on_a_gpu_never_wait_for_it(row):
    optimizer = row(params := weights(), executor="triton")
    descend(optimizer, 3)
    set_grads(params, 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(40):
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on_gpu
@over([row for row in TABLE if row.name != "Auto"])
def test_a_cuda_graph_replays_the_step_with_a_changing_rate(row):
    rates = [torch.tensor(row.lr, device=DEVICE) for _ in range(2)]
    graphed, plain = (row(weights(), lr=rate, executor="triton") for rate in rates)
    params, others = descend(graphed, 4), descend(plain, 4)
    start = copies(params)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    assert_equal(params, start)
    for step in range(4, 8):
        set_grads(others, step)
        torch._foreach_copy_([p.grad for p in params], [p.grad for p in others])
        torch._foreach_mul_(rates, 0.8)
        graph.replay(), plain.step()
    assert_moves_alike(params, others, start, 1e-3)


@on_gpu
@over(TABLE)
def test_training_goes_on_after_a_move_to_the_cpu(row):
    optimizer, control = (row(weights(dtype=torch.float64), executor="triton") for _ in range(2))
    params, others = descend(optimizer, 3), descend(control, 3)
    set_grads(others, 3)
    for param, other in zip(params, others, strict=True):
        param.grad, param.data = None, param.data.cpu()
        param.grad = other.grad.cpu()
    optimizer.step(), control.step()
    assert_close(params, others, rtol=1e-3, atol=1e-3, check_device=False)
