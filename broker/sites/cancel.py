"""Carrying out cancels, many to a call."""

import asyncio
import time

from broker.executors.interface import SchedulerError, Target
from broker.executors.login import LinkError
from broker.rules import cancels, tries
from broker.rules.cancels import UNFINISHED
from broker.rules.pacing import Backoff
from broker.rules.tracked import Phase, Tracked
from broker.sites.context import Context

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
            jobs = [waiting.pop(pk) for pk in list(waiting)[:_AT_ONCE]]
            try:
                with context.in_hand():
                    await self._cancel([job for job in jobs if self._ledger.has(job, *UNFINISHED)])
                backoff.reset()
            except (LinkError, SchedulerError) as error:
                context.setback("cancel", error)
                waiting.update((job.pk, job) for job in jobs)
                await asyncio.sleep(backoff.next())

    async def _cancel(self, jobs: list[Tracked]) -> None:
        context, ledger = self._context, self._ledger
        await ledger.flush()
        marks = await context.spool.marks(cancels.marks_wanted(jobs))
        for job in jobs:
            if mark := marks.get(job.uid):
                tries.take_mark(ledger, job, mark)
        try:
            await self._tell_scheduler(jobs)
        finally:
            for job in jobs:
                if cancels.end_if_unstarted(ledger, job, context.settings.submit_timeout):
                    context.poll_now()
        if any(job.cancelling and job.outcome is None and job.phase is not Phase.LIVE for job in jobs):
            raise LinkError("the spool did not take the mark")

    async def _tell_scheduler(self, jobs: list[Tracked]) -> None:
        context, ledger = self._context, self._ledger
        targets = {
            Target(native_id, index): (job, run)
            for job in jobs
            for native_id, index, run in cancels.targets(ledger, job)
        }
        if not targets:
            return
        refused = await context.executor.control(context.act, "cancel", list(targets))
        for target, (job, run) in targets.items():
            if target not in refused and cancels.taken(ledger, job, run, target.native_id):
                context.poll_now()
        if refused:
            context.poll_times.again(time.monotonic())
            context.watch_bell.ring()
