"""Jobs that wait for other jobs. Each edge is touched a fixed number of times, however the jobs arrive.

Between two stages of a pipeline, many jobs have the same long `after`. They share a barrier, which is a node
of the graph that waits for those parents in their place. So the edges are the sum of the two stages' sizes,
and not their product.
"""

import hashlib
import sys
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

from broker.jobs.model import Outcome
from broker.messages.job import After
from broker.messages.states import Reason, State

Key = tuple[str, str]  # A tenant and a job's id.

# `lost` is no evidence of failure, and a cancelled or rejected job did not fail.
_ENDS = {"completed": State.COMPLETED, "failed": State.FAILED}
# A message names at most so many jobs.
_NAMED = 5
# A search for cycles waits for one new job for every so many jobs that the last search visited.
_REACH_PER_JOB = 8
# A list of at least so many parents gets a barrier.
_BARRIER_FROM = 16
# How many edges to unfinished parents one tenant may have.
MAX_EDGES = 2_000_000


@cache
def _with(conditions: frozenset[str], on: str) -> frozenset[str]:
    """There are only a few sets of conditions, and all edges share them."""
    return conditions | {on}


def _barrier_name(after: Sequence[After]) -> str:
    """The name has a space, which no job's id has."""
    text = "\n".join(sorted(f"{edge.job_id} {edge.on}" for edge in after))
    return f"barrier {hashlib.sha256(text.encode()).hexdigest()}"


class Graph:
    """Learns of jobs and of their ends, and yields the children whose wait is over."""

    def __init__(self, arrival_window: float) -> None:
        self._window = arrival_window
        # For each waiting job, its unfinished parents and how each of them must end.
        self._parents: dict[Key, dict[Key, frozenset[str]]] = {}
        self._children: dict[Key, dict[Key, None]] = {}
        # For each parent that has not been submitted yet, its children and how long each of them waits.
        self._absent: dict[Key, dict[Key, float]] = {}
        self._members: dict[Key, dict[Key, float]] = {}  # Each barrier's jobs, and how long each waits.
        self._edges = Counter[str]()  # By tenant.
        self._unchecked: list[Key] = []  # The jobs that were added since the last search for cycles.
        self._last_reach = 0
        self._last_barrier: tuple[Sequence[After], str] = (), ""
        self._settled: deque[tuple[Key, Outcome | None]] = deque()

    def __contains__(self, key: Key) -> bool:
        return key in self._parents

    def __len__(self) -> int:
        return len(self._parents)

    def add(self, key: Key, after: Sequence[After], since: float, *, limited: bool = True) -> list[Key]:
        """Let a job wait. Returns the parents to look up, which are absent until `seen` says otherwise."""
        tenant, deadline = key[0], since + self._window
        node = (tenant, self._barrier_for(after)) if len(after) >= _BARRIER_FROM else key
        known = node in self._members
        if limited and not known and self._edges[tenant] + len(after) > MAX_EDGES:
            message = f"the tenant's waiting jobs would have over {MAX_EDGES:,} entries in `after`"
            self._settle(key, Outcome(State.REJECTED, reason=Reason.DEPENDENCY.value, message=message))
            return []
        if not known:
            self._link(node, after, deadline)
        if node is not key:
            self._members.setdefault(node, {})[key] = deadline
            self._parents[key] = {node: frozenset()}
            self._children.setdefault(node, {})[key] = None
            self._edges[tenant] += 1
        self._unchecked.append(key)
        return [] if known else list(self._parents[node])

    def _barrier_for(self, after: Sequence[After]) -> str:
        """A barrier's jobs usually come together, and comparing two lists is far quicker than naming one."""
        if after != self._last_barrier[0]:
            self._last_barrier = after, _barrier_name(after)
        return self._last_barrier[1]

    def _link(self, node: Key, after: Sequence[After], deadline: float) -> None:
        parents = self._parents[node] = {}
        for edge in after:
            parent = node[0], sys.intern(edge.job_id)
            parents[parent] = _with(parents.get(parent, frozenset()), edge.on)
            self._children.setdefault(parent, {})[node] = None
            self._absent.setdefault(parent, {})[node] = deadline
        self._edges[node[0]] += len(parents)

    def seen(self, parent: Key, state: State) -> None:
        """Record that a job exists, and if its state is final, that it has ended. A repeat is harmless."""
        self._absent.pop(parent, None)
        if not state.final:
            return
        self._forget(parent)
        for child in self._children.pop(parent, {}):
            wanted = self._parents[child].pop(parent)
            self._edges[parent[0]] -= 1
            if missed := sorted(on for on in wanted if _ENDS.get(on, state) is not state):
                message = f"its parent {parent[1]} had to end {missed[0]}, but ended {state.value}"
                self._settle(child, Outcome(State.CANCELLED, reason=Reason.DEPENDENCY.value, message=message))
            elif not self._parents[child]:
                self._settle(child, None)

    def overdue(self, now: float) -> list[Key]:
        """Absent parents that some child has awaited long enough. Look for them once more, then `expire`."""
        return [parent for parent, children in self._absent.items() if min(children.values()) <= now]

    def expire(self, parents: Collection[Key], now: float) -> None:
        postponed: dict[Key, float] = {}
        for parent in parents:
            for child, deadline in list(self._absent.get(parent, {}).items()):
                if deadline > now:
                    continue
                message = f"its parent {parent[1]} was not submitted within {self._window:g} s"
                outcome = Outcome(State.REJECTED, reason=Reason.DEPENDENCY.value, message=message)
                if child not in postponed:
                    waits = self._members.get(child, {child: deadline})
                    for key in [key for key, until in waits.items() if until <= now]:
                        self._settle(key, outcome)
                if child in self._members:  # The jobs that joined this barrier later wait on.
                    postponed[child] = postponed.get(child) or min(self._members[child].values())
                    self._absent[parent][child] = postponed[child]

    def reject_cycles(self, *, surely: bool) -> None:
        """Search for cycles through the jobs added since the last search.

        Unless `surely`, it runs only once the new jobs number an eighth of those that the last search
        visited. That keeps the total time linear.
        """
        if not surely and len(self._unchecked) * _REACH_PER_JOB < self._last_reach:
            return
        # A new cycle must run through a new job that has a child. Jobs that arrive in order have none yet.
        roots = [key for key in self._unchecked if key in self._parents and key in self._children]
        self._unchecked.clear()
        for nodes in list(self._cycles(roots)):
            cycle = [key for key in nodes if key not in self._members]
            names = some(sorted(job_id for _, job_id in cycle), len(cycle))
            message = f"`after` forms a cycle of {names}"
            for key in cycle:
                self._settle(key, Outcome(State.REJECTED, reason=Reason.DEPENDENCY.value, message=message))

    def settled(self) -> Iterator[tuple[Key, Outcome | None]]:
        """Jobs that may go on (None) or must end. The end of one settles its descendants in turn."""
        while self._settled:
            key, outcome = self._settled.popleft()
            yield key, outcome
            if outcome:
                self.seen(key, outcome.state)

    def awaited(self, key: Key) -> str:
        """The message that says which parents the job still waits for."""
        parents = self._parents[key]
        if (first := next(iter(parents))) in self._members:
            parents = self._parents[first]
        return f"waits for {some((job_id for _, job_id in parents), len(parents))}"

    def _settle(self, key: Key, outcome: Outcome | None) -> None:
        for job in list(self._members.get(key, (key,))):
            self._forget(job)
            self._settled.append((job, outcome))

    def _forget(self, key: Key) -> None:
        for parent in self._parents.pop(key, {}):
            self._edges[key[0]] -= 1
            for edges in (self._children, self._absent):
                if parent in edges:
                    edges[parent].pop(key, None)
                    if not edges[parent]:
                        del edges[parent]
            if members := self._members.get(parent):
                del members[key]
                if not members:
                    del self._members[parent]
                    self._forget(parent)

    def _cycles(self, roots: Sequence[Key]) -> Iterator[list[Key]]:
        """Tarjan's strongly connected components, without recursion, among jobs that can be on one."""
        possible = self._smaller_reach(roots)
        self._last_reach = len(possible)
        order: dict[Key, int] = {}
        low: dict[Key, int] = {}  # Only the jobs on the stack are in here.
        stack: list[Key] = []
        for root in roots:
            if root in order:
                continue
            path = [(root, iter(self._parents[root]))]
            order[root] = low[root] = len(order)
            stack.append(root)
            while path:
                key, parents = path[-1]
                parent = next(parents, None)
                if parent is None:
                    path.pop()
                    if low[key] < order[key]:
                        low[path[-1][0]] = min(low[path[-1][0]], low[key])
                        continue
                    members = []
                    while key in low:
                        members.append(stack.pop())
                        del low[members[-1]]
                    if len(members) > 1 or key in self._parents[key]:
                        yield members
                elif parent in low:
                    low[key] = min(low[key], order[parent])
                elif parent in possible and parent not in order:
                    order[parent] = low[parent] = len(order)
                    stack.append(parent)
                    path.append((parent, iter(self._parents[parent])))

    def _smaller_reach(self, roots: Sequence[Key]) -> set[Key]:
        """The roots' ancestors or their descendants, whichever is complete first. A cycle lies within both.

        Going both ways in step keeps a long chain cheap whether it arrives forwards or backwards.
        """
        searches = [(edges, set(roots), list(roots)) for edges in (self._parents, self._children)]
        while True:
            for edges, reached, todo in searches:
                if not todo:
                    return reached
                for key in edges.get(todo.pop(), ()):
                    if key not in reached and key in self._parents:
                        reached.add(key)
                        todo.append(key)


def some(names: Iterable[str], count: int) -> str:
    """List the first few of `count` names, as in "a, b, c, d, e and 7 more"."""
    return ", ".join(islice(names, _NAMED)) + (f" and {count - _NAMED} more" if count > _NAMED else "")
