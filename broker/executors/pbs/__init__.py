"""OpenPBS and PBS Pro."""

import re

from broker.executors.pbs.executor import Pbs
from broker.executors.pbs.pbsnodes import PbsInventoryReader
from broker.executors.plugin import Scheduler

__all__ = ["SCHEDULER", "Pbs"]

SCHEDULER = Scheduler(
    executor=Pbs,
    directive_prefix="#PBS",
    inventory_reader=PbsInventoryReader,
    hopeless_reasons=re.compile("Can Never Run"),
)
