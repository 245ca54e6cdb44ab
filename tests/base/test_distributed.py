"""Real processes on gloo, over loopback. `ranks.py` holds what they run."""

import socket
import sys
from pathlib import Path

import pytest
import ranks
import torch
from problem import assert_equal, assert_moves_alike
from processes import Forked, finish
from ranks import HALF, STEPS, build, train
from table import FREE, TABLE, over
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
FLATTENED = ["fsdp1", "fsdp1_with_views", "deepspeed_2", "deepspeed_3"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


def launch(folder, count, *scenarios):
    finish(Forked("import ranks; ranks.main()", folder, count, *scenarios, **LOOPBACK))
    results = [torch.load(folder / f"{rank}of{count}.pt") for rank in range(count)]

    def of(scenario, row):
        found = [result[scenario, row.name] for result in results]
        for each in found:
            assert not isinstance(each, str), each
            assert_equal(each, found[0])
        return found[0]

    return of


@pytest.fixture(scope="module")
def two(folder):
    return launch(
        folder,
        2,
        "ddp",
        "fsdp",
        "resume",
        "zero",
        "bad_shard",
        "early_ddp",
        "wide",
        "collectives_for_a_huge_matrix",
        *FLATTENED,
    )


@pytest.fixture(scope="module")
def four(folder, two):
    return launch(folder, 4, "resume", "hybrid_mesh")


def alone(row, steps=range(STEPS)):
    return train(model := build(), row(model.parameters()), steps)


def assert_alike(row, actual, expected):
    """Muon's products are float32 at best, and the order of their sums follows the stacking."""
    assert_close(actual, expected, **({"rtol": 0, "atol": 1e-5} if row.name == "Muon" else {}))


@over([row for row in TABLE if row.name in ("Auto", "Muon")])
def test_large_matrices_experts_and_the_average_are_as_in_one_process(row, two):
    start = ranks.weights([p.shape for p in two("wide", row)], torch.float64)
    expected, tolerance = ranks.train_wide(row, sharded=False), 0.02 if row.name == "Muon" else 1e-7
    assert_moves_alike(two("wide", row), expected, start, tolerance)


@over([row for row in TABLE if row.name in ("Auto", "Muon")])
def test_a_huge_matrix_takes_at_most_two_collectives(row, two):
    assert 0 < two("collectives_for_a_huge_matrix", row) <= 2


@over(TABLE)
def test_ddp_replicas_stay_bit_equal(row, two):
    trained = two("ddp", row)
    assert not torch.equal(trained[0], build(torch.float32)[0].weight)


@over(TABLE)
def test_fsdp_equals_one_process(row, two):
    assert_alike(row, two("fsdp", row), alone(row))


@over(TABLE)
def test_two_replicas_of_two_shards_equal_one_process(row, four):
    assert_alike(row, four("hybrid_mesh", row), alone(row))


@over(TABLE)
def test_a_distributed_checkpoint_resumes_on_as_many_ranks_bit_equal(row, two):
    assert_equal(two("resume", row), two("fsdp", row))


@over(TABLE)
def test_a_checkpoint_from_two_ranks_resumes_on_four(row, four):
    assert_alike(row, four("resume", row), alone(row))


@over(TABLE)
def test_a_checkpoint_from_two_ranks_resumes_in_one_process(row, folder, two):
    optimizer = row((model := build()).parameters())
    ranks.load(model, optimizer, folder / row.name)
    assert_alike(row, train(model, optimizer, range(HALF, STEPS)), alone(row))


@over(TABLE)
def test_zero_redundancy_resumes_bit_equal(row, two):
    unbroken, resumed = two("zero", row)
    assert_equal(resumed, unbroken)
    # Each rank's optimizer sees only its own parameters, and KT finds a step size for those.
    if row.name != "KT":
        assert_alike(row, unbroken, alone(row))


@over(TABLE)
@pytest.mark.parametrize("scenario", FLATTENED)
def test_flattened_weights_train_and_resume_or_are_refused(row, scenario, two):
    if row.name in ("Auto", "Muon"):
        assert two(scenario, row) == [True]
        return
    unbroken, resumed = two(scenario, row)
    assert_equal(resumed, unbroken)
    make = ranks.for_flat_shards(row)
    if "fsdp1" in scenario:
        assert_close(unbroken, alone(make))
    # Each of DeepSpeed's flat tensors finds a step size of its own, as under prodigyopt.
    elif row.name not in ("KT", "Prodigy"):
        model = build(torch.float32)
        expected = train(model, make(ranks.two_groups(model, row)), range(STEPS))
        assert_close(unbroken, expected, rtol=1e-4, atol=1e-4)
    else:
        assert not any(map(torch.equal, unbroken, build(torch.float32).parameters()))


@over([row for row in TABLE if row.name == "AdamW"])
def test_stepping_in_the_backward_pass_raises_under_ddp(row, two):
    assert two("early_ddp", row) is True


@over(FREE)
def test_a_nan_in_one_ranks_shard_is_skipped_by_all(row, two):
    with pytest.warns(UserWarning, match="skipped"):
        expected = train(model := build(), row(model.parameters()), range(STEPS), spoil=3)
    assert_close(two("bad_shard", row), expected)


def test_the_example_resumes_on_another_number_of_ranks(tmp_path):
    def loss_on(count):
        with socket.create_server(("127.0.0.1", 0)) as free:
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        env |= {"WORLD_SIZE": str(count), **LOOPBACK}
        example = Path(__file__).parents[2] / "examples/distributed.py"
        code = f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')"
        processes = [Forked(code, tmp_path, RANK=str(rank), **env) for rank in range(count)]
        outputs = [finish(process)[0] for process in processes]
        return float(outputs[0].split()[-1])

    first = loss_on(2)
    assert loss_on(1) < 0.8 * first
