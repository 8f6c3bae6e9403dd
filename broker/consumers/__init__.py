"""Requests into the store, and replies out of it. Nothing here touches SSH."""
