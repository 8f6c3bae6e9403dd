"""Grid Engine: Son of Grid Engine, and the forms that Univa and Open Cluster Scheduler print."""

from broker.executors.plugin import Scheduler
from broker.executors.sge.executor import GridEngine
from broker.executors.sge.inventory.reader import GridEngineInventoryReader
from broker.executors.sge.settings import GridEngineNames

__all__ = ["SCHEDULER", "GridEngine"]

SCHEDULER = Scheduler(
    executor=GridEngine,
    directive_prefix="#$",
    inventory_reader=GridEngineInventoryReader,
    settings={"sge": GridEngineNames},
)
