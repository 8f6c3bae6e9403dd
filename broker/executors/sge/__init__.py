"""Grid Engine: Son of Grid Engine, and the forms that Univa and Open Cluster Scheduler print."""

from broker.executors.sge.executor import GridEngine

__all__ = ["GridEngine"]
