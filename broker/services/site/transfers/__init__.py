"""Staging a job's inputs and collecting its outputs."""
