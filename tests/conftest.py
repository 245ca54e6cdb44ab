import os

# Both are read when their library is first imported.
os.environ.setdefault("KERAS_BACKEND", "torch")
if os.environ.get("COINSTEP_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings
from problem import FUSED

from coinstep._engine import scalars

# Looking for doctests would import it, and so give every test an accelerator.
collect_ignore = ["support"]

settings.register_profile(
    "quick", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Test workers share the cores. The tests that are about threads ask for them.
torch.set_num_threads(1)


@pytest.fixture(params=dict.fromkeys([FUSED, "torch"]))
def executor(request):
    return request.param


@pytest.fixture
def make(row, executor):
    """Builds the row's optimizer on the executor."""
    return lambda params, **options: row(params, executor=executor, **options)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def scalars_in_tensors(monkeypatch):
    """Call it to keep every scalar in a tensor, as on a GPU. Triton's interpreter needs the CPU."""
    return lambda: monkeypatch.setattr(scalars, "HOSTS", set())
