"""The public home of `integrations.keras`."""

from .integrations.keras import COCOB, Schedule

__all__ = ["COCOB", "Schedule"]
