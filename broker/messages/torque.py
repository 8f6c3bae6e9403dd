"""The `job.torque` section."""

from broker.messages.fields import Strict


class TorqueOptions(Strict, kw_only=True):
    """What is particular to Torque. Other schedulers ignore it."""
