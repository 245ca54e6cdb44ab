"""Where trials run: in this process, on local cores or GPUs, or through an executor."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice

import loky
import psutil  # type: ignore[import-untyped, unused-ignore]
import torch

from ..errors import LabError, one_line
from .trials import Experiment, Outcome, Trial, unpack

# What Python, torch and Numba take in each process before it trains anything.
BYTES_PER_WORKER = 500 * 2**20
# Each trial that an executor holds has its own copy of the task.
MOST_BYTES_SUBMITTED = 4 * 2**30


class InProcess:
    """Runs a trial as it is submitted."""

    capacity = 1

    def __init__(self, experiment: Experiment, device: str) -> None:
        self._experiment, self._device = experiment, device

    def submit(self, trial: Trial) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(self._experiment.run(trial, self._device))
        return future

    def close(self) -> None:
        pass


class Elsewhere:
    """The user's executor, which stays theirs to shut down."""

    def __init__(
        self,
        executor: Executor,
        experiment: Experiment,
        pack: Callable[[], bytes],
        device: str | None,
    ) -> None:
        self._executor = executor
        self._futures: list[Future[Outcome]] = []
        if isinstance(executor, ThreadPoolExecutor):
            self._work = partial(experiment.run, device=device or find_devices(None)[0])
            self.capacity = sys.maxsize
        else:
            packed = pack()
            self._work = partial(_run_packed, packed, device=device)
            self.capacity = max(2, MOST_BYTES_SUBMITTED // len(packed))

    def submit(self, trial: Trial) -> Future[Outcome]:
        self._futures.append(self._executor.submit(self._work, trial))
        return self._futures[-1]

    def close(self) -> None:
        for future in self._futures:
            future.cancel()


class Processes:
    """Local workers, each with a pool of its own, so that a crash costs only the run it was on."""

    def __init__(self, packed: bytes, jobs: int, devices: Sequence[str]) -> None:
        self.capacity = jobs
        self._packed = packed
        self._threads = max(1, min(torch.get_num_threads(), loky.cpu_count() // jobs))
        self._devices = list(islice(cycle(devices), jobs))
        self._pools: dict[int, loky.ProcessPoolExecutor] = {}
        self._latest: dict[int, Future[Outcome]] = {}

    def submit(self, trial: Trial) -> Future[Outcome]:
        busy = {lane for lane, future in self._latest.items() if not future.done()}
        lane = min(set(range(self.capacity)) - busy)
        try:
            future = self._pools[lane].submit(_run_here, trial, self._devices[lane])
        except (KeyError, BrokenExecutor):
            # The experiment goes as a message: as an argument of the new process, it would hold us
            # up until that had imported torch, and the workers would start one by one.
            self._pools[lane] = self._start()
            future = self._pools[lane].submit(_run_here, trial, self._devices[lane], self._packed)
        self._latest[lane] = future
        return future

    def close(self) -> None:
        # A worker that is killed leaves Numba's semaphore behind, and Python warns of the leak.
        # So the idle ones end by themselves, side by side, since each takes half a second.
        idle = {lane for lane, future in self._latest.items() if future.done()}
        with ThreadPoolExecutor(self.capacity) as closer:
            for lane, pool in self._pools.items():
                closer.submit(pool.shutdown, kill_workers=lane not in idle)

    def _start(self) -> loky.ProcessPoolExecutor:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self._threads))
        # loky would take a large model for a leak, and replace the worker that holds the task.
        limits["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e30"
        # Neither of these imports torch, so both act before that slow import.
        pool = loky.ProcessPoolExecutor(
            1, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN), env=limits
        )
        pool.submit(gc.disable)
        return pool


Pool = InProcess | Elsewhere | Processes


def find_devices(devices: str | Sequence[str] | None) -> list[str]:
    """Check the names of local devices. By default there are all CUDA GPUs, or else the CPU."""
    if devices is None:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    names = [devices] if isinstance(devices, str | torch.device) else list(devices)
    for name in names:
        try:
            torch.zeros(1, device=name).item()
        except Exception as error:
            reason = one_line(error).split(". ")[0]
            raise LabError(f"the device {str(name)!r} can't be used here: {reason}") from error
    if len({torch.device(name).type for name in names}) != 1:
        raise LabError(f"a fair race needs devices of one kind, not {names}")
    return [str(name) for name in names]


def usual_jobs(devices: Sequence[str], bytes_per_run: int) -> int:
    """One run per GPU; or one per core, as far as three quarters of the free memory go."""
    if devices[0] != "cpu":
        return len(devices)
    room = 0.75 * psutil.virtual_memory().available // (BYTES_PER_WORKER + bytes_per_run)
    return max(1, min(loky.cpu_count(), int(room)))


def _run_packed(packed: bytes, trial: Trial, device: str | None) -> Outcome:
    return unpack(packed).run(trial, device or find_devices(None)[0])


_experiment: Experiment | None = None
"""A local worker's experiment, which it is sent once."""


def _run_here(trial: Trial, device: str, packed: bytes | None = None) -> Outcome:
    global _experiment
    if packed is not None:
        _set_up_worker(device)
        _experiment = unpack(packed)
    if _experiment is None:
        raise LabError("the task could not be loaded in a worker; try jobs=1")
    outcome = _experiment.run(trial, device)
    gc.collect()  # A model that is part of a cycle would otherwise stay beside the next.
    return outcome


def _set_up_worker(device: str) -> None:
    threading.Thread(target=_end_with, args=(psutil.Process().parent(),), daemon=True).start()
    # A DataLoader's workers should start as they do in the user's script, not in loky's way.
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    # The first optimizer imports much of torch. Imports leave no garbage, and looking for it
    # takes a quarter of their time.
    torch.optim.SGD([torch.zeros(1)])
    gc.freeze()
    gc.enable()


def _end_with(parent: psutil.Process) -> None:
    """Leave no worker training after the race was killed."""
    parent.wait()
    os._exit(1)
