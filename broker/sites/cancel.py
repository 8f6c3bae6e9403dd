"""Carrying out cancels, many to a call.

A job that has not started is cancelled by taking its run-once mark: from then on it cannot run, whatever the
scheduler does. One that has started is cancelled when a poll shows that it has ended.
"""

import asyncio
import time

from broker.executors.interface import SchedulerError, Target
from broker.executors.login import LinkError
from broker.rules import tries
from broker.rules.control import CANCELLED
from broker.rules.pacing import Backoff
from broker.rules.tracked import BROKER, Phase, Run, Task, Tracked
from broker.sites.context import Context

_AT_ONCE = 2000
_UNFINISHED = (Phase.READY, Phase.STAGING, Phase.SENDING, Phase.DOUBT, Phase.LIVE)


class Cancel:
    def __init__(self, context: Context) -> None:
        self._context, self._ledger, self._mailbox = context, context.ledger, context.mailbox
        self._ledger.on(self._note, *_UNFINISHED)

    def _note(self, job: Tracked) -> None:
        if job.cancelling or (job.counts and any(task.cancelling for task in self._ledger.runs(job))):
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
                    await self._cancel([job for job in jobs if self._ledger.has(job, *_UNFINISHED)])
                backoff.reset()
            except (LinkError, SchedulerError) as error:
                context.setback("cancel", error)
                waiting.update((job.pk, job) for job in jobs)
                await asyncio.sleep(backoff.next())

    async def _cancel(self, jobs: list[Tracked]) -> None:
        ledger = self._ledger
        await ledger.flush()
        unstarted = [job for job in jobs if job.cancelling and job.mark is None and tries.may_exist(job)]
        marks = await self._context.spool.marks({job.uid: BROKER for job in unstarted})
        for job in unstarted:
            if mark := marks.get(job.uid):
                tries.take_mark(ledger, job, mark)
        try:
            await self._tell_scheduler([job for job in jobs if job.outcome is None])
        finally:
            for job in jobs:
                if job.cancelling and job.outcome is None:
                    self._end_if_unstarted(job)
        if any(job.cancelling and job.outcome is None and job.phase is not Phase.LIVE for job in jobs):
            raise LinkError("the spool did not take the mark")

    def _end_if_unstarted(self, job: Tracked) -> None:
        ledger = self._ledger
        if not tries.may_exist(job):
            ledger.end(job, job, CANCELLED)
        elif job.mark == BROKER:
            if job.phase is Phase.SENDING:
                tries.doubt(ledger, job, self._context.settings.submit_timeout)
            ledger.end(job, job, CANCELLED)
            if not job.cancel_taken:
                self._context.poll_now()

    async def _tell_scheduler(self, jobs: list[Tracked]) -> None:
        context, ledger = self._context, self._ledger
        targets = {target: (job, run) for job in jobs for target, run in self._targets(job)}
        if not targets:
            return
        refused = await context.executor.control(context.act, "cancel", list(targets))
        for target, (job, run) in targets.items():
            if target not in refused and target.native_id == job.native_id and not run.cancel_taken:
                run.cancel_taken = True
                ledger.stir(job)
                ledger.touch(job, run)
                if job.mark != BROKER:
                    context.poll_now()
        if refused:
            context.poll_times.again(time.monotonic())
            context.watch_bell.ring()

    def _targets(self, job: Tracked) -> list[tuple[Target, Run]]:
        if job.native_id is None:
            return []
        if job.cancelling:
            return [(Target(job.native_id), job)]
        return [
            (Target(job.native_id, job.numbering.native(task.index)), task)
            for task in self._ledger.runs(job)
            if isinstance(task, Task) and task.cancelling and job.numbering
        ]
