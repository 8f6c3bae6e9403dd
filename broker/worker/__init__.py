"""Wires the services of one worker together and keeps them running."""
