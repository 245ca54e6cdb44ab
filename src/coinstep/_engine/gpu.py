"""The Triton executor: prints a program as a kernel that serves all tensors in one launch."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
import triton  # noqa: F401  (importing this module is how the dispatcher finds Triton missing)
from torch import Tensor

from .cache import load
from .check import disagreement
from .eager import TorchLane
from .lane import CHUNK, Columns, RawLane, Vectors
from .launch import Kernel, is_sound
from .scalars import Scalar, capturing, move, unpack
from .trace import Layout, Program, dtype_name, fill
from .values import INFIX

TILE = 1024
"""Elements per turn of the loop: with four warps, 16 bytes or more for each thread."""

_FLOAT64, _INT64 = struct.Struct("d"), struct.Struct("q")
_HEADER = "import triton\nimport triton.language as tl\n"

# Addresses from a table give vector loads only under a hint of alignment, and only without a mask.
# So whole tiles of aligned tensors go through one loop, and what is left through another.
_KERNEL = f"""
{{signature}}
    chunk = tl.program_id(0).to(tl.int64)
    row = tl.load(chunks + 3 * chunk)
    start = tl.load(chunks + 3 * chunk + 1) // {CHUNK} * {CHUNK}
    length = tl.load(chunks + 3 * chunk + 2).to(tl.int32)
    {{before}}
    tile = length * 0
    while tile < tl.where(misalignment == 0, length // {TILE}, 0):
        i = start + tile * {TILE} + tl.arange(0, {TILE})
        {{whole}}
        tile += 1
    while tile * {TILE} < length:
        i = start + tile * {TILE} + tl.arange(0, {TILE})
        inside = i < start + length
        {{ragged}}
        tile += 1
    {{after}}
"""

_COUNT = f"""
@triton.jit(do_not_specialize=["gate", "rows", "width", "column"])
def kernel(addresses, gate, rows, width, column):
    {{gate}}
    row = tl.program_id(0) * {TILE} + tl.arange(0, {TILE})
    active = tl.load(addresses + (row + 1) * width - 1, mask=row < rows, other=0) != 0
    address = tl.load(addresses + row * width + column, mask=active, other=0)
    {{pointer}}
    tl.store(counter, tl.load(counter, mask=active) + 1, mask=active)
"""

_SPELLINGS = {
    **INFIX,
    "literal": 'tl.full((), float("{detail!r}"), tl.float64)',
    "literal:bits": "tl.full((), {detail}, tl.int32)",
    # Triton's interpreter takes a broadcast mask for a float, and then refuses `&` and `|`.
    "and:mask": "tl.where({0}, 1, 0) + tl.where({1}, 1, 0) > 1",
    "or:mask": "tl.where({0}, 1, 0) + tl.where({1}, 1, 0) > 0",
    "option": "option{detail}",
    "number": "tl.load(column{detail}, mask=active, other=1).to(tl.float64)",
    "index": "i.to(tl.int32)",
    "pow": "tl.where({1} == 0, 1.0, tl.exp(tl.log({0}) * {1}))",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "floor": "tl.floor({0})",
    "maximum": "tl.where({0} > {1}, {0}, {1})",
    "minimum": "tl.where({0} < {1}, {0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
    "lerp": "tl.where({2} < 0.5, {0}, {1}) + tl.where({2} < 0.5, {2}, {2} - 1) * ({1} - {0})",
    "to_bits": "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    "to_integer": "{0}.to(tl.int64).to(tl.int32)",
}
# In float32, Triton's plain quotient and root are approximate.
_EXACT = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}


def source(program: Program, pointers: tuple[bool, ...], gated: bool) -> str:
    """`pointers` says which options are tensors. The others arrive as the bits of a float64."""
    real, terms = f"tl.{dtype_name(program.dtype)}", list(enumerate(program.terms))
    types = [f"tl.{dtype_name(dtype)}" for _, dtype in program.layout]
    spellings = {
        **_SPELLINGS,
        "cast": f"{{0}}.to({real})",
        "from_bits": f"{{0}}.to(tl.float32, bitcast=True).to({real})",
        "from_integer": f"{{0}}.to({real})",
    }
    inputs = [f"input{n}" + ("" if pointer else ": tl.int64") for n, pointer in enumerate(pointers)]
    signature = [
        f"@triton.jit(do_not_specialize={['gate', *(f'input{n}' for n in range(len(pointers)))]})",
        f"def kernel({', '.join(['addresses', 'chunks', 'sums', 'gate', *inputs])}):",
    ]
    width = len(types) + 1
    before = [f"active = tl.load(addresses + (row + 1) * {width} - 1) != 0"]
    before += ["active = active & (tl.load(gate) != 0)"] if gated else []
    before.append("length = tl.where(active, length, 0)")
    for n, pointer in enumerate(pointers):
        bits = f"input{n}.to(tl.int64).to(tl.float64, bitcast=True)"
        before.append(f"option{n} = " + (f"tl.load(input{n})" if pointer else bits))
    walked = {*program.stores, *(value.detail for value in program.values if value.op == "load")}
    before.append("misalignment = row * 0")
    for c, kind in enumerate(types):
        before.append(f"address{c} = tl.load(addresses + row * {width} + {c})")
        before.append(f"column{c} = address{c}.to(tl.pointer_type({kind}))")
        if c in walked:
            aligned = f"(address{c} & -16).to(tl.pointer_type({kind}))"
            before.append(f"aligned{c} = tl.multiple_of({aligned}, 16)")
            before.append(f"misalignment = misalignment | (address{c} & 15)")
    before += program.lines(spellings, uniform=True)
    before += [f"sum{t} = tl.zeros(({TILE},), {real})" for t, _ in terms]

    def body(base: str, mask: str, term: str) -> list[str]:
        exact = _EXACT if program.dtype == torch.float32 else {}
        loads = {"load": f"tl.load({base}{{detail}} + i{mask}).to({real})"}
        lines = [*program.lines(spellings | exact | loads, uniform=False)]
        for c, value in program.stores.items():
            held = real if types[c] == real else "tl.float32"
            stored = f"{program.name(value)}.to({held}).to({types[c]})"
            lines.append(f"tl.store({base}{c} + i, {stored}{mask})")
        return lines + [f"sum{t} += {term.format(program.name(value))}" for t, value in terms]

    total = "tl.store(sums + chunk * {0} + {1}, tl.sum(sum{1}).to(tl.float64))"
    return _HEADER + fill(
        _KERNEL,
        signature=signature,
        before=before,
        whole=body("aligned", "", "{}"),
        ragged=body("column", ", mask=inside", "tl.where(inside, {}, 0.0)"),
        after=[total.format(len(terms), t) for t, _ in terms],
    )


@cache
def kernel(program: Program, pointers: tuple[bool, ...], gated: bool) -> Kernel:
    return Kernel(load(source(program, pointers, gated)).kernel)


@cache
def count_kernel(dtype: torch.dtype, gated: bool) -> Kernel:
    pointer = f"counter = address.to(tl.pointer_type(tl.{dtype_name(dtype)}))"
    gate = ["rows = tl.where(tl.load(gate) != 0, rows, 0)"] if gated else []
    return Kernel(load(_HEADER + fill(_COUNT, pointer=[pointer], gate=gate)).kernel)


_in_graphs: list[Tensor] = []
"""Tables that a CUDA graph reads on every replay. Nothing says when a graph dies, so they stay."""


class TritonLane(RawLane):
    """Each kernel is checked on a sample before it first touches the weights."""

    def __init__(self, layout: Layout, rows: list[int], columns: Columns, vectors: Vectors) -> None:
        super().__init__(layout, rows, columns, vectors)
        self._uploaded: dict[str, Tensor] = {}
        self._fallback = TorchLane(layout, rows, columns, vectors)

    def select(self, rows: list[int] | None) -> None:
        super().select(rows)
        self._fallback.select(rows)
        self._uploaded.pop("addresses", None)

    def point(self, column: int, addresses: list[int], changed: list[int] | None) -> None:
        super().point(column, addresses, changed)
        self._uploaded.pop("addresses", None)

    def run(
        self,
        program: Program,
        columns: Columns,
        numbers: Mapping[str, Scalar],
        gate: Scalar,
        count: bool,
        out: Tensor | None,
    ) -> list[Scalar]:
        variant = program, *(isinstance(x, Tensor) for x in (gate, *numbers.values()))
        sound = is_sound(
            variant,
            self.device,
            lambda: disagreement(TritonLane._launch, self, program, numbers, gate),
        )
        run = self._launch if sound else self._fallback.run
        return run(program, columns, numbers, gate, count, out)

    def _launch(
        self,
        program: Program,
        columns: Columns,
        numbers: Mapping[str, Scalar],
        gate: Scalar,
        count: bool,
        out: Tensor | None,
    ) -> list[Scalar]:
        device, recording = self.device, capturing(self.device)
        gate, options = move(gate, device), [move(x, device) for x in numbers.values()]
        gated, pointers = isinstance(gate, Tensor), tuple(isinstance(x, Tensor) for x in options)
        terms = len(program.terms)
        nothing: list[Scalar] = [0.0] * terms
        if not gated and not gate:
            return nothing
        # A table stands in for a pointer that a kernel does not use.
        addresses = self._on_device("addresses", self.addresses, recording)
        gate = gate if gated else addresses
        if count and self.counter is not None:
            rows, width = self.addresses.shape
            launch = count_kernel(self.layout[self.counter][1], gated)
            launch(device, -(-rows // TILE), addresses, gate, rows, width, self.counter)
        if not self.size:
            return nothing
        chunks, programs = self._on_device("chunks", self.chunks, recording), len(self.chunks)
        sums = chunks.new_empty(programs, terms, dtype=torch.float64) if terms else chunks
        inputs = [
            x if isinstance(x, Tensor) else _INT64.unpack(_FLOAT64.pack(x))[0] for x in options
        ]
        kernel(program, pointers, gated)(device, programs, addresses, chunks, sums, gate, *inputs)
        if not terms or out is None:
            return unpack(sums.sum(0)) if terms else []
        # Checking the lengths would wait for the device.
        lengths = self._on_device("lengths", self.chunk_counts, recording)
        by_row = torch.segment_reduce(sums, "sum", lengths=lengths, unsafe=True)
        places = self._on_device("rows", self.filled_rows, recording)
        out[:terms].index_copy_(1, places, by_row.T)
        return []

    def _on_device(self, name: str, array: np.ndarray, recording: bool) -> Tensor:
        if (table := self._uploaded.get(name)) is None:
            # From pinned memory the copy does not wait for the device.
            host = torch.from_numpy(array)
            host = host.pin_memory() if self.device.type == "cuda" else host.clone()
            table = host.to(self.device, non_blocking=True)
            if recording:
                # The copy happens only on replay, so no step outside the graph may use it.
                _in_graphs.append(host)
            else:
                self._uploaded[name] = table
        if recording:
            _in_graphs.append(table)
        return table
