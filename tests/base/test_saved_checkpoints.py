"""Checkpoints written by releases, which every later release must open.

Run as a script, with `PYTHONPATH=tests/support`, it writes those that the current format lacks.
Never rewrite one: a new format gets a new folder, and a migration.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from problem import DEVICE, assert_moves_alike, copies, descend, through_file, weights
from table import TABLE
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

from coinstep._base.checkpoints import FORMAT

FOLDER = Path(__file__).parents[1] / "checkpoints"
ROWS = {row.name: row for row in TABLE}


GUARD = ["peak", "recent", "taken", "skipped"]
FORMAT_1 = {
    "COCOB": [*GUARD, "reach"],
    "KT": [*GUARD, "growth", "rounds", "reach"],
    "Prodigy": [*GUARD, "d", "d_max", "d_numerator", "k"],
    "ScheduleFreeAdamW": ["k", "lr_max", "weight_sum"],
}


def named(state, name):
    """A saved state, with the numbers of format 1's vectors under their names."""
    state = dict(state)
    for key in state.keys() & {"shared", "group"}:
        state.update(zip(FORMAT_1[name], state.pop(key), strict=True))
    return state


def test_every_optimizer_has_one_in_the_current_format():
    assert {path.stem for path in (FOLDER / str(FORMAT)).iterdir()} == ROWS.keys()


# Auto's algorithm differs from format 1's, so that one has tests of its own.
@pytest.mark.parametrize(
    "path",
    sorted({*FOLDER.glob("*/*.pt")} - {FOLDER / "1" / "Auto.pt"}),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_it_opens_whole_and_goes_on_as_it_did(path):
    for saved in torch.load(path, weights_only=True, map_location=DEVICE):
        params = [nn.Parameter(tensor) for tensor in saved["weights"]]
        optimizer = ROWS[path.stem](params)
        optimizer.load_state_dict(saved["optimizer"])
        state = optimizer.state_dict()["state"]
        for key, held in saved["optimizer"]["state"].items():
            wanted = named(held, path.stem)
            assert_close(
                {k: state[key][k] for k in wanted}, wanted, rtol=0, atol=0, check_device=False
            )
        start = copies(params)
        # Another machine may round a product or a sum the other way.
        tolerance = 0.03 if params[0].dtype == torch.float32 else 0.2
        assert_moves_alike(descend(optimizer, 2, start=9), saved["later"], start, tolerance)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", FORMAT_1)
def test_a_distributed_checkpoint_of_format_1_goes_on_by_the_changelogs_step(name, tmp_path):
    saved = torch.load(FOLDER / "1" / f"{name}.pt", weights_only=True, map_location=DEVICE)[0]
    model = nn.ParameterDict(zip("ab", map(nn.Parameter, saved["weights"]), strict=True))
    by_name = {
        "state": dict(zip("ab", saved["optimizer"]["state"].values(), strict=True)),
        "param_groups": [{**saved["optimizer"]["param_groups"][0], "params": ["a", "b"]}],
    }
    dcp.save({"optimizer": by_name}, checkpoint_id=tmp_path / "old")
    dcp_to_torch_save(tmp_path / "old", tmp_path / "whole.pt")
    optimizer = ROWS[name](model.parameters())
    optimizer.load_state_dict(torch.load(tmp_path / "whole.pt")["optimizer"])
    assert_close(descend(optimizer, 2, start=9), saved["later"], rtol=2e-3, atol=2e-3)


def record(row, dtype):
    optimizer = row(weights(dtype=dtype))
    saved = {"weights": [param.data.clone() for param in descend(optimizer, 9)]}
    saved["optimizer"] = through_file(optimizer.state_dict())
    return saved | {"later": [param.data for param in descend(optimizer, 2, start=9)]}


if __name__ == "__main__":
    for name, row in ROWS.items():
        if not (path := FOLDER / str(FORMAT) / f"{name}.pt").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save([record(row, dtype) for dtype in (torch.float32, torch.bfloat16)], path)
