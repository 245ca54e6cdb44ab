import atexit
import gc
import os
import traceback

# Importing the trainers makes millions of objects, and leaves no garbage.
gc.disable()
# Triton reports as leaks the objects that are left frozen.
atexit.register(gc.unfreeze)
# These are read when their library is first imported.
# Test workers share the cores, and a waiting thread spins. The tests about threads ask for them.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.setdefault("KERAS_BACKEND", "torch")
if os.environ.get("COINSTEP_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings
from problem import FUSED

import coinstep
from coinstep._engine import scalars

# Looking for doctests would import it, and so give every test an accelerator.
collect_ignore = ["support"]

settings.register_profile(
    "quick", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The manual's examples go through the contract on the default executor alone."""

    def repeats(row=None, executor=FUSED, **others):
        return getattr(row, "example", "") and executor != FUSED

    items[:] = [i for i in items if not (hasattr(i, "callspec") and repeats(**i.callspec.params))]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On a stand-in with no float64, a test that itself asks for float64 can't run."""
    try:
        return (yield)
    except TypeError as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        ours = any(file.startswith(os.path.dirname(coinstep.__file__)) for file in files)
        if "this device has no float64" in str(error) and not ours:
            pytest.skip("the test needs float64")
        raise


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Trainer collects garbage in every run, which would walk all that has been imported."""
    gc.freeze()
    gc.enable()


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
