"""Checkpoints that format 1's Auto wrote, by each way in which they can arrive."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from problem import DEVICE, descend, distance, fit, network
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import coinstep

FOLDER = Path(__file__).parents[1] / "checkpoints"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def by_load_state_dict(model, optimizer, saved, folder):
    optimizer.load_state_dict(saved)


def as_zero_redundancy_does(model, optimizer, saved, folder):
    (group,) = optimizer.param_groups
    group.update({key: value for key, value in saved["param_groups"][0].items() if key != "params"})
    optimizer.state.update(zip(group["params"], saved["state"].values(), strict=True))


def from_a_distributed_checkpoint(model, optimizer, saved, folder):
    names = [name for name, _ in model.named_parameters()]
    named = {
        "state": dict(zip(names, saved["state"].values(), strict=True)),
        "param_groups": [{**saved["param_groups"][0], "params": names}],
    }
    dcp.save({"model": model.state_dict(), "optimizer": named}, checkpoint_id=folder / "old")
    # The changelog's upgrade step.
    dcp_to_torch_save(folder / "old", folder / "whole.pt")
    whole = torch.load(folder / "whole.pt")
    optimizer.load_state_dict(whole["optimizer"])


@pytest.mark.parametrize(
    "load", [by_load_state_dict, as_zero_redundancy_does, from_a_distributed_checkpoint]
)
def test_a_run_trains_on_with_no_jump_in_the_loss(load, tmp_path):
    """The run had `total_steps=300` and `lr=0.5`, and was saved after 100 steps."""
    saved = torch.load(FOLDER / "auto-1-in-mid-run.pt", weights_only=True, map_location=DEVICE)
    (model := network()).load_state_dict(saved["model"])
    optimizer = coinstep.Auto(model.parameters())
    load(model, optimizer, saved["optimizer"], tmp_path)
    losses, then = (
        [fit(model, optimizer, 1, start=s) for s in range(100, 300)],
        saved["later_losses"],
    )
    assert max(losses[:30]) < 1.1 * max(then[:30])
    assert losses[-1] < 1.1 * then[-1]
    assert optimizer.state[model[0].weight]["taken"] == 300


def test_the_step_size_carries_over_in_every_precision():
    for saved in torch.load(FOLDER / "1" / "Auto.pt", weights_only=True, map_location=DEVICE):
        optimizer = coinstep.Auto(params := [nn.Parameter(tensor) for tensor in saved["weights"]])
        optimizer.load_state_dict(saved["optimizer"])
        size = saved["optimizer"]["param_groups"][0]["step_size"]
        assert optimizer.step_sizes() == pytest.approx([size / 2])
        before = distance(params)
        with optimizer.averaged():
            assert distance(params) == before
        assert distance(descend(optimizer, 10, start=9)) < before
