"""Whether a cluster can start a job now, later or never, and why.

`never` needs a mismatch that no waiting can cure. Whatever is not known counts in the job's favour.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from broker.messages import units
from broker.messages.inventory import Queue, When
from broker.placement.capacity import UNKNOWN, ClusterCapacity, NodeGroup
from broker.placement.requirements import CPUS, GPUS, MEMORY, Chunk, Option, Requirements, number, words

RANK: dict[When, int] = {"now": 0, "later": 1, "never": 2}

_CLOSED = {
    "stopped": "stopped",
    "disabled": "disabled",
    "suspended": "suspended",
    "load_alarm": "in load alarm",
}


class Finding(Struct, frozen=True):
    """When one queue could start the job, and why."""

    option: Option
    when: When
    reason: str
    blocked: bool = False  # It waits for something other than the end of other jobs.

    @property
    def rank(self) -> tuple[int, bool]:
        return RANK[self.when], self.blocked

    def __str__(self) -> str:
        return f"{'+'.join(self.option.queues)}: {self.reason}"


class Fit(Struct, frozen=True):
    """When one cluster could start the job, and why."""

    when: When
    findings: Sequence[Finding] = ()
    best: Finding | None = None
    cause: str | None = None  # This reason holds for every queue.
    unmet: Sequence[str] = ()

    @property
    def reasons(self) -> list[str]:
        ordered = sorted(self.findings, key=lambda finding: finding.rank)
        return [*([self.cause] if self.cause else []), *dict.fromkeys(map(str, ordered))]

    @property
    def summary(self) -> str:
        """The reasons in one line, with queues that have the same reason named together."""
        queues: dict[str, dict[str, None]] = {}
        for finding in self.findings:
            queues.setdefault(finding.reason, {}).update(dict.fromkeys(finding.option.queues))
        lines = (f"{', '.join(names)}: {reason}" for reason, names in queues.items())
        return "; ".join(filter(None, (self.cause, *lines)))


class FeasibilityChecker:
    """Checks jobs against one inventory, and remembers the findings that do not depend on the load."""

    def __init__(self, capacity: ClusterCapacity) -> None:
        self.capacity = capacity
        self._fixed: dict[Option, Finding | None] = {}

    def fit(self, requirements: Requirements, detours: bool = False) -> Fit:
        """Work out when the cluster could start the job.

        With `detours`, a job that can never start in the queues that it would go to may be given another
        queue.
        """
        if requirements.barred:
            return Fit("never", cause=requirements.barred)
        findings = [self.finding(option) for option in requirements.options if not option.detour]
        hints = []
        if all(finding.when == "never" for finding in findings):
            others = [self.finding(option) for option in requirements.options if option.detour]
            if detours:
                findings += others
            else:
                hints = [
                    finding.option.queue
                    for finding in others
                    if finding.when != "never" and not finding.blocked
                ]
        if not findings:
            return Fit(
                "later", cause=requirements.unclear or "the listing does not show which queue would take it"
            )
        best = min(findings, key=lambda finding: finding.rank)
        if best.when == "never":
            hint = f"it would fit if it named the queue {' or '.join(hints)}" if hints else None
            return Fit("never", findings, cause=hint)
        unmet = [
            preference.words
            for preference in requirements.preferences
            if not any(
                self.finding(option).rank <= best.rank
                for option in preference.options
                if not option.detour or option.queue == best.option.queue
            )
        ]
        return Fit(best.when, findings, best, unmet=unmet)

    def finding(self, option: Option) -> Finding:
        if option not in self._fixed:
            self._fixed[option] = self._regardless_of_load(option)
        if fixed := self._fixed[option]:
            return fixed
        if short := self.capacity.short_of(option):
            free = number(short[0], max(0, self.capacity.shared[short[0]]))
            return Finding(option, "later", f"needs {words(*short)}; {free} left")
        if self.capacity.has_room(option):
            return Finding(option, "now", "has room now")
        return Finding(option, "later", f"no room at present for {_size(option)}")

    def _regardless_of_load(self, option: Option) -> Finding | None:
        queue = self.capacity.queues.get(option.queue)
        if queue is None:
            return Finding(option, "never", "there is no such queue")
        if reason := option.barred or self._mismatch(option, queue):
            return Finding(option, "never", reason)
        if reason := option.delayed or self._obstacle(option, queue):
            return Finding(option, "later", reason, blocked=True)
        return None

    def _mismatch(self, option: Option, queue: Queue) -> str | None:
        if not queue.allowed:
            return "this login may not use the queue"
        if option.limited and (reason := over_limit(option, queue)):
            return reason
        for name, amount in option.shared:
            capacity = self.capacity.inventory.shared.get(name)
            if capacity and capacity.total is not None and capacity.total < amount:
                return f"needs {words(name, amount)}; there are {number(name, capacity.total)}"
        if not self._shows_every_node(option, queue):
            return None
        return next(filter(None, (self._too_big(option, part) for part in option.parts)), None)

    def _shows_every_node(self, option: Option, queue: Queue) -> bool:
        # Elastic clusters start with no nodes, or hide those that are switched off.
        listed = sum(group.count for group in self.capacity.groups(option))
        return listed > 0 and listed >= (queue.nodes or 0)

    def _too_big(self, option: Option, part: Chunk) -> str | None:
        named = self.capacity.groups(option, part)
        if not named:
            return f"has no node {' or '.join(part.hosts)}" if part.hosts else "all its nodes are excluded"
        groups = self.capacity.featured(option, part)
        if not groups:
            lacking = [
                patterns for patterns in part.features if not any(group.offers(patterns) for group in named)
            ]
            return "no node has " + " and ".join(
                " or ".join(patterns) for patterns in lacking or part.features
            )
        if _enough(groups, part):
            return None
        such = "such " if len(groups) < len(self.capacity.groups(option)) else ""
        on_one = part.on_one_node
        for name, amount in sorted(on_one.items(), key=lambda need: not need[0].startswith("slots")):
            largest = max(group.has(name) for group in groups)
            if largest < amount:
                has = f"the largest {such}node has {number(name, largest)}"
                return f"needs {words(name, amount)} per node; {has if largest else f'no {such}node has any'}"
        able = sum(group.count for group in groups if group.holds(part))
        if not able or part.max_nodes == 1:
            return f"no one node has {_listed(on_one)}"
        if able < part.fewest_nodes:
            return f"needs {words('nodes', part.fewest_nodes)} with {_listed(on_one)} each; there are {able}"
        most = _most_pieces(groups, part)
        within = f" on {words('nodes', part.max_nodes)}" if part.max_nodes else ""
        wanted, there = ({name: amount * n for name, amount in part.each} for n in (part.count, most))
        return f"needs {_listed(wanted)}{within}; the nodes can give {_listed(there)}"

    def _obstacle(self, option: Option, queue: Queue) -> str | None:
        if queue.state != "open":
            return f"the queue is {_CLOSED[queue.state]}"
        for part in option.parts:
            if _enough(list(self.capacity.usable(option, part)), part):
                continue
            out: Counter[str] = Counter()
            for group in self.capacity.featured(option, part):
                if group.holds(part) and not group.serves(option):
                    closed = group.sample.closed_queues.get(option.queue)
                    out[_CLOSED[closed] if closed else group.sample.state] += group.count
            if not out:
                return "no node that could run it is listed at present"
            states = ", ".join(f"{count} {state}" for state, count in out.items())
            return f"waits for nodes that are out of service ({states})"
        return None


def over_limit(option: Option, queue: Queue) -> str | None:
    if option.walltime and queue.max_walltime_seconds and option.walltime > queue.max_walltime_seconds:
        asked, limit = map(units.format_duration, (option.walltime, queue.max_walltime_seconds))
        return f"needs {asked}; the time limit is {limit}"
    nodes = max((part.fewest_nodes for part in option.parts), default=1)
    for name, amount, most in (
        ("nodes", nodes, queue.max_nodes),
        (CPUS, option.total(CPUS), queue.max_cpus),
        (MEMORY, option.total(MEMORY), queue.max_memory_bytes),
        (GPUS, option.total(GPUS), queue.max_gpus),
    ):
        if most is not None and amount > most:
            return f"needs {words(name, amount)}; the limit for a job is {number(name, most)}"
    if option.most_nodes and option.most_nodes < (queue.min_nodes or 0):
        return f"asks for {words('nodes', option.most_nodes)}; a job must have at least {queue.min_nodes}"
    return None


def _most_pieces(groups: Sequence[NodeGroup], part: Chunk) -> int:
    pieces, nodes = 0, part.max_nodes or UNKNOWN
    for holds, count in sorted(((group.holds(part), group.count) for group in groups), reverse=True):
        used = int(min(count, nodes))
        pieces, nodes = pieces + holds * used, nodes - used
    return pieces


def _enough(groups: Sequence[NodeGroup], part: Chunk) -> bool:
    """Whether these nodes could hold the part if they were empty."""
    able = sum(group.count for group in groups if group.holds(part))
    return able >= part.fewest_nodes and _most_pieces(groups, part) >= part.count


def _listed(amounts: dict[str, float]) -> str:
    # On Grid Engine a job takes a slot for each CPU, so naming both would say the same thing twice.
    slots = any(name.startswith("slots") for name in amounts)
    return " and ".join(words(*it) for it in amounts.items() if not (slots and it[0] == CPUS)) or "room"


def _size(option: Option) -> str:
    names = dict.fromkeys(name for part in option.parts for name, _ in (*part.each, *part.per_node))
    needs = {name: option.total(name) for name in names}
    needs |= {name: amount for part in option.parts for name, amount in part.at_least}
    nodes = max((part.fewest_nodes for part in option.parts), default=1)
    whole = " on whole nodes" if any(part.exclusive for part in option.parts) else ""
    return _listed(needs) + (f" on {nodes} nodes" if nodes > 1 else whole)
