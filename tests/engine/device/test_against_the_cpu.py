"""An accelerator's path gives the CPU's results. `test_second_device.py` runs this file."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from problem import (
    DEVICE,
    assert_equal,
    copies,
    descend,
    distance,
    set_grads,
    through_file,
    weights,
)
from table import FREE, TABLE, over
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

pytestmark = [
    pytest.mark.skipif(DEVICE == "cpu", reason="needs a second device"),
    pytest.mark.filterwarnings("ignore:.*(skipped a step|limited the influence|distributed is)"),
]
SHAPES = [(6, 5), (5,), (4, 5), ()]
DEVICES = 2 if DEVICE != "cuda" else torch.cuda.device_count()
PLACES = {
    "one device": [f"{DEVICE}:0"] * 4,
    "two devices": [f"{DEVICE}:0", f"{DEVICE}:{min(DEVICES - 1, 1)}"] * 2,
    "a device and the CPU": [f"{DEVICE}:0", "cpu", "cpu", f"{DEVICE}:0"],
    "the CPU and a device": ["cpu", f"{DEVICE}:0"] * 2,
}


def run(row, places, scales, tensor_rate=False):
    """How far the weights move, with the gradients of a bowl times each of `scales` in turn."""
    start = [param.detach().cpu() for param in weights(SHAPES)]
    params = [nn.Parameter(x.to(place, copy=True)) for x, place in zip(start, places, strict=True)]
    rate = torch.full((), row.lr, device=places[0]) if tensor_rate else row.lr
    optimizer = row(params, lr=rate, **({"d0": 0.01} if row.name == "Prodigy" else {}))
    for step, scale in enumerate(scales):
        optimizer.state.clear() if scale == "clear" else None
        random = torch.Generator().manual_seed(step)
        for number, param in enumerate(params):
            grad = param.detach().cpu() - 1 + torch.randn(param.shape, generator=random)
            idle = scale == "idle" and number != 2
            factor = 1 if isinstance(scale, str) else scale
            param.grad = None if idle else (factor * grad).to(param.device)
        optimizer.step()
    return torch.cat([(p.detach().cpu() - x).flatten() for p, x in zip(params, start, strict=True)])


def assert_as_on_the_cpu(row, places, scales, **options):
    moves, expected = run(row, places, scales, **options), run(row, ["cpu"] * 4, scales)
    tolerance = 0.05 if row.name == "Muon" else 1e-3
    assert (moves - expected).norm() < tolerance * expected.norm()


@over(TABLE)
@pytest.mark.parametrize("places", PLACES)
def test_a_model_on(row, places):
    # An idle matrix's turns to be refreshed go by its batch, and so by its device.
    scales = [1, 1, 1 if row.name == "Auto" and "CPU" in places else "idle", 1, 1]
    assert_as_on_the_cpu(row, PLACES[places], scales, tensor_rate="two" in places)


@over(FREE)
@pytest.mark.parametrize(
    "scales",
    [[math.nan], [0], [1e4], [1, 1e4], [math.nan] * 17, [1, 1, "clear"]],
    ids=["nan", "zero", "wild", "spike", "many void steps", "cleared state"],
)
def test_a_bad_start(row, scales):
    assert_as_on_the_cpu(row, PLACES["one device"], [*scales, *[1] * 6])


@over(FREE)
def test_the_warning_and_the_error_for_nans_arrive(row):
    optimizer = row(weights([(3,)]))
    with pytest.warns(UserWarning, match="skipped"), pytest.raises(FloatingPointError):
        descend(optimizer, 70, scale=math.nan)


@over(TABLE)
def test_a_distributed_checkpoint_loads_into_a_fresh_optimizer(row, tmp_path):
    optimizer = row(model := nn.ParameterList(weights()))
    twin = nn.ParameterList(copies(descend(optimizer, 3)))
    writer = dcp.FileSystemWriter(tmp_path, per_thread_copy_ahead=0)
    dcp.save(through_file(get_optimizer_state_dict(model, optimizer)), storage_writer=writer)
    saved = through_file(get_optimizer_state_dict(twin, resumed := row(twin)))
    dcp.load(saved, checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, resumed, saved)
    assert_equal(descend(resumed, 2, start=3), descend(optimizer, 2, start=3))


@over(TABLE)
def test_it_goes_on_after_lightning_has_moved_its_state(row):
    optimizer, control = row(weights()), row(weights())
    descend(optimizer, 3)
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    for state in optimizer.state.values():
        state.update({key: value.to(DEVICE) for key, value in state.items() if key != "step"})
    assert_equal(descend(optimizer, 2, start=3), descend(control, 5))


@over(TABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_step_waits_for_the_device_and_it_learns(row, dtype):
    if DEVICE != "sim":
        pytest.skip("test_accelerator.py asks a real GPU")
    from stand_in import Seen

    options = {"d0": 0.01} if row.name == "Prodigy" else {}
    optimizer, waits = row(params := weights(dtype=dtype), **options), 0
    for step in range(5):
        set_grads(params, step)
        waits -= Seen.waits
        optimizer.step()
        waits += Seen.waits
    assert waits == 0
    assert distance(params) < distance(weights(dtype=dtype))
