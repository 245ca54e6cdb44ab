"""The Numba executor: compiles a program's loop, and shares it among threads."""

from __future__ import annotations

import hashlib
import os
import platform
import threading
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core.codegen import get_host_cpu_features
from torch import Tensor

from . import cpu_code, intrinsics
from .cache import load
from .lane import CHUNK, Columns, RawLane, Vectors
from .scalars import Scalar
from .trace import Layout, Program, fill

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

# Numba's target need not be this processor, and without these instructions LLVM aborts.
_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = get_host_cpu_features()
HAS_FLOAT16 = {"+f16c", "+avx"} <= set(_FEATURES.split(","))
HAS_FLOAT16 |= platform.machine().lower() in ("arm64", "aarch64")
ELEMENTS_PER_THREAD = 32768
"""With less work than this, waking a thread costs more than it saves."""

# Numba's cache does not notice a change in another file, so the source spells out all that the
# machine code depends on.
_ORIGIN = [Path(module.__file__ or "").read_text("utf-8") for module in (cpu_code, intrinsics)]
_ORIGIN += [numba.__version__, numba.config.CPU_NAME, _FEATURES, str(CHUNK)]
_HEADER = f"""\
# {hashlib.sha256(repr(_ORIGIN).encode()).hexdigest()}
from numba import boolean, cfunc, float32, float64, int64, njit, prange, void
from {intrinsics.__name__} import call_kernel, pointer
"""

_KERNEL = """
{program}

@cfunc(void(*[int64] * 6), cache=CACHED)
def kernel(addresses, chunks, numbers, sums, first, last):
    run((addresses, chunks, numbers, sums, first, last))
"""

# One driver serves all kernels, since a parallel loop is what takes Numba long to compile.
# It writes only through calls: in a parallel function, Numba drops a store to a pointer as dead.
_DRIVER = """
@njit(inline="always")
def work(cells, lines, width, chunk):
    return cells[(lines[3 * chunk] + 1) * width - 1] * lines[3 * chunk + 2]

@njit
def share(addresses, chunks, length, width, thread, threads):
    cells, lines = pointer(addresses, int64), pointer(chunks, int64)
    first, last, done, size = 0, 0, 0, 1
    for chunk in range(length):
        size += work(cells, lines, width, chunk)
    for chunk in range(length):
        first += done * threads < thread * size
        last += done * threads < (thread + 1) * size
        done += work(cells, lines, width, chunk)
    return first, last

@njit
def add_up(sums, terms, totals, length):
    for term in range(terms):
        total = 0.0
        for chunk in range(length):
            total += pointer(sums, float64)[chunk * terms + term]
        pointer(totals, float64)[term] = total

@njit(void(*[int64] * 10), cache=CACHED, nogil=True, parallel=True)
def drive(kernel, addresses, chunks, numbers, sums, terms, totals, length, width, threads):
    if threads == 1:
        call_kernel((kernel, addresses, chunks, numbers, sums, int64(0), length))
    else:
        for thread in prange(threads):
            first, last = share(addresses, chunks, length, width, int64(thread), threads)
            call_kernel((kernel, addresses, chunks, numbers, sums, first, last))
    add_up(sums, terms, totals, length)

@njit(void(int64, int64, int64, int64, boolean), cache=CACHED)
def count(addresses, rows, width, column, wide):
    cells = pointer(addresses, int64)
    for row in range(rows):
        if not cells[(row + 1) * width - 1]:
            continue
        if wide:
            pointer(cells[row * width + column], float64)[0] += 1
        else:
            pointer(cells[row * width + column], float32)[0] += float32(1)
"""


class _Threads(threading.local):
    """Numba's thread count is per calling thread, and slow enough to set that we remember it."""

    count = 0


_threads = _Threads()
_pool = threading.Lock()
_owner = os.getpid()


@cache
def _kernel(program: Program) -> Any:
    listing = (f"# {line}" for line in program.listing())
    run = intrinsics.procedure(partial(cpu_code.emit_kernel, program))
    return load(_HEADER + fill(_KERNEL, program=listing), run=run).kernel


@cache
def _driver() -> Any:
    threads = torch.get_num_threads()
    module = load(_HEADER + _DRIVER)
    numba.get_num_threads()
    # Starting Numba's pool resets the OpenMP thread count, which torch shares.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return module


class NumbaLane(RawLane):
    needs_tensors = False

    def __init__(self, layout: Layout, rows: list[int], columns: Columns, vectors: Vectors) -> None:
        super().__init__(layout, rows, columns, vectors)
        self._driver = _driver()
        self._places = self.addresses.ctypes.data, self.chunks.ctypes.data
        self._most_threads = min(self.size // ELEMENTS_PER_THREAD, numba.config.NUMBA_NUM_THREADS)
        self._first_chunks = np.cumsum(self.chunk_counts) - self.chunk_counts
        self._calls: dict[Program, tuple[Any, ...]] = {}

    def run(
        self,
        program: Program,
        columns: Columns,
        numbers: Mapping[str, Scalar],
        gate: Scalar,
        count: bool,
        out: Tensor | None,
    ) -> list[Scalar]:
        if not gate:
            return [0.0] * len(program.terms)
        inputs, totals, sums, args = self._calls.get(program) or self._prepare(program)
        inputs[:] = list(map(float, numbers.values()))
        if count and self.counter is not None:
            wide = self.layout[self.counter][1] == torch.float64
            self._driver.count(self._places[0], *self.addresses.shape, self.counter, wide)
        threads = min(self._most_threads, torch.get_num_threads())
        # A pool does not survive a fork, and not every kind can take two callers at once.
        if threads > 1 and os.getpid() == _owner and _pool.acquire(blocking=False):
            try:
                self._size_pool()
                self._driver.drive(*args, threads)
            finally:
                _pool.release()
        else:
            self._driver.drive(*args, 1)
        if out is None:
            return totals.tolist()
        if self.size:
            out.numpy()[: len(totals)].T[self.filled_rows] = np.add.reduceat(
                sums, self._first_chunks
            )
        return []

    @staticmethod
    def _size_pool() -> None:
        # Matching torch's count lets OpenMP reuse torch's team of threads.
        wanted = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        if _threads.count != wanted:
            numba.set_num_threads(wanted)
            _threads.count = wanted

    def _prepare(self, program: Program) -> tuple[Any, ...]:
        terms, length = len(program.terms), len(self.chunks)
        inputs, totals = np.zeros(len(program.options)), np.zeros(terms)
        sums = np.zeros((length, terms))
        args = (
            *(_kernel(program).address, *self._places, inputs.ctypes.data),
            *(sums.ctypes.data, terms, totals.ctypes.data, length, len(self.layout) + 1),
        )
        call = self._calls[program] = inputs, totals, sums, args
        return call
