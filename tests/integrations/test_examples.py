"""The examples for the hosts run as they stand, and their loss falls."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState

EXAMPLES = Path(__file__).parents[2] / "examples"
NEEDS_COMPILER = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


@pytest.mark.filterwarnings("ignore:.*(pin_memory|script_method|many workers)")
@pytest.mark.parametrize(
    "name",
    [
        "hf_trainer",
        "hf_peft",
        "lightning_module",
        "accelerate_loop",
        "grad_scaler",
        pytest.param("compiled", marks=NEEDS_COMPILER),
    ],
)
def test_example(name, tmp_path, monkeypatch, capsys):
    AcceleratorState._reset_state(reset_partial_state=True)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    before, after = re.search(r"loss (\S+) -> (\S+)", capsys.readouterr().out).groups()
    assert float(after) < 0.8 * float(before)
    assert not list(tmp_path.iterdir())
