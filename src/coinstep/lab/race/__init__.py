"""Decides which runs a comparison needs, and has them trained."""

from .compare import compare
from .contenders import Contender

__all__ = ["Contender", "compare"]
