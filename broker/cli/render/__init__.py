"""Printing replies and events."""
