"""Slurm, with or without accounting."""

import re

from broker.executors.plugin import Scheduler
from broker.executors.slurm.executor import Slurm
from broker.executors.slurm.inventory.reader import SlurmInventoryReader

__all__ = ["SCHEDULER", "Slurm"]

SCHEDULER = Scheduler(
    executor=Slurm,
    directive_prefix="#SBATCH",
    inventory_reader=SlurmInventoryReader,
    hopeless_reasons=re.compile(
        r"Partition(?:Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(?:Account|QOS)"
        r"|(?:Account|QOS)NotAllowed|(?:QOS|Assoc)(?:Max\w*Per(?:Job|Node)|Min)"
    ),
)
