"""OpenPBS and PBS Pro."""

from broker.executors.pbs.executor import Pbs

__all__ = ["Pbs"]
