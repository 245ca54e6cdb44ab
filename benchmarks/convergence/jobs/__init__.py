"""Importing this package fills `job.JOBS`."""

from . import adversarial, control, estimates, fits, images, language, shifts, tables, transfer

__all__ = [
    "adversarial",
    "control",
    "estimates",
    "fits",
    "images",
    "language",
    "shifts",
    "tables",
    "transfer",
]
