"""Torque."""

from broker.executors.torque.executor import Torque

__all__ = ["Torque"]
