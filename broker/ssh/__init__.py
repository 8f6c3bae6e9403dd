"""Logging in to a site, and running scripts in its shells."""
