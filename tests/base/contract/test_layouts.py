import os

import pytest
import torch
from problem import (
    DEVICE,
    FUSED,
    assert_equal,
    copies,
    descend,
    noise,
    on_real_devices,
    set_grads,
    weights,
)
from table import CONTRACT, over
from torch import nn
from torch.testing import assert_close

import coinstep

SHAPE = (6, 4, 3, 2)
VIEWS = {
    "transposed": lambda buffer: buffer[8:152].view(2, 3, 4, 6).permute(3, 2, 1, 0),
    "channels_last": lambda buffer: buffer[8:152].view(6, 3, 2, 4).permute(0, 3, 1, 2),
    "sliced": lambda buffer: buffer[:288].view(6, 4, 3, 4)[..., 1:3],
    "misaligned": lambda buffer: buffer[1:145].view(SHAPE),
}
# Matrix products in bfloat16 magnify the last bit of their input.
CLOSE = {"rtol": 2e-3, "atol": 2e-3}


def laid_out(layout, values):
    buffer = torch.full((300,), 7.0, device=DEVICE)
    return buffer, VIEWS[layout](buffer).copy_(values.detach())


@over(CONTRACT)
@pytest.mark.parametrize("layout", VIEWS)
def test_any_weight_layout_trains_alike_and_spares_its_neighbours(make, layout):
    (plain,) = weights([SHAPE])
    buffer, view = laid_out(layout, plain)
    assert_close(descend(make([nn.Parameter(view)]), 5), descend(make([plain]), 5), **CLOSE)
    view.fill_(7)
    assert buffer.eq(7).all()


@over(CONTRACT)
@pytest.mark.parametrize("layout", VIEWS)
def test_gradients_and_loaded_state_may_be_laid_out_differently(make, layout):
    plain = make(weights([SHAPE]))
    odd = make(params := copies(descend(plain, 3)))
    saved = plain.state_dict()
    entry = saved["state"][0].items()
    saved["state"] = {0: {k: laid_out(layout, v)[1] if v.shape == SHAPE else v for k, v in entry}}
    odd.load_state_dict(saved)
    for step in range(3, 8):
        set_grads(params, step)
        if step % 2:
            params[0].grad = laid_out(layout, params[0].grad)[1]
        odd.step()
    assert_close(params, descend(plain, 5, start=3), **CLOSE)


@over(CONTRACT)
def test_a_broadcast_gradient_is_read_as_such(make):
    (a,), (b,) = weights([(6, 5)]), weights([(6, 5)])
    a.grad = noise((5,), 0).expand(6, 5)
    b.grad = a.grad.contiguous()
    make([a]).step(), make([b]).step()
    assert_close(a, b)


@over(CONTRACT)
def test_empty_and_scalar_tensors_anywhere(make):
    params = weights([(0,), (), (3, 0), (6, 5), (), (0, 4), (1, 1)])
    before = copies(params)
    descend(make(params), 10)
    assert all(
        (param != old).any() for param, old in zip(params, before, strict=True) if param.numel()
    )
    assert descend(make(weights([(0,)])), 2)[0].shape == (0,)


@over(CONTRACT)
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}], ids=["plain", "decay"])
@on_real_devices
def test_sparse_gradients_give_what_dense_ones_do(make, options):
    sparse, dense = weights([(10, 3), (4,)]), weights([(10, 3), (4,)])
    optimizers = make(sparse, **options), make(dense, **options)
    for step, rows in enumerate([[1, 4, 1], [7, 4, 4], [], [0, 9, 1], [2]]):
        set_grads(sparse, step), set_grads(dense, step)
        index = torch.tensor([rows], dtype=torch.long, device=DEVICE)
        grad = torch.sparse_coo_tensor(
            index, noise((len(rows), 3), step), (10, 3), check_invariants=True
        )
        sparse[0].grad, dense[0].grad = grad, grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(sparse, dense)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "COCOB"])
@on_real_devices
def test_sparse_steps_never_make_the_gradient_dense(name, executor, monkeypatch):
    table = nn.Embedding(1000, 4, sparse=True, device=DEVICE)
    before = table.weight.detach().clone()
    optimizer = getattr(coinstep, name)(table.parameters(), executor=executor)
    monkeypatch.setattr(torch.Tensor, "to_dense", None)
    for _ in range(3):
        optimizer.zero_grad()
        table(torch.tensor([3, 5, 3], device=DEVICE)).sum().backward()
        optimizer.step()
    assert (table.weight != before).any(1).nonzero().flatten().tolist() == [3, 5]


@over([row for row in CONTRACT if not row.free])
@on_real_devices
def test_a_wrapper_subclass_is_never_taken_for_raw_memory(row):
    from torch.testing._internal.two_tensor import TwoTensor

    (plain,) = weights([(5,)])
    wrapped = nn.Parameter(TwoTensor(plain.detach().clone(), plain.detach().clone()))
    plain.grad = noise((5,), 1)
    wrapped.grad = TwoTensor(plain.grad.clone(), plain.grad.clone())
    row([plain]).step(), row([wrapped]).step()
    assert_close([wrapped.a, wrapped.b], [plain.data, plain.data])


@on_real_devices
def test_thread_count_does_not_change_a_bit(two_threads):
    shapes = [(300, 301), (17,), (70000,)]
    threaded = descend(coinstep.Prodigy(weights(shapes)), 4)
    torch.set_num_threads(1)
    assert_equal(threaded, descend(coinstep.Prodigy(weights(shapes)), 4))


def test_tensors_larger_than_a_piece_match_torch(executor):
    def wide():
        (rows,), (columns,) = weights([(3, 300_000)]), weights([(600, 700)])
        return [rows, nn.Parameter(columns.detach().t())]

    mine, theirs = coinstep.Adam(wide(), executor=executor), torch.optim.Adam(wide())
    assert_close(descend(mine, 2), descend(theirs, 2))


def has_room(gigabytes):
    if DEVICE == "cuda":
        return torch.cuda.mem_get_info()[0] > gigabytes * 1e9
    return (
        DEVICE == "cpu"
        and os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") > gigabytes * 1e9
    )


@pytest.mark.skipif(os.name != "posix" or not has_room(20), reason="needs 20 GB of memory")
def test_a_tensor_of_over_two_billion_elements():
    weight = nn.Parameter(torch.ones(2**31 + 70_000, dtype=torch.bfloat16, device=DEVICE))
    # The weight serves as its own gradient, which halves the memory.
    weight.grad = weight.detach()
    coinstep.SGD([weight], lr=0.5, executor=FUSED).step()
    assert [bound.item() for bound in torch.aminmax(weight.detach())] == [0.5, 0.5]
