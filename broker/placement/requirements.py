"""What a job asks of a cluster, in terms that hold for every scheduler.

Each scheduler's folder builds this from the very options that it would submit. What it cannot read it leaves
out, so requirements are a lower bound: a cluster that cannot meet them cannot run the job.
"""

from collections.abc import Mapping

from msgspec import Struct

from broker.messages import units

CPUS, MEMORY, GPUS = "cpus", "memory_bytes", "gpus"

Amounts = tuple[tuple[str, float], ...]


def amounts(wanted: Mapping[str, float | None]) -> Amounts:
    return tuple((name, amount) for name, amount in wanted.items() if amount)


def slots_in(queue: str) -> str:
    """The resource name for a node's slots in this queue. On Grid Engine, each queue has its own slots."""
    return f"slots in {queue}"


class Chunk(Struct, frozen=True, kw_only=True, cache_hash=True):
    """A number of equal pieces of a job, such as tasks, chunks or slots. No piece spans nodes."""

    count: int = 1
    each: Amounts = ()
    per_node: Amounts = ()  # This is taken once on every node that has a piece.
    at_least: Amounts = ()  # A node must have this much, and the job does not use it up.
    slot_queues: tuple[str, ...] = ()  # For each of its CPUs, a piece takes a slot in any of these queues.
    apart: bool = False  # Each piece needs a node of its own.
    min_nodes: int = 1
    max_nodes: int | None = None
    exclusive: bool = False
    features: tuple[tuple[str, ...], ...] = ()  # One pattern of each group must match.
    hosts: tuple[str, ...] = ()  # If there are any, a node's name must match one of these patterns.
    not_hosts: frozenset[str] = frozenset()  # These names are in lower case.

    @property
    def fewest_nodes(self) -> int:
        return self.count if self.apart else min(self.min_nodes, self.count)

    @property
    def on_one_node(self) -> dict[str, float]:
        """What the fullest node must give at least."""
        pieces = -(-self.count // self.max_nodes) if self.max_nodes and not self.apart else 1
        need = {name: amount * pieces for name, amount in self.each}
        for name, amount in self.per_node:
            need[name] = need.get(name, 0) + amount
        for name, amount in self.at_least:
            need[name] = max(need.get(name, 0), amount)
        return need

    def total(self, resource: str) -> float:
        each, once = dict(self.each).get(resource, 0), dict(self.per_node).get(resource, 0)
        return each * self.count + once * self.fewest_nodes


class Option(Struct, frozen=True, kw_only=True, cache_hash=True):
    """The job as it would be in one queue."""

    queue: str
    parts: tuple[Chunk, ...] = ()
    walltime: int | None = None
    most_nodes: int | None = None  # This is set if the request limits the number of nodes.
    shared: Amounts = ()
    also: tuple[str, ...] = ()  # It may use the nodes of these queues at the same time.
    reserved: bool = False  # It may use reserved nodes.
    limited: bool = True  # The queue's limits are certain to apply to it.
    barred: str | None = None  # Why the queue can never run it, where only the scheduler's own code can tell.
    delayed: str | None = None  # Why it must wait, where only the scheduler's own code can tell.
    detour: bool = False  # The job would not go to this queue by itself, so the broker must name it.

    @property
    def queues(self) -> tuple[str, ...]:
        return self.queue, *self.also

    def total(self, resource: str) -> float:
        return sum(part.total(resource) for part in self.parts)


class Preference(Struct, frozen=True):
    """A soft preference: it is met if the job could start as soon with it as without."""

    words: str
    options: tuple[Option, ...]


class Requirements(Struct, frozen=True, kw_only=True, cache_hash=True):
    options: tuple[Option, ...] = ()
    barred: str | None = None  # This says why no queue can run the job.
    unclear: str | None = None  # This says why the listing cannot tell whether the job fits.
    preferences: tuple[Preference, ...] = ()
    copies: int = 1  # So many tasks of an array may run at once.
    held: bool = False
    # The job goes to this pool, and takes so many CPUs there. The options are those of one allocation.
    pool: str | None = None
    pool_cpus: int = 0


def number(resource: str, amount: float) -> str:
    """An amount as a person would write it."""
    if not resource.endswith("_bytes"):
        return f"{amount:.12g}"
    exact = units.format_size(int(amount)) if amount else "0"
    if len(exact) <= 7:
        return exact
    return f"{amount / 1024**3:.1f}G" if amount >= 1024**3 else f"{amount / 1024**2:.1f}M"


def words(resource: str, amount: float) -> str:
    """Such as `4 GPUs`, `8G of memory` or `2 slots`."""
    if resource.endswith("_bytes"):
        return f"{number(resource, amount)} of {resource.removesuffix('_bytes')}"
    noun = {CPUS: "CPUs", GPUS: "GPUs"}.get(resource, resource)
    if noun.startswith(slots_in("")):  # The message that these words go into already names the queue.
        noun = "slots"
    first, space, rest = noun.partition(" ")
    if first not in ("CPUs", "GPUs", "nodes", "slots", "jobs", "licences"):
        return f"{number(resource, amount)} of {noun}"
    return f"{number(resource, amount)} {first[:-1] if amount == 1 else first}{space}{rest}"
