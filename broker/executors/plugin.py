"""What a scheduler's package offers through the entry point group `hpc_broker.executors`."""

import re
from collections.abc import Mapping

from msgspec import Struct

from broker.config import Section
from broker.executors.interface import Executor
from broker.executors.inventory_reader import InventoryReader, NoInventory


class Scheduler(Struct, frozen=True, kw_only=True):
    """One kind of scheduler. The name of its entry point is what operators write as `scheduler`."""

    executor: type[Executor]
    # How a directive begins in a script, or None if the scheduler reads no directives.
    directive_prefix: str | None = None
    # Its own tables under `[clusters.NAME]`, by their keys. It reads them with `Cluster.section`.
    settings: Mapping[str, type[Section]] = {}
    inventory_reader: type[InventoryReader] = NoInventory
    # Matches the start of each pending reason with which the scheduler says that waiting will not help.
    hopeless_reasons: re.Pattern[str] | None = None
    # Whether `check` may suggest this scheduler when a cluster turns out not to have the configured one.
    detectable: bool = True
