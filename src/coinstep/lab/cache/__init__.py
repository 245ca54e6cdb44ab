"""Saved runs, and the evidence that one still holds."""
