"""Slurm, with or without accounting."""

from broker.executors.slurm.executor import Slurm

__all__ = ["Slurm"]
