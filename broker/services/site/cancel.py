"""Carrying out cancels, many to a call."""

import asyncio
import time

from broker.backoff import Backoff
from broker.executors.interface import SchedulerError, Target
from broker.jobs import cancels, submissions
from broker.jobs.cancels import UNFINISHED
from broker.jobs.model import Phase, Tracked
from broker.services.site.context import Context
from broker.services.site.listings import Listing
from broker.ssh.login import LinkError

_AT_ONCE = 2000


class Cancel:
    def __init__(self, context: Context) -> None:
        self._context, self._ledger, self._mailbox = context, context.ledger, context.mailbox
        self._ledger.on(self._note, *UNFINISHED)

    def _note(self, job: Tracked) -> None:
        if cancels.under_way(self._ledger, job):
            self._mailbox.pass_on_cancel(job)

    async def run(self) -> None:
        context, waiting = self._context, self._mailbox.cancels
        backoff = Backoff(0.5, min(15, context.settings.poll_interval))
        while True:
            if not waiting:
                await self._mailbox.cancel_bell.wait(None)
                continue
            batch = [waiting.pop(pk) for pk in list(waiting)[:_AT_ONCE]]
            jobs = [job for job, _ in batch if self._ledger.has(job, *UNFINISHED)]
            try:
                await self._cancel(jobs, max(since for _, since in batch))
                backoff.reset()
            except (LinkError, SchedulerError) as error:
                context.setback("cancel", error)
                for job in jobs:
                    self._mailbox.pass_on_cancel(job)
                await asyncio.sleep(backoff.next())

    async def _cancel(self, jobs: list[Tracked], since: float) -> None:
        context, ledger = self._context, self._ledger
        with context.in_hand():
            await ledger.flush()
            marks = await context.spool.marks(cancels.marks_wanted(jobs))
        for job in jobs:
            if mark := marks.get(job.uid):
                submissions.take_mark(ledger, job, mark)
        try:
            if any(cancels.targets(ledger, job) for job in jobs):
                listing = await context.listings.since(since)
                with context.in_hand():
                    await self._tell_scheduler(jobs, listing)
        finally:
            for job in jobs:
                if cancels.end_if_unstarted(ledger, job, context.settings.submit_timeout):
                    context.poll_now()
        if any(job.cancelling and job.outcome is None and job.phase is not Phase.LIVE for job in jobs):
            raise LinkError("the spool did not take the mark")

    async def _tell_scheduler(self, jobs: list[Tracked], listing: Listing) -> None:
        """A job that the listing does not show is left to the polls, which end it or bring it back here."""
        context, ledger = self._context, self._ledger
        targets = {
            Target(native_id, index): (job, run)
            for job in jobs
            if any(not row.over for row in listing.shown(job))
            for native_id, index, run in cancels.targets(ledger, job)
        }
        if not targets:
            return
        refused = await context.executor.control(context.act, "cancel", list(targets))
        for target, (job, run) in targets.items():
            if target not in refused and cancels.taken(ledger, job, run, target.native_id):
                context.poll_now()
            # The listing's poll saw the job still there, and may have asked for this cancel again.
            if job.pk in self._mailbox.cancels and self._mailbox.cancels[job.pk][1] <= listing.asked:
                del self._mailbox.cancels[job.pk]
        if refused:
            context.poll_times.again(time.monotonic())
            context.watch_bell.ring()
