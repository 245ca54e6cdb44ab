"""Read and write contenders as Python calls. Nothing that is read is run."""

import ast
import dataclasses
import re
from typing import Any

import torch

from coinstep.schedules import CosineDecay

from ..errors import LabError, blame


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """Split a call into its dotted name and keywords. A bare word stands for a string.

    >>> parse_call("Adam(betas=(0.9, 0.95), batch_size=full)")
    ('Adam', {'betas': (0.9, 0.95), 'batch_size': 'full'})
    """
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        node = ast.Constant(None)
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    name = ast.unparse(call.func)
    if isinstance(node, ast.Constant) or call.args or not re.fullmatch(r"\w+(\.\w+)*", name):
        raise LabError(f"can't read {text!r}; write a contender like AdamW(weight_decay=0.1)")
    return name, _keywords(call)


def spell(value: Any) -> str:
    """Write a value as code, or a dict as keyword arguments."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={_spell_one(item)}" for key, item in value.items())
    return _spell_one(value)


def _spell_one(value: Any) -> str:
    if isinstance(value, CosineDecay):
        fields = dataclasses.fields(value)
        changed = {f.name: v for f in fields if (v := getattr(value, f.name)) != f.default}
        return f"coinstep.CosineDecay({spell(changed)})"
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__.replace("<lambda>", "your_function")
    return " ".join(repr(value).splitlines())


def _keywords(call: ast.Call) -> dict[str, Any]:
    names = [keyword.arg for keyword in call.keywords]
    if None in names or len(set(names)) < len(names):
        raise LabError(f"give each option of {ast.unparse(call)} once, by name")
    return {str(keyword.arg): _value(keyword.value) for keyword in call.keywords}


def _value(node: ast.expr) -> Any:
    text = ast.unparse(node)
    if isinstance(node, ast.Name):
        # As a string, "false" would switch an option on.
        return {"true": True, "false": False, "none": None}.get(text.lower(), text)
    if isinstance(dtype := vars(torch).get(text.removeprefix("torch.")), torch.dtype):
        return dtype
    if isinstance(node, ast.Call) and re.match(r"(coinstep\.)?CosineDecay\(", text):
        with blame(text):
            return CosineDecay(*map(_value, node.args), **_keywords(node))
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise LabError(f"an option must be a plain value or a CosineDecay, not {text}") from None
