"""The one error that the lab raises for input that it cannot use."""


class LabError(ValueError):
    """Something the user gave is wrong. The message is one line and names the cause."""


def one_line(error: BaseException) -> str:
    """Describe any exception in a line: its type, unless it is ours, and its words."""
    words = " ".join(str(error).split())
    if isinstance(error, LabError):
        return words
    return f"{type(error).__name__}: {words}" if words else type(error).__name__


def require_count(name: str, value: object) -> None:
    """Refuse anything but a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise LabError(f"{name} must be a whole number of at least 1, not {value!r}")
