"""Keras, and callbacks for trainers. Each module imports its own library, and this one none."""

from .watch import Watch, unwrap

__all__ = ["Watch", "unwrap"]
