"""One complete listing of a cluster, and what changed since the last."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from broker.messages.inventory import Capacity, Node, NodeState, ParallelEnvironment, Queue, Totals

IN_SERVICE: frozenset[NodeState] = frozenset({"free", "partly_used", "full"})
OUT_OF_SERVICE: frozenset[NodeState] = frozenset({"offline", "down", "unknown"})

Attributes = dict[str, str]


class Inventory(Struct, kw_only=True, omit_defaults=True):
    nodes: list[Node]
    queues: list[Queue]
    parallel_environments: list[ParallelEnvironment] = []
    # Resources that are counted over the whole cluster: licences, and quotas, which have no total. The keys
    # appear in messages, so they are worded for people.
    shared: dict[str, Capacity] = {}
    # The scheduler's own settings, by kind and name. Only that scheduler's executor reads them, to work out a
    # job's requirements.
    settings: dict[str, dict[str, Attributes]] = {}

    def setting(self, kind: str, name: str = "") -> Attributes:
        return self.settings.get(kind, {}).get(name, {})


# The settings that seldom change are read again after this long.
SETTINGS_INTERVAL = 900


class InventoryListing(Struct):
    inventory: Inventory
    shown: list[int]  # The scheduler had these jobs of the site when the listing began.


class Summary(Struct, kw_only=True, omit_defaults=True):
    """A site's listing without its nodes. If a listing fails, this keeps the last complete one."""

    time: float | None = None
    settings_time: float = 0  # The last listing that also read the settings ended at this time.
    error: str | None = None
    totals: Totals | None = None
    queues: list[Queue] = []
    parallel_environments: list[ParallelEnvironment] = []


def occupancy(total: int | None, free: int | None) -> NodeState:
    """The state of a node in service."""
    if free is None or total is None:
        return "free"
    return "full" if free <= 0 else "free" if free >= total else "partly_used"


def totals(nodes: Sequence[Node]) -> Totals:
    sums: dict[str, int] = {}
    for name in ("cpus", "memory_bytes", "gpus"):
        whole = used = free = 0
        for node in nodes:
            has, left = getattr(node, name) or 0, getattr(node, f"free_{name}")
            whole += has
            if left is not None:
                used += max(0, has - left)
                free += left if node.state in IN_SERVICE else 0
        sums |= {name: whole, f"used_{name}": used, f"free_{name}": free}
    return Totals(nodes=dict(Counter(node.state for node in nodes)), **sums)


def outages(before: dict[str, NodeState], nodes: Sequence[Node]) -> Iterator[tuple[Node, NodeState]]:
    """Nodes that left service, came back, or are out in another way, each with its former state."""
    for node in nodes:
        previous = before.get(node.name, node.state)
        if previous != node.state and not OUT_OF_SERVICE.isdisjoint((previous, node.state)):
            yield node, previous
