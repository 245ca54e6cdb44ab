"""Write results as strict JSON, and files whole or not at all."""

import json
import math
import os
import uuid
from pathlib import Path
from typing import Any

VERSION = 2
"""Of saved runs and reports. Each version has only added fields."""


def to_json(value: Any) -> str:
    """One line, with null for a number that is not finite."""
    return json.dumps(_without_nan(value), allow_nan=False) + "\n"


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_atomically(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
