"""A Linux machine with no scheduler. The script queue.sh, which the broker puts there, stands in for one."""

from broker.executors.host.executor import Host, HostInventoryReader, Machine
from broker.executors.plugin import Scheduler

SCHEDULER = Scheduler(
    executor=Host,
    settings={"machine": Machine},
    inventory_reader=HostInventoryReader,
    detectable=False,  # `check` must not suggest it, because it would work on any login node.
)
