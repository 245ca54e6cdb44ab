"""Write docs/api.md from the docstrings: `python docs/make_api.py`."""

import inspect
import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import coinstep

INTRODUCTION = """# API reference

Written from the docstrings by `python docs/make_api.py`. The examples run as tests."""


def public_objects() -> dict[str, Any]:
    # Keras would otherwise look for TensorFlow, and torch is sure to be installed.
    os.environ.setdefault("KERAS_BACKEND", "torch")
    from coinstep import directions, keras, lab, schedules, step_sizes
    from coinstep.integrations import lightning, transformers, unwrap

    found = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (coinstep, keras)
        for name in module.__all__
        if callable(getattr(module, name))
    }
    parts = {
        "directions.Soap": directions.Soap,
        "directions.Adam": directions.Adam,
        "directions.Momentum": directions.Momentum,
        "directions.Caution": directions.Caution,
        "step_sizes.FirstGuess": step_sizes.FirstGuess,
        "step_sizes.Bettor": step_sizes.Bettor,
        "step_sizes.LearnedDecay": step_sizes.LearnedDecay,
        "schedules.LinearDecay": schedules.LinearDecay,
        "integrations.transformers.StepSizeCallback": transformers.StepSizeCallback,
        "integrations.lightning.StepSizeCallback": lightning.StepSizeCallback,
        "integrations.unwrap": unwrap,
        "lab.Report": lab.Report,
        "directions.Direction": directions.Direction,
        "step_sizes.StepSizeRule": step_sizes.StepSizeRule,
    }
    return found | {f"coinstep.{name}": part for name, part in parts.items()}


def signature(name: str, function: Any) -> str:
    """The call as a user writes it: with defaults, and without `self` or annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    call = name + str(inspect.Signature(parameters)).replace("<factory>", "...")
    return f"```text\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```"


def markdown(docstring: str) -> str:
    """Turn a docstring's sections into lists, and its examples and equations into code blocks."""
    blocks = []
    for block in re.split(r"\n\s*\n", docstring):
        heading, _, body = block.partition("\n")
        if heading in ("Args:", "Attributes:"):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            pairs = (" ".join(entry.split()).partition(": ") for entry in entries)
            blocks.append("\n".join(f"- `{name}`: {text}" for name, _, text in pairs))
            continue
        if heading in ("Example:", "Examples:"):
            block = body
        if block.lstrip().startswith(">>>"):
            blocks.append(f"```pycon\n{textwrap.dedent(block)}\n```")
        elif block.startswith("    "):
            blocks.append(f"```text\n{textwrap.dedent(block)}\n```")
        else:
            blocks.append(re.sub(r"::$", ":", block))
    return "\n\n".join(blocks)


def own_members(cls: type) -> Iterator[tuple[str, Any]]:
    """The documented methods and properties that coinstep adds to what torch or Keras has."""
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("coinstep")]
    for name, member in inspect.getmembers(cls):
        added = not name.startswith("_") and not any(hasattr(base, name) for base in foreign)
        if added and (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__:
            yield name, member


def entry(name: str, value: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if callable(value) and value.__init__ is not object.__init__:
        yield signature(name, value.__init__ if inspect.isclass(value) else value)
    yield markdown(inspect.cleandoc(value.__doc__))


def reference() -> str:
    objects = public_objects()
    members = {name: dict(own_members(v)) for name, v in objects.items() if inspect.isclass(v)}
    owners = defaultdict(list)
    for name, found in members.items():
        for member in found.items():
            owners[member].append(name.removeprefix("coinstep."))

    links = (f"[{n.removeprefix('coinstep.')}](#{n.lower().replace('.', '')})" for n in objects)
    blocks = [INTRODUCTION, " · ".join(links)]
    for name, value in objects.items():
        blocks += entry(name, value, level=2)
        for member_name, member in members.get(name, {}).items():
            if len(owners[member_name, member]) == 1:
                blocks += entry(f"{name}.{member_name}".removeprefix("coinstep."), member, level=3)
    blocks.append("## Shared by the optimizers")
    for (name, member), classes in owners.items():
        if len(classes) > 1:
            blocks += [*entry(f"optimizer.{name}", member, level=3), f"On {', '.join(classes)}."]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), encoding="utf-8")
