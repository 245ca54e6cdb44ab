"""The jobs of benchmarks/hosts.py: under each host's defaults, only the optimizer is changed."""

import runpy
from functools import partial
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState
from huggingface_hub import hf_hub_download

import coinstep

HOSTS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "hosts.py"))


@pytest.mark.parametrize("job", HOSTS["JOBS"], ids=lambda job: job.__name__)
def test_a_resumed_auto_does_as_well_as_the_hosts_default(job, tmp_path):
    AcceleratorState._reset_state(reset_partial_state=True)
    seeds = range(3 if "PPO" in job.__doc__ else 1)
    if "MiniLM" in job.__doc__:
        job = partial(job, steps=8, layers=1)
        try:
            hf_hub_download(HOSTS["MINILM"], "model.safetensors")
        except OSError as error:
            pytest.skip(f"MiniLM can't be downloaded: {error}")
    ours = sum(job(coinstep.Auto, seed, tmp_path) for seed in seeds)
    assert ours <= sum(job(None, seed) for seed in seeds)
