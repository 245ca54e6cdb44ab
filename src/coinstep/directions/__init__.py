"""Directions: each turns gradients into updates of a known size, with no rate of its own."""

from .adam import Adam
from .caution import Caution
from .direction import Direction, Preconditioner
from .momentum import Momentum
from .soap import Soap

__all__ = ["Adam", "Caution", "Direction", "Momentum", "Preconditioner", "Soap"]
