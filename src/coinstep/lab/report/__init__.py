"""Ranks the contenders, and explains the outcome."""

from .report import Report
from .standings import Standing

__all__ = ["Report", "Standing"]
