"""What the services of one site's lease holder share."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from broker import metrics
from broker.backoff import Backoff
from broker.config import Config, Site, changes
from broker.database.wakeups import Wakeup
from broker.executors import launch_plan
from broker.executors.interface import AccountingQuery, CommandResult
from broker.executors.registry import executor_for
from broker.jobs import pieces, submissions
from broker.jobs.identity import CLOCK_SLACK, RowMatcher
from broker.jobs.model import Allocation, JobRecord
from broker.jobs.pacing import PollTimes, TokenBucket
from broker.jobs.phases import Phase
from broker.services.arrivals import Arrivals
from broker.services.site.gate import Gate
from broker.services.site.health import Health
from broker.services.site.listings import Listings
from broker.services.site.unreadable import Unreadable
from broker.services.table import PersistentJobTable
from broker.spool.directory import Spool
from broker.ssh.login import SshError
from broker.ssh.pool import ShellPool
from broker.ssh.relayed_login import RelayedLogin

_IN_SPOOL = (Phase.LIVE, Phase.UNCONFIRMED, Phase.COLLECTING)


def accounting_query(
    spool: Spool, matcher: RowMatcher, job: JobRecord, allocation: Allocation
) -> AccountingQuery:
    uid, since = allocation.uid, (allocation.sent_at or job.accepted_at) - CLOCK_SLACK
    submitted = matcher.submitted_between(job, allocation)
    return AccountingQuery(spool.tag(uid), allocation.native_id, since, f"jobs/{uid}", submitted)


class Access:
    """A worker's executor, shells and query budget for one site.

    They outlive a lease, so that restarting the site's services needs no new login and does not refill the
    budget.
    """

    def __init__(self, site: Site) -> None:
        self.site = site
        self.executor = executor_for(site.settings)
        self.shells = ShellPool(site.settings, self.executor.prelude)
        self.relayed_login = RelayedLogin(site.name, self.shells)
        self.budget = TokenBucket(site.settings.queries_per_minute, time.monotonic())

    def changed_to(self, site: Site) -> "Access":
        """The access for new settings. It keeps the connection if it can, as a login may need a person."""
        if site == self.site:
            return self
        new, old = Access(site), self.site.settings
        if changes.same_login(old, site.settings) and new.executor.prelude == self.executor.prelude:
            new.shells, new.relayed_login = self.shells, self.relayed_login
        if old.queries_per_minute == site.settings.queries_per_minute:
            new.budget = self.budget
        return new

    def close(self) -> None:
        self.relayed_login.stop()
        self.shells.close()


class Context:
    def __init__(self, config: Config, access: Access, table: PersistentJobTable, database_id: str) -> None:
        self.config, self.table, self.database = config, table, table.database
        self.site, self.settings = access.site, access.site.settings
        self.executor, self.shells, self.budget = access.executor, access.shells, access.budget
        self.relayed_login = access.relayed_login
        self.spool = Spool(
            self.site, self.shells, self.executor, database_id, config.namespace, table.lease.epoch
        )
        self.spool.in_use = lambda: any(table.in_phase[phase] for phase in _IN_SPOOL)
        self.log = structlog.get_logger(cluster=self.site.cluster, site=self.site.name)
        self.health = Health(self.site, table, self.spool)
        self.gate = Gate(config, self.site, table)
        self.reading = Unreadable(self.site, self.health).reading
        self.matcher = RowMatcher(table, self.spool.prefix)
        self.listings = Listings(self.poll_now)
        self.arrivals = Arrivals(table, Phase.READY, lambda _, job: launch_plan.validate(self.executor, job))
        self.poll_times = PollTimes(self.settings.poll_interval, self.budget, time.monotonic())
        self.poller_wakeup = Wakeup()
        self.active_at = time.monotonic()  # When a job was last sent, acted on, started or ended.
        self.health.quiet = lambda: time.monotonic() - self.active_at
        self.stopping = False
        self._in_flight = 0
        self._finished = Wakeup()

    async def query(self, line: str) -> CommandResult:
        """Ask the scheduler, within the site's budget."""
        await self.wait_for_query()
        return await self.spool.run(line)

    async def wait_for_query(self) -> None:
        """Take one query from the budget, and return when it may be made."""
        async with self.shells.shell():
            pass  # This raises if the site cannot be reached, before a token is spent.
        await asyncio.sleep(self.budget.take(time.monotonic()))
        metrics.SCHEDULER_CALLS.labels(self.site.name, "query").inc()

    async def act(self, line: str) -> CommandResult:
        """Have the scheduler change something, unless the lease has moved on."""
        metrics.SCHEDULER_CALLS.labels(self.site.name, "control").inc()
        return await self.spool.act(line)

    async def spare_budget(self, timeout: float) -> None:
        """Wait until a query would delay no poll, but no longer than `timeout`."""
        deadline = time.monotonic() + timeout
        while (now := time.monotonic()) < deadline and (wait := self.budget.until(TokenBucket.SPARE, now)):
            await asyncio.sleep(min(wait + 0.01, deadline - now))

    def poll_now(self) -> None:
        self.active_at = time.monotonic()
        self.poll_times.hurry(self.active_at)
        self.poller_wakeup.notify()

    def poll_soon(self) -> None:
        """Poll once the budget has queries to spare, to see the effect of something that is not urgent."""
        self.active_at = time.monotonic()
        self.poll_times.look_soon(self.active_at)
        self.poller_wakeup.notify()

    def due_to_send(self, job: JobRecord) -> bool:
        """Whether the job has something to send, and the gate does not keep it."""
        table = self.table
        due = table.holds(job) and (submissions.sendable(job) or pieces.has_more(table, job))
        return due and not self.gate.keeps(job)

    def backoff(self) -> Backoff:
        """The pauses of a service that waits out a fault of the cluster."""
        return Backoff(0.5, min(15, self.settings.poll_interval))

    def accounting_query(self, job: JobRecord, allocation: Allocation) -> AccountingQuery:
        return accounting_query(self.spool, self.matcher, job, allocation)

    def report_error(self, action: str, error: Exception) -> None:
        """Report a fault of the cluster that the service will wait out."""
        if self.health.cause is None:
            self.log.warning(f"could not {action}", cause=str(error))
        if isinstance(error, SshError):
            self.health.suspect()

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """A worker that is stopping waits for the work in this block."""
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self._finished.notify()

    async def drain(self) -> None:
        self.stopping = True
        while self._in_flight:
            await self._finished.wait(None)
        await self.table.flush()
