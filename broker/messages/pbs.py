"""The `job.pbs` section."""

from broker.messages.fields import Strict


class PbsOptions(Strict, kw_only=True):
    """What is particular to OpenPBS and PBS Pro. Other schedulers ignore it."""
