"""Turning what is typed into requests."""
