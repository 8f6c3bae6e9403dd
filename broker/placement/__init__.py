"""Choosing a cluster and a queue for a job, with no I/O."""
