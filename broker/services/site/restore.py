"""A site's part in noticing a restored database, and in bringing its jobs up to date from the spool."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import TypeVar

import sqlalchemy as sa
from more_itertools import chunked

from broker import metrics
from broker.backoff import Backoff
from broker.database import jobs, leases, restores, serials, spools, sql, wakeups
from broker.database.leases import Lease, LeaseLost
from broker.database.restores import Recovery
from broker.database.spools import SpoolRecord
from broker.executors import launch_plan
from broker.executors.interface import SchedulerError
from broker.jobs import homes, restoring, resuming
from broker.jobs.model import JobRecord, Layout
from broker.jobs.phases import Phase
from broker.jobs.restoring import Folder
from broker.messages.job import Job
from broker.messages.states import Refusal
from broker.services.planner.requests import PAGE_JOBS, pages
from broker.services.site import home
from broker.services.site.context import Context
from broker.spool import folders
from broker.ssh.login import SshError
from broker.ssh.shell import SOFT_LIMIT

T = TypeVar("T")

_FOLDERS_PER_CALL = 500
# The clocks of a file server, a login node and a worker may differ.
_CLOCK_SLACK = 3600
# After so many seconds of failures, the site is reported as down even if the probe finds no cause.
_REPORT_AFTER = 5


class Reconciler:
    """Sets `ready` once the spool is known to be the right one, with nothing that the database lacks."""

    def __init__(self, context: Context, recovery: Recovery, record: SpoolRecord) -> None:
        self._context, self._table, self._database = context, context.table, context.database
        self._recovery, self._record, self._spool = recovery, record, context.spool
        self.ready = asyncio.Event()
        self._spool.evidence = lambda stored: folders.evidence(self._table.spooled, stored)
        if record.home and recovery.reconciling and record.reconciled != recovery.number:
            # Its jobs are set aside, so the table cannot tell that a missing spool must not be made anew.
            in_use = self._spool.in_use
            self._spool.in_use = lambda: in_use() or not self.ready.is_set()

    async def run(self) -> None:
        context, table, recovery, record = self._context, self._table, self._recovery, self._record
        await self._retry("look at the spool", self._find_home)
        state = await self._retry("look at the spool", lambda: folders.state(self._spool))
        if max(state.epochs, default=0) > table.lease.epoch:
            # The spool has seen a higher epoch. Epochs follow the clock, so taking the lease again will in
            # time give one above it.
            raise LeaseLost(table.lease.name)
        if recovery.reconciling and record.reconciled != recovery.number:
            await self._retry("reconcile the spool", lambda: self._report(state.busy))
        elif state.serial > table.spooled or await self._folders_are_ahead(state):
            await self._database.write(_notice, table.lease)
            metrics.RESTORES.inc()
            context.log.warning(restoring.NOTICED, cause="it lacks what has been done in the spool")
            raise LeaseLost(table.lease.name)
        record.home, record.looked = home.current(context.site, self._spool), table.lease.epoch
        record.reconciled = recovery.number
        async with table.settled():
            table.spooled = await self._database.write(_save, table.lease, record, state.serial)
            table.verified = True
        self.ready.set()
        if recovery.number:
            await self._take_returned()

    async def _retry(self, action: str, attempt: Callable[[], Awaitable[T]]) -> T:
        backoff, health, began = Backoff(0.5, 4), self._context.health, time.monotonic()
        while True:
            try:
                return await attempt()
            except (SshError, SchedulerError) as error:
                self._context.report_error(action, error)
                if health.cause is None and time.monotonic() > began + _REPORT_AFTER:
                    health.tell("poll", f"cannot {action}: {error}")
            await self._looked()
            await asyncio.sleep(backoff.next())

    async def _looked(self) -> None:
        """Record that this site has tried to check its spool, so that the planner stops waiting for it."""
        if self._record.looked != self._table.lease.epoch:
            self._record.looked = self._table.lease.epoch
            await self._database.write(spools.save, self._table.lease, self._record)

    async def _find_home(self) -> None:
        context, site, recorded = self._context, self._context.site, self._record.home
        async with context.shells.shell():
            pass
        if recorded == home.current(site, self._spool):
            return
        sent = home.sent(await self._database.read(spools.open_jobs, site.name))
        while why := await home.problem(site, self._spool, context.executor, context.query, recorded, sent):
            if (cause := f"{why}. {homes.remedy(site.name)}") != context.health.problem("settings"):
                context.log.warning("the settings no longer lead to the site's jobs", cause=cause)
            context.health.tell("settings", cause)
            await self._looked()
            await asyncio.sleep(context.settings.poll_interval)
        context.health.tell("settings", None)

    async def _folders_are_ahead(self, state: folders.SpoolState) -> bool:
        """The first release wrote no serial, so the first look compares each job with its folder."""
        if self._record.home or not state.epochs:
            return False
        unfinished = {job.uid: job for job in await self._database.read(spools.unfinished)}
        for some in chunked(list(unfinished), _FOLDERS_PER_CALL):
            read = partial(folders.read, self._spool, self._context.executor, some)
            found = await self._retry("look at the spool", read)
            if any(restoring.is_behind(unfinished[uid], folder) for uid, folder in found.items()):
                return True
        return False

    async def _report(self, busy: bool) -> None:
        """Tell the database what the spool holds of its jobs, and of any that it may have forgotten."""
        context, began = self._context, time.time()
        await self._spool.call(["fence"])
        if busy:
            # A batch that passed the fence just before goes on claiming submissions for this long.
            await asyncio.sleep(min(SOFT_LIMIT, context.settings.submit_timeout / 2) + 0.5)
        since = self._table.spooled_at
        recent = await folders.changed(self._spool, since and time.time() - since + _CLOCK_SLACK)
        uids = sorted(recent | await self._database.read(restores.uids_set_aside))
        for some in chunked(uids, _FOLDERS_PER_CALL):
            found = await folders.read(self._spool, context.executor, some)
            await self._database.write(_store_folders, self._table.lease, found)
        context.log.info("spool reconciled", folders=len(uids), seconds=round(time.time() - began, 1))

    async def _take_returned(self) -> None:
        database, name = self._database, self._table.lease.name
        with database.wakeups.listen(wakeups.RESTORE) as wakeup:
            while True:
                returned = await database.read(restores.returned_to, name, PAGE_JOBS)
                for page in pages(returned):
                    await self._resume(page)
                if not returned:
                    await wakeup.wait()

    async def _resume(self, page: list[JobRecord]) -> None:
        context, table = self._context, self._table
        specs = await self._database.read(jobs.requests, [job.pk for job in page])
        tasks = {job.pk: await self._database.read(jobs.tasks_of, job.pk) for job in page if job.counts}
        found = await self._read(page)
        for job in page:
            folder = found.get(job.uid, Folder())
            layout, timeout = self._layout(job, specs[job.pk]), context.settings.submit_timeout
            resuming.resume(
                table, job, tasks.get(job.pk), folder, layout, timeout, self._recovery.journal_gap
            )
        # A record that left the inbox meanwhile was ignored, since its job was not here yet.
        live = [job for job in page if job.phase is Phase.LIVE]
        found = await self._read(live)
        for job in live:
            resuming.take_records(table, job, found.get(job.uid, Folder()))
        await table.flush()
        await self._database.write(
            sql.wake, wakeups.site(table.lease.name)
        )  # Control requests may wait for them.
        context.poll_now()

    async def _read(self, page: Collection[JobRecord]) -> dict[str, Folder]:
        async def attempt() -> dict[str, Folder]:
            # The inbox comes first, because records move from there to the folders.
            waiting = await self._spool.wrapper_records()
            found = await folders.read(self._spool, self._context.executor, [job.uid for job in page])
            every = found | {uid: one for folder in found.values() for uid, one in folder.others.items()}
            for record in waiting:
                if record.uid in every:
                    every[record.uid].records.append(record)
            await folders.add_discarded_records(self._spool, found)
            return found

        return await self._retry("read jobs' folders", attempt) if page else {}

    def _layout(self, job: JobRecord, spec: Job) -> Layout | None:
        """Work out again what was settled when the job was sent."""
        if spec == restoring.LOST_REQUEST:
            return None
        try:
            location = self._spool.location(job)
            return launch_plan.plan(self._context.executor, job.current(spec), location, job.hold).layout
        except Refusal:
            return None  # The settings have changed, so the job is followed without its paths.


def _notice(db: sa.Connection, lease: Lease) -> None:
    restores.state(db, "update")  # Rows are locked in this order everywhere, to avoid deadlocks.
    leases.fence(db, lease)
    restores.notice(db)


def _save(db: sa.Connection, lease: Lease, record: SpoolRecord, in_spool: int) -> int:
    """Returns the serial that the spool may be told."""
    spools.save(db, lease, record)
    serials.raise_to(db, in_spool, lease.name)
    return serials.advance(db, lease.name, 0, time.time())


def _store_folders(db: sa.Connection, lease: Lease, found: dict[str, Folder]) -> None:
    """Store what the folders show.

    A result names its tenant and job, so a finished job that the database lacks is added from it, without its
    request.
    """
    restores.state(db, "update")
    leases.fence(db, lease)
    results = {uid: folder.result for uid, folder in found.items() if folder.result}
    known = jobs.find_with_digests(db, {(result.tenant, result.job_id) for result in results.values()})
    set_aside = restores.among_set_aside(db, [job.pk for job, _ in known.values()])
    lost, settled = [], set()
    for uid, result in results.items():
        job, digest = known.get((result.tenant, result.job_id), (None, result.digest))
        if job and job.pk not in set_aside:
            settled.add(uid)
        elif job is None or digest not in (result.digest, ""):
            if job:
                restores.give_back_id(db, job)
            lost.append((restoring.job_of_result(result, uid), result.digest))
    restores.add_lost(db, lost)
    restores.add_findings(
        db, lease.name, {uid: one.finding for uid, one in found.items() if uid not in settled}
    )
