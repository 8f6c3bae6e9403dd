"""Carrying out cancel requests on the cluster, many to a call."""

import asyncio
import time
from collections.abc import Iterator
from itertools import islice

from broker.database.wakeups import Wakeup
from broker.executors.interface import SchedulerError, Target
from broker.jobs import allocations, cancels
from broker.jobs.model import JobRecord, Owned
from broker.jobs.phases import OPEN_PHASES, Phase
from broker.services.site.context import Context
from broker.services.site.listings import Listing
from broker.spool import folders
from broker.ssh.login import SshError

_AT_ONCE = 2000


class Canceller:
    def __init__(self, context: Context) -> None:
        self._context, self._table = context, context.table
        # Each job comes with a time on the monotonic clock. Only a listing from after that may be acted on.
        self._waiting: dict[int, tuple[JobRecord, float]] = {}
        self._wakeup = Wakeup()

    def add(self, job: JobRecord, *, just_listed: bool = False) -> None:
        """If a poll has `just_listed` the job, that poll's listing will do."""
        _, earlier = self._waiting.get(job.pk, (job, 0.0))
        self._waiting[job.pk] = job, earlier if just_listed else time.monotonic()
        self._wakeup.notify()

    async def run(self) -> None:
        context, waiting = self._context, self._waiting
        backoff = context.backoff()
        while True:
            if not waiting:
                await self._wakeup.wait(None)
                continue
            batch = [waiting.pop(pk) for pk in list(islice(waiting, _AT_ONCE))]
            jobs = [job for job, _ in batch if self._table.has(job, *OPEN_PHASES)]
            try:
                await self._cancel(jobs, max(since for _, since in batch))
                backoff.reset()
            except (SshError, SchedulerError) as error:
                context.report_error("cancel", error)
                for job in jobs:
                    self.add(job)
                await asyncio.sleep(backoff.next())

    async def _cancel(self, jobs: list[JobRecord], since: float) -> None:
        context, table = self._context, self._table
        cancelled = [(job, allocation) for job in jobs for allocation in job.open_allocations]
        if any(cancels.targets(table, *owned) for owned in cancelled):
            context.listings.ask(since)  # The listing is then made while the database and the spool work.
        with context.in_flight():
            await table.flush()
            locks = await context.spool.locks(cancels.locks_wanted(cancelled))
        for job, allocation in cancelled:
            if lock := locks.get(allocation.uid):
                allocations.apply_lock(table, job, allocation, lock)
        # A job may have ended meanwhile or, if only some of its tasks are cancelled, have left the site.
        cancelled = [(job, one) for job, one in cancelled if table.has(job, *OPEN_PHASES)]
        fault = None
        try:
            await folders.keep_cancels(context.spool, cancels.too_late_for_lock(cancelled))
            if any(cancels.targets(table, *owned) for owned in cancelled):
                listing = await context.listings.since(since)
                with context.in_flight():
                    told = await tell_scheduler(context, cancelled, listing)
                # The poll that made this listing may have queued these jobs for another cancel. The scheduler
                # has been told since, so those entries are dropped.
                for pk in told & self._waiting.keys():
                    if self._waiting[pk][1] <= listing.asked:
                        del self._waiting[pk]
        except (SshError, SchedulerError) as error:
            fault = error  # What can no longer start ends all the same.
        await table.in_steps(self._ending_steps(jobs))
        if fault:
            raise fault
        taken = (Phase.LIVE, Phase.POOLED)
        if any(job.cancelling and one.open and one.phase not in taken for job, one in cancelled):
            raise SshError("the run lock could not be taken in the spool")

    def _ending_steps(self, jobs: list[JobRecord]) -> Iterator[None]:
        """Arrays come last, since a large one takes a while."""
        context, table = self._context, self._table
        for job in sorted(jobs, key=lambda job: bool(job.counts)):
            yield from cancels.unstarted_task_steps(table, job)
            if table.has(job, *OPEN_PHASES):
                for allocation in job.open_allocations:
                    if cancels.end_if_unstarted(table, job, allocation, context.settings.submit_timeout):
                        context.poll_now()
                cancels.end_unsent(table, job)
            yield


async def tell_scheduler(context: Context, cancelled: list[Owned], listing: Listing) -> set[int]:
    """Have the scheduler cancel the allocations that the listing shows to be ours. Returns their jobs' keys.

    The others are left to the poller, which either ends them or hands them back to the canceller.
    """
    table = context.table
    targets = {
        Target(allocation.native_id or "", index): (job, allocation, task)
        for job, allocation in cancelled
        if any(not row.over for row in listing.shown(allocation))
        for index, task in cancels.targets(table, job, allocation)
    }
    if not targets:
        return set()
    refused = await context.executor.control(context.act, "cancel", list(targets))
    for target, (job, allocation, task) in targets.items():
        if target not in refused and cancels.taken(table, job, allocation, task, target.native_id):
            context.poll_now()
    if refused:
        context.poll_times.again(time.monotonic())
        context.poller_wakeup.notify()
    return {job.pk for job, _, _ in targets.values()}
