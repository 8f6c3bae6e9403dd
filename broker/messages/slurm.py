"""The `job.slurm` section."""

from broker.messages.fields import Strict


class SlurmOptions(Strict, kw_only=True):
    """What is particular to Slurm. Other schedulers ignore it."""
