"""Callbacks for trainers. Each module imports its own trainer, and this one none."""

from .watch import Watch, unwrap

__all__ = ["Watch", "unwrap"]
