"""Decisions, as pure functions over typed values."""
