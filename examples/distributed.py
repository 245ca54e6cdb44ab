"""FSDP2 with a distributed checkpoint. Run it again, on any number of ranks, and it resumes.

torchrun --standalone --nproc-per-node 2 examples/distributed.py CHECKPOINT_FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import coinstep


def main(folder: Path) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    x = torch.randn(240, 8)[rank::ranks]
    y = x.sum(1, keepdim=True).sin()
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = coinstep.Auto(model.parameters(), total_steps=60)

    def checkpoint() -> dict:
        weights, state = get_state_dict(model, optimizer)
        return {"model_state_dict": weights, "optim_state_dict": state}

    if (folder / ".metadata").exists():
        dcp.load(saved := checkpoint(), checkpoint_id=folder)
        set_state_dict(model, optimizer, **saved)

    for _ in range(30):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()

    dcp.save(checkpoint(), checkpoint_id=folder)
    if rank == 0:
        print(f"loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
