"""Giving pools the allocations that they need, and telling how each pool is doing."""

import secrets
import time

import sqlalchemy as sa
from msgspec.structs import replace

from broker.database import jobs as job_rows
from broker.database import leases, restores, sites, sql, wakeups
from broker.database.leases import Lease
from broker.executors import pooling
from broker.jobs.model import INTERNAL, UID_LENGTH, UNKNOWN_RUNNER, JobRecord, Share
from broker.jobs.pools import intake, progress
from broker.jobs.pools.scaling import Failures, Scaler
from broker.jobs.pools.state import Pools
from broker.services.site.context import Context
from broker.spool import pools as spool_pools

# The counts are stored no more often than every so many seconds.
REPORT_INTERVAL = 1


class Allocations:
    def __init__(self, context: Context, pools: Pools) -> None:
        self._context, self._table, self._pools = context, context.table, pools
        self._scalers: dict[str, Scaler] = {}
        self._reported_at = self._scale_at = 0.0
        self._earlier_failures: dict[str, Failures] = {}

    async def load(self) -> None:
        """Go on with the back-off of the site's last holder."""
        if self._context.settings.pools:
            status = (await self._context.database.read(sites.statuses)).get(self._table.lease.name)
            self._earlier_failures = status.failing_pools if status else {}

    def _scaler(self, name: str) -> Scaler:
        if name not in self._scalers:
            settings = self._context.settings.pools.get(name)
            size = pooling.size_of(name, settings) if settings else Share(name, 0, 0)
            self._scalers[name] = Scaler(self._pools, size, settings, self._earlier_failures.get(name))
        return self._scalers[name]

    async def find_records(self) -> None:
        """Find the allocations that work is assigned to, and that the table lacks."""
        runners = self._pools.runners.values()
        if wanted := [one.uid for one in runners if one.job is None and one.uid != UNKNOWN_RUNNER]:
            context = self._context
            async with self._table.settled():
                found = await context.database.read(job_rows.find, [(INTERNAL, uid) for uid in wanted])
                for job in found.values():
                    # An unfinished one comes through the router, once its site has taken it up again.
                    if job.pk in self._table.jobs or job.state.final:
                        self._pools.add_runner(self._table.jobs.get(job.pk, job))
            if lost := [uid for uid in wanted if (INTERNAL, uid) not in found]:
                records = [intake.new_allocation(uid, context.site, time.time(), None) for uid in lost]
                await context.database.write(_add_lost, self._table.lease, records)

    async def scale(self) -> None:
        context, pools = self._context, self._pools
        for runner in list(pools.runners.values()):
            if not runner.work and (runner.drained or runner.job is None):
                del pools.runners[runner.uid]
                self._scaler(runner.size.pool).ended(runner)
                if job := runner.job:
                    about = {"pool": runner.size.pool, "native_id": job.native_id, "detail": job.message}
                    context.log.info(f"pool's allocation {job.state}", **about)
        if (began := time.monotonic()) < self._scale_at:
            return
        wanted = {}
        for name in sorted({*pools.queues, *(one.size.pool for one in pools.runners.values())}):
            settings = context.settings.pools.get(name)
            for share in list(pools.queues[name].ready):
                gone = f"the cluster no longer has the pool {name}"
                if why := pooling.too_large(share, settings) if settings else gone:
                    progress.reject_waiting(pools, share, why)
            wanted[name] = self._scaler(name).step(context.shells.login_info.now())
        # However many different sizes of job wait, weighing them takes a bounded share of the time.
        self._scale_at = began + 20 * (time.monotonic() - began)
        for name, count in wanted.items():
            if count:
                await self._submit(name, count)

    async def _submit(self, name: str, count: int) -> None:
        context, table = self._context, self._table
        settings = context.settings.pools[name]
        size, arrivals = pooling.size_of(name, settings), []
        for _ in range(count):
            uid = secrets.token_hex(UID_LENGTH // 2)
            script = spool_pools.runner_script(
                context.spool,
                uid,
                cpus=size.cpus,
                memory=size.memory or None,
                gpus=size.gpus,
                walltime=size.walltime,
                idle_timeout=settings.idle_timeout,
            )
            request = pooling.allocation_request(context.executor, name, script)
            request = replace(request, cluster=context.site.cluster)
            job = intake.new_allocation(uid, context.site, time.time(), size)
            arrivals.append(job_rows.Arrival(job, request, request.digest()))
        for job in await context.database.write(_add, table.lease, arrivals):
            table.add(job)
            self._pools.add_runner(job)
        context.log.info("pool asks for allocations", pool=name, count=count)

    def report(self) -> bool:
        """Returns False if it is too soon."""
        if (now := time.monotonic()) < self._reported_at + REPORT_INTERVAL:
            return False
        self._reported_at, settings = now, self._context.settings.pools
        shown = {name: self._scaler(name).info(settings[name].describe(name)) for name in settings}
        failing = {name: one.failures for name, one in self._scalers.items() if one.failures.count}
        self._context.health.show_pools(shown, failing)
        return True


def _add(db: sa.Connection, lease: Lease, arrivals: list[job_rows.Arrival]) -> list[JobRecord]:
    leases.fence(db, lease)
    return job_rows.add(db, arrivals)


def _add_lost(db: sa.Connection, lease: Lease, records: list[JobRecord]) -> None:
    """The site's reconciler takes these up from their folders, as it does any job after a restore."""
    leases.fence(db, lease)
    restores.add_lost(db, [(job, "") for job in records])
    sql.wake(db, wakeups.RESTORE)
