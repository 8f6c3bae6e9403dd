"""Carrying out cancels, many to a call."""

import asyncio
import time

from broker.backoff import Backoff
from broker.executors.interface import SchedulerError, Target
from broker.jobs import cancels, submissions
from broker.jobs.cancels import UNFINISHED
from broker.jobs.model import JobRecord, Phase
from broker.services.site.context import Context
from broker.services.site.listings import Listing
from broker.ssh.login import SshError

_AT_ONCE = 2000


class Canceller:
    def __init__(self, context: Context) -> None:
        self._context, self._table, self._arrivals = context, context.table, context.arrivals
        self._table.on(self._note, *UNFINISHED)

    def _note(self, job: JobRecord) -> None:
        if cancels.under_way(self._table, job):
            self._arrivals.pass_on_cancel(job)

    async def run(self) -> None:
        context, waiting = self._context, self._arrivals.cancels
        backoff = Backoff(0.5, min(15, context.settings.poll_interval))
        while True:
            if not waiting:
                await self._arrivals.cancel_wakeup.wait(None)
                continue
            batch = [waiting.pop(pk) for pk in list(waiting)[:_AT_ONCE]]
            jobs = [job for job, _ in batch if self._table.has(job, *UNFINISHED)]
            try:
                await self._cancel(jobs, max(since for _, since in batch))
                backoff.reset()
            except (SshError, SchedulerError) as error:
                context.report_error("cancel", error)
                for job in jobs:
                    self._arrivals.pass_on_cancel(job)
                await asyncio.sleep(backoff.next())

    async def _cancel(self, jobs: list[JobRecord], since: float) -> None:
        context, table = self._context, self._table
        with context.in_flight():
            await table.flush()
            marks = await context.spool.marks(cancels.locks_wanted(jobs))
        for job in jobs:
            if mark := marks.get(job.uid):
                submissions.apply_lock(table, job, mark)
        try:
            if any(cancels.targets(table, job) for job in jobs):
                listing = await context.listings.since(since)
                with context.in_flight():
                    await self._tell_scheduler(jobs, listing)
        finally:
            for job in jobs:
                if cancels.end_if_unstarted(table, job, context.settings.submit_timeout):
                    context.poll_now()
        if any(job.cancelling and job.outcome is None and job.phase is not Phase.LIVE for job in jobs):
            raise SshError("the spool did not take the mark")

    async def _tell_scheduler(self, jobs: list[JobRecord], listing: Listing) -> None:
        """A job that the listing does not show is left to the polls, which end it or bring it back here."""
        context, table = self._context, self._table
        targets = {
            Target(native_id, index): (job, run)
            for job in jobs
            if any(not row.over for row in listing.shown(job))
            for native_id, index, run in cancels.targets(table, job)
        }
        if not targets:
            return
        refused = await context.executor.control(context.act, "cancel", list(targets))
        for target, (job, run) in targets.items():
            if target not in refused and cancels.taken(table, job, run, target.native_id):
                context.poll_now()
            # The listing's poll saw the job still there, and may have asked for this cancel again.
            if job.pk in self._arrivals.cancels and self._arrivals.cancels[job.pk][1] <= listing.asked:
                del self._arrivals.cancels[job.pk]
        if refused:
            context.poll_times.again(time.monotonic())
            context.poller_wakeup.notify()
