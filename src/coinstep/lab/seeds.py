"""Seed every global generator for a while, and put them back afterwards."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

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
