"""What each rank does in the distributed tests. Every scenario returns whole tensors."""

import os
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from problem import noise, through_file, weights
from table import TABLE
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

HALF, STEPS = 5, 10


def build(dtype=torch.float64):
    """Seven rows shard unevenly, and the last layer's single row leaves a shard empty."""
    torch.manual_seed(0)
    layers = nn.Linear(6, 7), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 1)
    return nn.Sequential(*layers).to(dtype)


def train(model, optimizer, steps, *, share=slice(None), plain=(), spoil=None):
    dtype = next(model.parameters()).dtype
    for step in steps:
        x = noise((12, 6), step, dtype)[share]
        optimizer.zero_grad()
        loss = (model(x) - x.sum(1, keepdim=True).sin()).square().mean()
        loss.backward()
        for param in plain:
            dist.all_reduce(param.grad)
            param.grad /= dist.get_world_size()
        if step == spoil:
            # After the averaging, which would have spread it to all ranks.
            grad = model[1].weight.grad
            (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = torch.nan
        optimizer.step()
    return whole_copies(model.parameters())


def whole_copies(params):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for p in params]


def my_share():
    return slice(dist.get_rank(), None, dist.get_world_size())


def sharded(row, mesh=None):
    """The first layer stays a plain tensor, whose gradient is averaged by hand."""
    model = build()
    plain = list(model[0].parameters())
    fully_shard(
        model,
        mesh=mesh or init_device_mesh("cpu", (dist.get_world_size(),)),
        ignored_params=set(plain),
    )
    return model, row(model.parameters()), {"share": my_share(), "plain": plain}


def ddp(row, folder):
    results = []
    for dtype in torch.float32, torch.bfloat16:
        model = nn.parallel.DistributedDataParallel(build(dtype), gradient_as_bucket_view=True)
        torch.manual_seed(dist.get_rank())
        results += train(model, row(model.parameters()), range(STEPS), share=my_share())
    return results


def fsdp(row, folder):
    model, optimizer, options = sharded(row)
    train(model, optimizer, range(HALF), **options)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=folder / row.name)
    return train(model, optimizer, range(HALF, STEPS), **options)


def hybrid_mesh(row, folder):
    names = {"mesh_dim_names": ("replicate", "shard")}
    model, optimizer, options = sharded(row, init_device_mesh("cpu", (2, 2), **names))
    return train(model, optimizer, range(STEPS), **options)


def load(model, optimizer, path):
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )


def resume(row, folder):
    model, optimizer, options = sharded(row)
    load(model, optimizer, folder / row.name)
    return train(model, optimizer, range(HALF, STEPS), **options)


def zero(row, folder):
    options = {"lr": 1.0, **row.options, **({"fsdp_in_use": True} if row.name == "Prodigy" else {})}

    def start():
        model = nn.parallel.DistributedDataParallel(build())
        return model, ZeroRedundancyOptimizer(model.parameters(), row.cls, **options)

    model, optimizer = start()
    train(model, optimizer, range(HALF), share=my_share())
    optimizer.consolidate_state_dict()
    saved = [
        through_file((model.state_dict(), optimizer.state_dict())) if not dist.get_rank() else None
    ]
    dist.broadcast_object_list(saved)
    unbroken = train(model, optimizer, range(HALF, STEPS), share=my_share())
    model, optimizer = start()
    model.load_state_dict(saved[0][0])
    optimizer.load_state_dict(saved[0][1])
    return unbroken, train(model, optimizer, range(HALF, STEPS), share=my_share())


def bad_shard(row, folder):
    if row.free:
        model, optimizer, options = sharded(row)
        spoil = 3 if dist.get_rank() else None
        return train(model, optimizer, range(STEPS), spoil=spoil, **options)
    return None


def train_wide(row, sharded):
    """Two matrices in one stack, one that Auto multiplies by slabs, experts, and an empty shard."""
    shapes = [(257, 260), (257, 260), (400, 330), (3, 24, 24), (1, 7, 5)]
    params, grads = weights(shapes, torch.float64), partial(noise, dtype=torch.float64)
    place = (
        partial(distribute_tensor, device_mesh=init_device_mesh("cpu", (2,)), placements=[Shard(0)])
        if sharded
        else torch.clone
    )
    optimizer = row(params := [nn.Parameter(place(param.detach())) for param in params])
    for step in range(6):
        for param in params:
            param.grad = param.detach() + place(grads(param.shape, step))
        counting = CommDebugMode() if sharded and step == 5 else nullcontext()
        with counting as sent, patch("coinstep._base.matrices.HUGE_ON_CPU", 1 << 17):
            optimizer.step()
    assert not sharded or 0 < sent.get_total_counts() <= 2 * 4, sent.get_comm_counts()
    with getattr(optimizer, "averaged", nullcontext)():
        return whole_copies(params)


def collectives_for_a_huge_matrix(row, folder):
    if row.name not in ("Auto", "Muon"):
        return None
    place = partial(distribute_tensor, device_mesh=init_device_mesh("cpu", (2,)))
    weight = nn.Parameter(place(noise((400, 330), 0), placements=[Shard(0)]))
    weight.grad, optimizer = weight.detach().sin(), row([weight])
    for _ in range(2):
        with CommDebugMode() as sent, patch("coinstep._base.matrices.HUGE_ON_CPU", 1 << 17):
            optimizer.step()
    return sent.get_total_counts()


def wide(row, folder):
    return train_wide(row, sharded=True) if row.name in ("Auto", "Muon") else None


def early_ddp(row, folder):
    """DDP averages a gradient after our hook has used it, so the replicas would part."""
    if row.name != "AdamW":
        return None
    optimizer = row((model := nn.parallel.DistributedDataParallel(build())).parameters())
    optimizer.step_in_backward()
    try:
        train(model, optimizer, [0], share=my_share())
    except RuntimeError as error:
        return "already applied and freed" in str(error)
    return False


def refused(run):
    """Gives the error's message in a list, where the optimizer refuses flattened weights."""

    def scenario(row, folder):
        try:
            return run(row, folder)
        except RuntimeError as error:
            if "flattened" in str(error):
                return ["FSDP2" in str(error)]
            raise

    return scenario


def under_fsdp1(row, folder, **options):
    def start():
        model = FullyShardedDataParallel(build(), device_id=torch.device("cpu"), **options)
        return model, for_flat_shards(row)(model.parameters())

    def finish(model, optimizer):
        train(model, optimizer, range(HALF, STEPS), share=my_share())
        with FullyShardedDataParallel.summon_full_params(model):
            return whole_copies(model.parameters())

    model, optimizer = start()
    train(model, optimizer, range(HALF), share=my_share())
    # FSDP1 gathers every state into one buffer, and counts on the move to the CPU to copy it.
    with patch.object(torch.Tensor, "cpu", lambda tensor: tensor.clone()):
        states = model.state_dict(), FullyShardedDataParallel.optim_state_dict(model, optimizer)
    saved = [through_file(states)]
    dist.broadcast_object_list(saved)
    unbroken = finish(model, optimizer)
    model, optimizer = start()
    model.load_state_dict(saved[0][0])
    local = FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, saved[0][1])
    optimizer.load_state_dict(local)
    return unbroken, finish(model, optimizer)


def for_flat_shards(row):
    """COCOB can't see whether flattened weights are fresh."""
    return partial(row, wealth=1) if row.name == "COCOB" else row


def under_deepspeed(row, folder, stage):
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), DS_ACCELERATOR="cpu")
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    import deepspeed

    # It would compile a faster all-reduce, which takes a minute. Without it, gloo's is used.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

    def start():
        model = build(torch.float32)
        config = {"train_micro_batch_size_per_gpu": 6, "zero_allow_untested_optimizer": True}
        config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000}
        config["zero_optimization"] |= {"allgather_bucket_size": 1000}
        config["gradient_clipping"] = 0.0
        optimizer = for_flat_shards(row)(two_groups(model, row))
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], optimizer

    def go(engine, steps):
        for step in steps:
            x = noise((12, 6), step)[my_share()]
            engine.backward((engine(x) - x.sum(1, keepdim=True).sin()).square().mean())
            engine.step()
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            return whole_copies(engine.parameters())

    engine, optimizer = start()
    go(engine, range(HALF))
    engine.save_checkpoint(path := folder / f"deepspeed-{stage}-{row.name}")
    unbroken = go(engine, range(HALF, STEPS))
    counts = {float(s[key]) for s in optimizer.state.values() for key in s.keys() & {"taken", "k"}}
    assert counts <= {STEPS}, counts
    (engine := start()[0]).load_checkpoint(path)
    return unbroken, go(engine, range(HALF, STEPS))


def two_groups(model, row):
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return [{"params": matrices}, {"params": vectors, "lr": row.lr / 2}]


fsdp1 = refused(under_fsdp1)
fsdp1_with_views = refused(partial(under_fsdp1, use_orig_params=True))
deepspeed_2, deepspeed_3 = (refused(partial(under_deepspeed, stage=stage)) for stage in (2, 3))


def main():
    """The ranks are forked, so that they share the imports."""
    folder, ranks, *names = sys.argv[1:]
    args = Path(folder), int(ranks), names
    torch.multiprocessing.start_processes(run_rank, args, int(ranks), start_method="fork")


def run_rank(rank, folder, ranks, names):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store{ranks}"), ranks)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
    )
    results = {}
    for name in names:
        for row in TABLE:
            try:
                results[name, row.name] = globals()[name](row, folder)
            except Exception:
                results[name, row.name] = traceback.format_exc()
    torch.save(results, folder / f"{rank}of{ranks}.pt")
    dist.destroy_process_group()
