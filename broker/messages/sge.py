"""The `job.sge` section."""

from broker.messages.fields import Strict


class SgeOptions(Strict, kw_only=True):
    """What is particular to Grid Engine. Other schedulers ignore it."""
