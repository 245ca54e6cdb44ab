"""The public home of `demos.pictures`."""

from .demos.pictures import draw_paths, draw_schedule

__all__ = ["draw_paths", "draw_schedule"]
