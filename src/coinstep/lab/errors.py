"""The one error that the lab raises for input that it cannot use."""

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .origins import is_library_file


class LabError(ValueError):
    """Something the user gave is wrong. The message is one line and names the cause."""


def one_line(error: BaseException) -> str:
    """Describe any exception in a line: its type, unless it is ours, and its words."""
    words = printable(str(error))
    if isinstance(error, LabError):
        return words
    return f"{type(error).__name__}: {words}" if words else type(error).__name__


def located(error: BaseException) -> str:
    """`one_line`, and the last line of the user's own code that the exception passed through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        # "<string>" is generated code, such as a dataclass's __init__.
        if frame.filename != "<string>" and not is_library_file(frame.filename)
    ]
    if not frames:
        return one_line(error)
    return f"{one_line(error)} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"


@contextmanager
def blame(what: str) -> Iterator[None]:
    """Turn whatever the user's code raises into a LabError that says where."""
    try:
        yield
    except LabError:
        raise
    except (Exception, SystemExit) as error:
        raise LabError(f"{what}: {located(error)}") from error


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt word."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if close:
        return f"; did you mean {by_lower[close[0]]}?"
    return f"; choose from {', '.join(by_lower.values())}" if by_lower else ""


def require_count(name: str, value: object, most: int) -> None:
    """Refuse anything but a whole number from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise LabError(f"{name} must be a whole number from 1 to {most:,}, not {value!r:.40}")
