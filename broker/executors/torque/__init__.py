"""Torque."""

import re

from broker.executors.plugin import Scheduler
from broker.executors.torque.executor import Torque
from broker.executors.torque.pbsnodes import TorqueInventoryReader

__all__ = ["SCHEDULER", "Torque"]

SCHEDULER = Scheduler(
    executor=Torque,
    directive_prefix="#PBS",
    inventory_reader=TorqueInventoryReader,
    hopeless_reasons=re.compile("Can Never Run"),
)
