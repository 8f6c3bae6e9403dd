"""What is free on a cluster. Equal nodes are grouped, so fitting a job takes time per group, not node.

A piece here is one of the equal parts of a `Chunk`, such as an MPI task, and not a piece of an array.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain

from msgspec.structs import replace

from broker.messages.inventory import Node
from broker.placement.inventory import IN_SERVICE, Inventory
from broker.placement.requirements import CPUS, GPUS, MEMORY, Chunk, Option, slots_in

# Stands for an amount that is not known, or that the scheduler does not count. It stops no job.
UNKNOWN = math.inf

FreeResources = tuple[float, ...]  # It has an amount for each of a group's resources, CPUs first.


def _known(amount: float | None) -> float:
    return UNKNOWN if amount is None else amount


class NodeGroup:
    """Nodes that differ only in how much of them is free."""

    def __init__(self, sample: Node, total: FreeResources) -> None:
        self.sample = sample
        self.places = {name: place for place, name in enumerate((CPUS, MEMORY, GPUS, *sample.resources))}
        self.total = total
        self.features = frozenset(feature.lower() for feature in sample.features)
        # A node that has never reported may turn out to have anything that nodes report.
        self.silent = sample.state in ("down", "unknown") and sample.memory_bytes is None
        self.count = 0
        self.listed: Counter[FreeResources] = Counter()
        self.free: Counter[FreeResources] = Counter()

    def serves(self, option: Option) -> bool:
        node = self.sample
        if not (node.state in IN_SERVICE or (option.reserved and node.state == "reserved")):
            return False
        return any(queue in node.queues and queue not in node.closed_queues for queue in option.queues)

    def _open_slots(self, part: Chunk) -> list[int]:
        queues = (
            q for q in part.slot_queues if q in self.sample.queues and q not in self.sample.closed_queues
        )
        return [self.places[slots_in(queue)] for queue in queues]

    def has(self, resource: str) -> float:
        place = self.places.get(resource)
        return self.total[place] if place is not None else UNKNOWN if self.silent else 0

    def offers(self, patterns: Sequence[str]) -> bool:
        if self.silent and any("=" in pattern for pattern in patterns):
            return True
        return any(fnmatchcase(feature, pattern.lower()) for pattern in patterns for feature in self.features)

    def holds(self, part: Chunk) -> int:
        """How many pieces of the chunk one of these nodes could hold if it were empty."""
        left = {name: self.has(name) - amount for name, amount in part.per_node}
        if any(amount < 0 for amount in left.values()):
            return 0
        if any(self.has(name) < amount for name, amount in part.at_least):
            return 0
        fits = [left.get(name, self.has(name)) / amount for name, amount in part.each]
        if part.slot_queues:
            fits.append(sum(self.has(slots_in(queue)) for queue in part.slot_queues) / dict(part.each)[CPUS])
        return int(min([1 if part.apart else part.count, *fits]))

    def rooms(self, part: Chunk) -> Iterator[tuple[FreeResources, int, int]]:
        """Each set of free resources that fits a piece, how many nodes have it, and how many pieces fit."""
        each, once = dict(part.each), dict(part.per_node)
        needs = [(self.places[name], each.get(name, 0), once.get(name, 0)) for name in each | once]
        needs += [(self.places[name], 0, amount) for name, amount in part.at_least]
        most, slots = 1 if part.apart else part.count, self._open_slots(part)
        for room, nodes in self.free.items():
            if part.exclusive and room[0] < self.total[0]:
                continue
            pieces: float = min(most, sum(room[place] for place in slots) // each[CPUS]) if slots else most
            if not pieces:
                continue
            for place, amount, fixed in needs:
                left = room[place] - fixed
                if left < amount:
                    break
                if amount and left < amount * pieces:
                    pieces = left // amount
            else:
                yield room, nodes, int(pieces)

    def after(self, room: FreeResources, part: Chunk, pieces: int) -> FreeResources:
        left = list(room)
        for name, amount in part.each:
            left[self.places[name]] -= amount * pieces
        for name, amount in part.per_node:
            left[self.places[name]] -= amount
        wanted = room[0] - left[0]
        for place in self._open_slots(part):
            taken = min(wanted, left[place])
            left[place], wanted = left[place] - taken, wanted - taken
        if part.exclusive:
            left[0] = 0
        return tuple(left)

    def shift(self, before: FreeResources, after: FreeResources, nodes: int) -> None:
        # Full nodes are left out, so that a busy cluster is quick to search.
        for room, change in ((before, -nodes), (after, nodes)):
            if room[0] > 0:
                self.free[room] += change
                if not self.free[room]:
                    del self.free[room]


def _groups(nodes: Iterable[Node]) -> list[NodeGroup]:
    groups: dict[object, NodeGroup] = {}
    for node in nodes:
        more = node.resources.values()
        total = tuple(map(_known, (node.cpus, node.memory_bytes, node.gpus, *(c.total for c in more))))
        serving = node.state in IN_SERVICE
        key = (
            serving or node.state,
            total,
            tuple(node.resources),
            tuple(node.features),
            tuple(node.queues),
            tuple(node.closed_queues.items()),
        )
        group = groups.get(key) or groups.setdefault(key, NodeGroup(node, total))
        group.count += 1
        free = (node.free_cpus, node.free_memory_bytes, node.free_gpus, *(c.free for c in more))
        if node.state in ("free", "partly_used", "reserved"):
            room = tuple(whole if left is None else left for whole, left in zip(total, free, strict=True))
            if room[0] > 0:
                group.listed[room] += 1
    for group in groups.values():
        group.free = group.listed.copy()
    # Nodes without GPUs come first, as sites configure it, so that small jobs leave the GPU nodes free.
    return sorted(groups.values(), key=lambda group: (group.has(GPUS), group.has(CPUS)))


def _named(nodes: Iterable[Node], patterns: Sequence[str]) -> Iterator[Node]:
    """The nodes that match a pattern. Both names and patterns may leave out the domain."""
    whole = {pattern.lower() for pattern in patterns}
    globs = [pattern for pattern in whole if any(sign in pattern for sign in "*?[")]
    names = whole | {pattern.partition(".")[0] for pattern in whole}
    for node in nodes:
        name = node.name.lower()
        if name in names or name.partition(".")[0] in whole or any(fnmatchcase(name, it) for it in globs):
            yield node


Move = tuple[NodeGroup, FreeResources, FreeResources, int]


class ClusterCapacity:
    """What is free on a cluster: its inventory, less what has been reserved for jobs sent since."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.queues = {queue.name: queue for queue in inventory.queues}
        self._groups = _groups(inventory.nodes)
        self._selections: dict[object, list[NodeGroup]] = {}
        self._apart: dict[object, list[NodeGroup]] = {}
        self._suited: dict[object, list[NodeGroup]] = {}
        self.shared: dict[str, float] = {}
        # Free resources only shrink until `clear`, so options that did not fit need no second search.
        self._no_room: set[Option] = set()
        self.clear()

    def clear(self) -> None:
        """Give back everything that has been reserved."""
        for group in chain(self._groups, *self._apart.values()):
            group.free = group.listed.copy()
        self.shared = {name: _known(capacity.free) for name, capacity in self.inventory.shared.items()}
        self._no_room.clear()

    def groups(self, option: Option, part: Chunk | None = None) -> list[NodeGroup]:
        """The nodes of the option's queues; with `part`, those that it names."""
        hosts, not_hosts = (part.hosts, part.not_hosts) if part else ((), frozenset())
        key = option.queue, option.also, hosts, not_hosts
        if key not in self._selections:
            groups = self._groups
            if hosts or not_hosts:
                # These nodes get groups of their own, so what is reserved on them is seen only by jobs that
                # name the same nodes.
                if (hosts, not_hosts) not in self._apart:
                    nodes = (node for node in self.inventory.nodes if node.name.lower() not in not_hosts)
                    self._apart[hosts, not_hosts] = _groups(_named(nodes, hosts) if hosts else nodes)
                groups = self._apart[hosts, not_hosts]
            queues = set(option.queues)
            self._selections[key] = [group for group in groups if not queues.isdisjoint(group.sample.queues)]
        return self._selections[key]

    def featured(self, option: Option, part: Chunk) -> list[NodeGroup]:
        key = option.queue, option.also, part.hosts, part.not_hosts, part.features
        if key not in self._suited:
            self._suited[key] = [k for k in self.groups(option, part) if all(map(k.offers, part.features))]
        return self._suited[key]

    def usable(self, option: Option, part: Chunk) -> Iterator[NodeGroup]:
        """The nodes in service that could hold a piece."""
        return (group for group in self.featured(option, part) if group.serves(option) and group.holds(part))

    def short_of(self, option: Option) -> tuple[str, float] | None:
        """A shared resource of which too little is free, and how much is wanted."""
        return next((it for it in option.shared if self.shared.get(it[0], UNKNOWN) < it[1]), None)

    def has_room(self, option: Option) -> bool:
        moves = self._take(option)
        _undo(moves or [])
        return moves is not None

    def reserve(self, option: Option, copies: int = 1) -> None:
        """Take room for as many copies of the job as there is room for."""
        at_once = copies if _stackable(option) else 1
        while copies and at_once:
            at_once = min(at_once, copies)
            stack = option if at_once == 1 else _stacked(option, at_once)
            if self._take(stack) is None:
                at_once //= 2
                continue
            copies -= at_once
            for name, amount in stack.shared:
                if name in self.shared:
                    self.shared[name] -= amount

    def _take(self, option: Option) -> list[Move] | None:
        if option in self._no_room or self.short_of(option):
            return None
        moves: list[Move] = []
        for part in option.parts:
            found = self._find(option, part)
            if found is None:
                _undo(moves)
                self._no_room.add(option)
                return None
            for group, before, after, nodes in found:
                group.shift(before, after, nodes)
            moves += found
        return moves

    def _find(self, option: Option, part: Chunk) -> list[Move] | None:
        rooms: Iterable[tuple[NodeGroup, FreeResources, int, int]] = (
            (group, *room) for group in self.usable(option, part) for room in group.rooms(part)
        )
        if part.max_nodes and not part.apart:
            rooms = sorted(rooms, key=lambda room: -room[3])
        moves: list[Move] = []
        left, used, fewest = part.count, 0, part.fewest_nodes
        for group, room, nodes, most in rooms:
            while nodes and left:
                # Keep a piece back for each further node that the job must have.
                pieces = min(most, left - max(0, fewest - used - 1))
                alike = min(nodes, left if pieces == 1 else max(1, (left - max(0, fewest - used)) // pieces))
                if part.max_nodes and used + alike > part.max_nodes:
                    return None
                moves.append((group, room, group.after(room, part, pieces), alike))
                nodes, left, used = nodes - alike, left - pieces * alike, used + alike
            if not left:
                return moves
        return None


def _stackable(option: Option) -> bool:
    """Whether many copies can be reserved as one job, which spares a large array a search for each task."""
    return len(option.parts) == 1 and option.parts[0].fewest_nodes == 1 and not option.parts[0].exclusive


def _stacked(option: Option, copies: int) -> Option:
    part = option.parts[0]
    names = dict(part.each) | dict(part.per_node)
    if part.count > 1 and part.max_nodes != 1:  # Its pieces may lie on several nodes.
        whole = replace(part, count=part.count * copies, max_nodes=None)
    else:
        each = tuple((name, part.total(name)) for name in names)
        whole = replace(part, count=copies, each=each, per_node=(), apart=False, max_nodes=None)
    shared = tuple((name, amount * copies) for name, amount in option.shared)
    return replace(option, parts=(whole,), shared=shared)


def _undo(moves: Sequence[Move]) -> None:
    for group, before, after, nodes in reversed(moves):
        group.shift(after, before, nodes)
