"""Choosing the runner for each waiting attempt, and which work to take back so that no room stays idle.

Work is assigned oldest first, and a runner starts it in that order. A large job therefore waits only for the
jobs before it, and never for a stream of small ones that came later.
"""

import heapq

from broker.jobs.model import Share
from broker.jobs.phases import Phase
from broker.jobs.pools.state import Line, Pools, Runner
from broker.messages.states import State

# A runner may be assigned twice its own size in work, plus twice what it has started within this many
# seconds. Short jobs then never wait for the feed, and few long ones have to be taken back.
AHEAD_SECONDS = 0.5
_MAX_BACKLOG = 2000
# Work that has waited this many seconds behind other work moves to a runner that can start it at once.
MOVE_AFTER = 1.5


def assign(pools: Pools, pool: str, cluster_time: float) -> None:
    """Assign all that the pool's runners should have. This must be committed before any of it is fed."""
    queue, now = pools.queues[pool], pools.table.clock()
    limits = {one: _most_load(one, now) for one in pools.runners_of(pool) if one.accepting}
    heads = [_head(line) for share in queue.ready if (line := queue.first(share))] if limits else []
    heapq.heapify(heads)
    while heads and limits:
        share = heapq.heappop(heads)[-1].share
        if (line := queue.first(share)) is None:
            continue
        able = [one for one in limits if one.can_run(share, cluster_time)]
        if not _still_waits(pools, line):
            pools.set_lines(line.job, ())
            pools.table.hand_off(line.job)
        elif runner := _choose(able, share, limits):
            run = pools.take_from(line)
            run.attempts[-1].runner = runner.uid
            pools.table.touch(line.job, run)
            pools.track(line.job, line.allocation, run)
        else:
            for one in able:  # Their next room is kept for this job.
                del limits[one]
            continue
        if following := queue.first(share):
            heapq.heappush(heads, _head(following))


def _still_waits(pools: Pools, line: Line) -> bool:
    """A job may have changed since it was queued, because the pools hear of that a moment later."""
    job, run = line.job, line.runs[0]
    wanted = run.state is State.QUEUED and not (job.cancelling or run.cancelling or pools.keeps(job))
    return wanted and line.allocation.phase is Phase.POOLED


def _head(line: Line) -> tuple[float, int, str, Line]:
    """Return the heap entry for a line. The oldest job comes first, and primary keys break a tie."""
    return line.job.accepted_at, line.job.pk, line.allocation.uid, line


def _choose(able: list[Runner], share: Share, limits: dict[Runner, float]) -> Runner | None:
    """The first runners are filled first, so that the others fall idle and leave when work is short."""
    if free := next((one for one in able if one.has_room(share)), None):
        return free
    open_ = (one for one in able if one.load < limits[one] and len(one.backlog) < _MAX_BACKLOG)
    return min(open_, key=lambda one: one.load / limits[one], default=None)


def _most_load(runner: Runner, now: float) -> float:
    starts = runner.starts
    while starts and starts[0][0] < now - AHEAD_SECONDS:
        starts.popleft()
    return 2 + 2 * sum(cpus for _, cpus in starts) / max(1, runner.size.cpus)


def rebalance(pools: Pools, pool: str, cluster_time: float) -> None:
    """Take back work that waits in one runner's backlog while another runner has room for it."""
    runners = [one for one in pools.runners_of(pool) if one.accepting]
    before, promised = pools.table.clock() - MOVE_AFTER, []
    for donor in runners:
        others = [one for one in runners if one is not donor and one.load < 1]
        for work in donor.backlog.values() if others and donor.load > 1 else ():
            if work.since > before:
                break
            able = (
                one for one in others if one.has_room(work.share) and one.can_run(work.share, cluster_time)
            )
            if target := next(able, None):
                pools.recalls[work.id] = work
                target.take(work.share, 1)
                promised.append((target, work.share))
    for target, share in promised:
        target.take(share, -1)
