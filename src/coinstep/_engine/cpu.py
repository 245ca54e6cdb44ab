"""The Numba executor: prints a program as a vectorised loop, and shares it among threads."""

from __future__ import annotations

import hashlib
import os
import platform
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core.codegen import get_host_cpu_features
from torch import Tensor

from . import intrinsics
from .cache import load
from .lane import CHUNK, Columns, RawLane, Vectors
from .scalars import Scalar
from .trace import Layout, Program, dtype_name, fill
from .values import INFIX

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

# Numba's target need not be this processor, and without these instructions LLVM aborts.
_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = get_host_cpu_features()
HAS_FLOAT16 = {"+f16c", "+avx"} <= set(_FEATURES.split(","))
HAS_FLOAT16 |= platform.machine().lower() in ("arm64", "aarch64")
BLOCK, AHEAD = 128, 3072
"""Elements between one round of prefetching and the next, and how many bytes ahead it reaches."""
ELEMENTS_PER_THREAD = 32768
"""With less work than this, waking a thread costs more than it saves."""

# Numba's cache does not notice a change in another file, so the header spells out all that the
# machine code depends on.
_ORIGIN = Path(intrinsics.__file__).read_bytes() + f"{numba.config.CPU_NAME} {_FEATURES}".encode()
_HEADER = f"""\
# numba {numba.__version__}, {hashlib.sha256(_ORIGIN).hexdigest()}
from math import inf
from numba import boolean, cfunc, float32, float64, int32, int64, njit, prange, void
from {intrinsics.__name__} import *
"""

_KERNEL = """
{setup}

@cfunc(void(*[int64] * 6), cache=CACHED, error_model="numpy")
def kernel(addresses, chunks, numbers, sums, first, last):
    mode = flush_subnormals()
    for chunk in range(first, last):
        row = load_int64(chunks, 3 * chunk)
        start = load_int64(chunks, 3 * chunk + 1)
        end = start + load_int64(chunks, 3 * chunk + 2)
        if not load_int64(addresses, (row + 1) * WIDTH - 1):
            for term in range(TERMS):
                store_float64(sums, chunk * TERMS + term, 0.0)
            continue
        {before}
        for block in range(start, end, BLOCK):
            {ahead}
            for i in range(block, min(block + BLOCK, end)):
                {body}
        {after}
    restore_mode(mode)
"""

# One driver serves all kernels, since a parallel loop is what takes Numba long to compile.
_DRIVER = """
@njit(inline="always")
def work(addresses, width, chunks, chunk):
    active = load_int64(addresses, (load_int64(chunks, 3 * chunk) + 1) * width - 1)
    return active * load_int64(chunks, 3 * chunk + 2)

@njit(void(*[int64] * 10), cache=CACHED, nogil=True, parallel=True)
def drive(kernel, addresses, chunks, numbers, sums, terms, totals, length, width, threads):
    if threads == 1:
        call_kernel(kernel, (addresses, chunks, numbers, sums, int64(0), length))
    else:
        for thread in prange(threads):
            first, last, done, size = int64(0), int64(0), int64(0), int64(1)
            for chunk in range(length):
                size += work(addresses, width, chunks, chunk)
            for chunk in range(length):
                first += done * threads < int64(thread) * size
                last += done * threads < (int64(thread) + 1) * size
                done += work(addresses, width, chunks, chunk)
            call_kernel(kernel, (addresses, chunks, numbers, sums, first, last))
    for term in range(terms):
        total = 0.0
        for chunk in range(length):
            total += load_float64(sums, chunk * terms + term)
        store_float64(totals, term, total)

@njit(void(int64, int64, int64, int64, boolean), cache=CACHED)
def count(addresses, rows, width, column, wide):
    for row in range(rows):
        counter = load_int64(addresses, row * width + column)
        if not load_int64(addresses, (row + 1) * width - 1):
            continue
        if wide:
            store_float64(counter, 0, load_float64(counter, 0) + 1)
        else:
            store_float32(counter, 0, load_float32(counter, 0) + float32(1))
"""


def source(program: Program) -> str:
    real, layout = dtype_name(program.dtype), program.layout
    spellings = {
        **INFIX,
        **{f"{op}:bits": f"int32({text})" for op, text in INFIX.items()},
        "add:bits": "add32({0}, {1})",
        "mul:bits": "multiply32({0}, {1})",
        "literal": "{detail!r}",
        "literal:bits": "int32({detail})",
        "option": "load_float64(numbers, {detail})",
        "number": "float64(load{detail}(column{detail}, 0))",
        "load": real + "(load{detail}(column{detail}, i))",
        "index": "int32(i)",
        "cast": real + "({0})",
        "pow": "{0} ** {1}",
        "abs": "fabs({0})",
        "sqrt": "sqrt({0})",
        "exp": "exp({0})",
        "floor": "floor({0})",
        "maximum": "select({0}, {1}, {0} > {1})",
        "minimum": "select({0}, {1}, {0} < {1})",
        "where": "select({1}, {2}, {0})",
        # Starting from the nearer end makes both ends exact.
        "lerp": "select({0}, {1}, {2} < 0.5) + select({2}, {2} - float32(1), {2} < 0.5)"
        " * ({1} - {0})",
        "to_bits": "to_bits(float32({0}))",
        "from_bits": real + "(from_bits({0}))",
        "to_integer": "int32(int64({0}))",
        "from_integer": real + "({0})",
    }
    terms = list(enumerate(map(program.name, program.terms)))
    before = [
        *(f"column{c} = load_int64(addresses, row * WIDTH + {c})" for c in range(len(layout))),
        *program.lines(spellings, uniform=True),
        *(f"sum{t} = {real}(0)" for t, _ in terms),
    ]
    body = [*program.lines(spellings, uniform=False)]
    for column, value in program.stores.items():
        dtype = layout[column][1]
        held = "float64" if dtype == torch.float64 else "float32"
        body.append(f"store{column}(column{column}, i, {held}({program.name(value)}))")
    body += [f"sum{t} = accumulate(sum{t}, {term})" for t, term in terms]
    after = [f"store_float64(sums, chunk * {len(terms)} + {t}, float64(sum{t}))" for t, _ in terms]

    # Rounding several columns fills the CPU's window with arithmetic, which hides the next loads
    # from it. Elsewhere the hardware's own prefetching does better alone.
    rounds = sum(layout[column][1].itemsize == 2 for column in program.stores) > 1
    sizes = {v.detail: layout[v.detail][1].itemsize for v in program.values if v.op == "load"}
    ahead = [
        f"prefetch(column{column} + block * {size} + {AHEAD + line})"
        for column, size in (sizes.items() if rounds else ())
        for line in range(0, BLOCK * size, 64)
    ]
    setup = [f"BLOCK, WIDTH, TERMS = {BLOCK if rounds else CHUNK, len(layout) + 1, len(terms)}"]
    for c, (_, dtype) in enumerate(layout):
        setup.append(f"load{c}, store{c} = accessors({dtype_name(dtype)!r}, {c})")
    blocks = {"setup": setup, "before": before, "ahead": ahead, "after": after}
    return _HEADER + fill(_KERNEL, body=body or ["pass"], **blocks)


class _Threads(threading.local):
    """Numba's thread count is per calling thread, and slow enough to set that we remember it."""

    count = 0


_threads = _Threads()
_pool = threading.Lock()
_owner = os.getpid()


@cache
def _kernel(program: Program) -> Any:
    return load(source(program)).kernel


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
