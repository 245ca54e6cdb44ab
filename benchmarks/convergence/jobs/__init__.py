"""Importing this package fills `job.JOBS`."""

from . import adversarial, control, fits, images, language, shifts, tables, transfer

__all__ = ["adversarial", "control", "fits", "images", "language", "shifts", "tables", "transfer"]
