"""Seed every global generator for a while, and put them back afterwards."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# Far from each other and from the seeds that people type. With one seed for two jobs, a student
# would start from its teacher's weights, and generated held-out data would be the training data.
LOADING_SEED = 1_705_077_950
VALIDATION_SEED = LOADING_SEED + 1
FIRST_RUN_SEED = LOADING_SEED + 2

# The generators belong to the process, so threads that share one must take turns.
_TURN = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    device = torch.device(device)
    on_cpu = device.type == "cpu"
    with _TURN, torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        (torch.default_generator if on_cpu else torch).manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
