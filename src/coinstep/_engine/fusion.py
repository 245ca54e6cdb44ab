"""Rewrites a program as torch's compound and in-place operations.

Each torch operation is a trip through memory, so a rule spelled one operator at a time would be
slower than torch.optim's own code, which uses `addcmul_` and its kin.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from .trace import Program
from .values import Value

FOREACH = {
    *("add", "sub", "mul", "div", "neg", "abs", "sqrt", "floor", "maximum", "minimum", "lerp"),
    *("exp", "add_scaled", "addcmul", "addcdiv"),
}
VIEWS = ("to_bits", "from_bits")


@dataclass
class Instruction:
    """One operation on lists of tensors. A compound one scales its addend by `sign * factor`."""

    result: Value
    op: str
    args: tuple[Value, ...]
    factor: Value | None = None
    sign: float = 1.0
    in_place: bool = False
    spent: list[Value] = field(default_factory=list)

    @property
    def foreach(self) -> bool:
        return self.op in FOREACH and not self.args[0].uniform


def instructions(
    program: Program, tensors: frozenset[Value], *, overwrite: bool
) -> list[Instruction]:
    """`tensors` are the uniform values that are no plain numbers. `overwrite` allows work in the
    columns."""
    results = {*program.stores.values(), *program.terms}
    uses = Counter([*results, *(arg for value in program.values for arg in value.args)])
    code: dict[Value, Instruction] = {}
    for value in program.values:
        if not value.uniform:
            args = value.args
            if value.op in ("add", "mul", "maximum", "minimum") and args[0].uniform:
                args = args[::-1]
            code[value] = Instruction(value, value.op, args)
            if value.op in ("add", "sub") and value.kind == "real":
                _absorb_addend(code, code[value], uses, tensors)

    last_use = {arg: step for step in code.values() for arg in step.args if not arg.uniform}
    for value, step in last_use.items():
        if value not in results:
            step.spent.append(value)

    def could_overwrite(step: Instruction) -> bool:
        return step.foreach and step.args[0] in step.spent

    # A column's memory may hold only the steps that lead to that column's own new value.
    updates = set()
    for column, value in program.stores.items():
        while could_overwrite(code[value]):
            value = code[value].args[0]
        if overwrite and value.op == "load" and value.detail == column:
            updates.add(value)
    for step in code.values():
        if could_overwrite(step):
            target = step.args[0]
            borrowed = target.op in ("load", *VIEWS) or _viewed(target, program)
            step.in_place = target in updates or not borrowed
    return list(code.values())


def in_batches(code: list[Instruction], tensors: frozenset[Value]) -> list[list[Instruction]]:
    """The instructions in sets that one call on lists can serve, for tensors so small that only
    the number of calls matters. It is list scheduling: the longest chain of work goes first.
    """
    chain: dict[Value, int] = defaultdict(int)
    for step in reversed(code):
        for arg in step.args:
            chain[arg] = max(chain[arg], chain[step.result] + 1)

    def kind(step: Instruction) -> Hashable:
        numbers = [arg.uniform for arg in step.args]
        plain = step.factor is None and not tensors.intersection(step.args) and not any(numbers[2:])
        return (step.op, step.sign, *numbers) if step.foreach and plain else step.result

    batches, waiting = [], {step.result: replace(step, in_place=False, spent=[]) for step in code}
    while waiting:
        ready = [step for step in waiting.values() if waiting.keys().isdisjoint(step.args)]
        # What has no partner costs the same whenever it runs, and may free others.
        first = max(ready, key=lambda step: (kind(step) is step.result, chain[step.result]))
        batches.append([waiting.pop(step.result) for step in ready if kind(step) == kind(first)])
    return batches


def _viewed(value: Value, program: Program) -> bool:
    """Whether another value is a view of this one's memory."""
    return any(v.op in VIEWS and value in v.args for v in program.values)


def _absorb_addend(
    code: dict[Value, Instruction],
    step: Instruction,
    uses: Counter[Value],
    tensors: frozenset[Value],
) -> None:
    def product(value: Value) -> Instruction | None:
        found = code.get(value)
        usable = found and uses[value] == 1 and found.op in ("mul", "div") and found.foreach
        return found if found and usable and found.args[1] not in tensors else None

    base, addend = step.args
    if base.uniform:
        return
    sign = -1.0 if step.op == "sub" else 1.0
    if (scaled := product(addend)) and scaled.op == "mul" and scaled.args[1].uniform:
        del code[addend]
        addend, step.factor = scaled.args
        step.op, step.args, step.sign = "add_scaled", (base, addend), sign
    if (pair := product(addend)) and not pair.args[1].uniform:
        del code[addend]
        step.op, step.args, step.sign = f"addc{pair.op}", (base, *pair.args), sign
