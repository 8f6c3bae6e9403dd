"""How many allocations a pool should have, and when it has to wait before it asks for more."""

import math

import msgspec

from broker.config import Pool
from broker.jobs import cancels
from broker.jobs.model import Share
from broker.jobs.phases import OPEN_PHASES
from broker.jobs.pools.state import Pools, Runner
from broker.jobs.transitions import STARTED_STATES
from broker.messages.inventory import PoolInfo
from broker.messages.states import State

# A queued allocation is withdrawn once it has not been needed for this many seconds.
WITHDRAW_AFTER = 2
_FIRST_PAUSE, _LONGEST_PAUSE = 5, 600


class Failures(msgspec.Struct, frozen=True):
    """The allocations of a pool that have failed in a row. This is stored, for the site's next holder."""

    count: int = 0
    latest: str = ""
    resume_at: float = 0
    settings: str = ""  # The settings that failed. If they change, the count starts again.


class Scaler:
    """Decides for one pool. `settings` is None for a pool that has been removed from the settings."""

    def __init__(
        self, pools: Pools, size: Share, settings: Pool | None, earlier: Failures | None = None
    ) -> None:
        self._pools, self._size, self._settings = pools, size, settings
        self.failures = earlier if earlier and earlier.settings == repr(settings) else Failures()
        self._surplus_since: float | None = None

    def ended(self, runner: Runner) -> None:
        """Take in an allocation that is over."""
        job = runner.job
        if runner.worked:
            self.failures = Failures()
        elif job and job.outcome and (runner.requeued or not job.cancelling):
            waited = runner.declined or self._pools.queues[self._size.pool].ready
            if job.state is State.COMPLETED and not waited:
                return  # It was idle.
            words = job.outcome.message or "it ended before it had run a job"
            tail = (job.stderr_tail or "").strip().rpartition("\n")[2][:300]
            latest, count = f"{job.state}: {words}" + (f" ({tail})" if tail else ""), self.failures.count + 1
            pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(count - 2, 10)) if count > 1 else 0
            self.failures = Failures(count, latest, self._pools.table.clock() + pause, repr(self._settings))

    def step(self, cluster_time: float) -> int:
        """Withdraw or dismiss the allocations that are of no use. Returns how many more to submit."""
        table, now = self._pools.table, self._pools.table.clock()
        queue, runners = self._pools.queues[self._size.pool], self._pools.runners_of(self._size.pool)
        if any(one.worked and not one.ending for one in runners):
            self.failures = Failures()
        alive = [one for one in runners if one.job and not one.job.outcome]
        active = [one for one in alive if not one.ending]
        # An allocation that is too near its end for all that waits no longer counts as room.
        spent = [
            one
            for one in active
            if queue.ready and one.accepting and not any(one.can_run(it, cluster_time) for it in queue.ready)
        ]
        for runner in spent:
            runner.dismissed = not runner.work
        useful = [one for one in active if one not in spent]
        load = sum(count / self._at_once(share) for share, count in queue.ready.items())
        wanted = math.ceil(load + sum(one.load for one in useful) - 1e-9)
        running = [one for one in useful if _has_started(one)]
        if any(not any(one.can_run(share, cluster_time) for one in running) for share in queue.ready):
            wanted = max(wanted, len(running) + 1)
        most = self._settings.max_allocations if self._settings else 0
        surplus = [one for one in useful if not _has_started(one)][max(0, min(wanted, most) - len(running)) :]
        self._surplus_since = (self._surplus_since or now) if surplus else None
        for runner in surplus if now >= (self._surplus_since or now) + WITHDRAW_AFTER else ():
            if runner.job and table.has(runner.job, *OPEN_PHASES):
                cancels.request(table, runner.job, None, None)
        if self.failures.count > 1:  # One at a time, until one works.
            most = 0 if now < self.failures.resume_at else min(most, len(running) + 1)
        return max(0, min(wanted - len(useful), most - len(alive)))

    def _at_once(self, share: Share) -> int:
        """How many such jobs fit in one allocation."""
        size = self._size
        pairs = (size.cpus, share.cpus), (size.memory, share.memory), (size.gpus, share.gpus)
        return max(1, min(most // each for most, each in pairs if each))

    def info(self, bare: PoolInfo) -> PoolInfo:
        """Add the present counts to what the settings say of the pool."""
        runners = self._pools.runners_of(self._size.pool)
        alive = [one for one in runners if one.job and not one.job.outcome]
        running = [one for one in alive if _has_started(one)]
        backlog = sum(len(one.backlog) for one in runners)
        used = {one: one.cpus - sum(work.share.cpus for work in one.backlog.values()) for one in runners}
        # A runner reuses CPUs before the broker has read of the exits, so the sum can exceed its size.
        used = {one: min(cpus, one.size.cpus) for one, cpus in used.items()}
        bare.running_allocations, bare.queued_allocations = len(running), len(alive) - len(running)
        bare.used_cpus = sum(used.values())
        bare.free_cpus = sum(one.size.cpus - used[one] for one in running if not one.ending)
        bare.running_jobs = sum(len(one.work) for one in runners) - backlog
        bare.waiting_jobs = self._pools.queues[self._size.pool].waiting + backlog
        stuck = (one.job.stuck or one.job.message for one in alive if one.job and one not in running)
        bare.problem = next(filter(None, stuck), None)
        if self.failures.count > 1:
            bare.problem = (
                f"its last {self.failures.count} allocations failed, so it pauses before each new one; "
                f"the latest was {self.failures.latest}"
            )
        return bare


def _has_started(runner: Runner) -> bool:
    if runner.work or runner.state.ready_at is not None:
        return True
    return bool(runner.job and runner.job.state in STARTED_STATES)
