"""Turns a rule into a straight-line program that any executor can spell.

A rule is a function ``rule(ops, x, **options)`` of one element. It reads and assigns attributes
of ``x``, one for each column of a table, and may return terms to be summed. Options that are
``None`` or a bool are flags and shape the program; the others arrive when it runs.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from .rounding import round_to
from .values import TracedOps, Value, apply

Rule = Callable[..., Any]
Layout = tuple[tuple[str, torch.dtype], ...]
Flags = tuple[tuple[str, bool | None], ...]

COUNTER = "step"
"""The column of step counts, which are 0-d tensors."""
SEED = "seed"
"""An option that the rule doesn't see. In place of a step count, it seeds stochastic rounding."""


@dataclass(frozen=True, eq=False)
class Program:
    """What a rule computes, for one layout and one choice of flags."""

    rule: Rule
    """With its flags bound."""
    layout: Layout
    options: tuple[str, ...]
    dtype: torch.dtype
    values: tuple[Value, ...]
    stores: Mapping[int, Value]
    terms: tuple[Value, ...]

    def name(self, value: Value) -> str:
        return f"v{self.values.index(value)}"

    def lines(self, spellings: Mapping[str, str], *, uniform: bool) -> Iterator[str]:
        """Print the assignments that belong before the loop (`uniform`) or inside it."""
        for value in self.values:
            if value.uniform == uniform:
                spelling = spellings.get(f"{value.op}:{value.kind}") or spellings[value.op]
                text = spelling.format(*map(self.name, value.args), detail=value.detail)
                yield f"{self.name(value)} = {text}"

    def listing(self) -> Iterator[str]:
        """All that it does, as text. Programs with equal listings can share a kernel."""
        yield f"{self.dtype} over {[dtype for _, dtype in self.layout]}"
        for v in self.values:
            yield f"{self.name(v)} = {v.op, v.kind, v.detail, *map(self.name, v.args)}"
        yield f"stores { {column: self.name(value) for column, value in self.stores.items()} }"
        yield f"sums {list(map(self.name, self.terms))}"


@cache
def trace(
    rule: Rule, layout: Layout, flags: Flags, options: tuple[str, ...], width: int, rounds: bool
) -> Program:
    """The first `width` columns are tensors. The others hold a number for each tensor.

    `rounds` says that the executor's own stores round to nearest, so the program need not.
    """
    loads = {}
    for column, (name, _) in enumerate(layout):
        single = name == COUNTER or column >= width
        loads[name] = Value("number" if single else "load", uniform=single, detail=column)
    element = type("Element", (), {"__slots__": tuple(loads)})()
    for name, load in loads.items():
        setattr(element, name, load)
    numbers = {name: Value("option", uniform=True, detail=i) for i, name in enumerate(options)}
    noise = numbers.pop(SEED, loads.get(COUNTER))
    rule = partial(rule, **{name: flag for name, flag in flags if name != SEED})
    terms = tuple(rule(TracedOps, element, **numbers) or ())

    changed = {name: getattr(element, name) for name in loads}
    changed = {name: value for name, value in changed.items() if value is not loads[name]}
    read = _in_order([value for value in (*changed.values(), *terms) if isinstance(value, Value)])
    stores = {}
    for name, value in changed.items():
        column = loads[name].detail
        # A column that is read and written accumulates, so its rounding must have no bias.
        seed = noise if loads[name] in read else None
        if not isinstance(value, Value) or value.uniform:
            # Only a value that varies by element can be stored.
            value = apply("where", apply("isnan", loads[name]), value, value)
        # The product gives a bare copy a value of its own, which no other store can overwrite.
        value = apply("mul", value, 1.0) if value.op == "load" else value
        nearest = rounds and seed is None
        stores[column] = value if nearest else round_to(layout[column][1], value, seed)

    wide = any(dtype == torch.float64 for name, dtype in layout[:width] if name != COUNTER)
    values = tuple(_in_order([*stores.values(), *terms]))
    dtype = torch.float64 if wide else torch.float32
    return Program(rule, layout, options, dtype, values, stores, terms)


def dtype_name(dtype: torch.dtype) -> str:
    """The name that torch, Numba and Triton all use."""
    return str(dtype).removeprefix("torch.")


def fill(template: str, **blocks: Iterable[str]) -> str:
    """Replace each line ``{name}`` of `template` with the lines of that block, at its depth."""
    return re.sub(
        r"^( *)\{(\w+)\}\n",
        lambda found: "".join(f"{found[1]}{line}\n" for line in blocks[found[2]]),
        template,
        flags=re.MULTILINE,
    )


def _in_order(results: list[Value]) -> list[Value]:
    """All that `results` depend on, in the rule's order. A column is loaded when first needed."""
    found: set[Value] = set()
    while results:
        value = results.pop()
        if value not in found:
            found.add(value)
            results.extend(value.args)
    computed = sorted(found, key=lambda value: (value.op == "load", value.serial))
    return list(dict.fromkeys(each for value in computed for each in (*value.args, value)))
