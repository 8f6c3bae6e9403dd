"""Deciding which jobs go to the scheduler when: in batches, over a few channels, with back-off."""

import asyncio
import math
import time

from broker.backoff import Backoff
from broker.database.wakeups import Wakeup
from broker.jobs import submissions
from broker.jobs.evidence import Accepted, Deferred, SubmitResult
from broker.jobs.model import JobRecord, Phase
from broker.jobs.pacing import DeferredJobs, RoundRobinQueue
from broker.services.site import batch
from broker.services.site.admission import Admission
from broker.services.site.context import Context
from broker.services.site.health import Source
from broker.ssh.login import SshError

BATCH_JOBS = 50
BATCH_BYTES = 8 * 1024**2
# Fewer jobs than this are not worth a channel of their own.
_LEAST_SHARE = 8
# A site must be down this long before jobs that could run elsewhere leave it.
_WITHDRAW_AFTER = 5


class Submitter:
    def __init__(self, context: Context) -> None:
        self._context, self._table = context, context.table
        self._wakeup = Wakeup()
        self._ready = RoundRobinQueue()
        self._deferred = DeferredJobs(2 * context.settings.poll_interval)
        self._held: dict[int, JobRecord] = {}  # in a line, parked or in a batch
        self._noted: list[JobRecord] = []
        self._movable: dict[int, JobRecord] = {}
        self._batches = 0
        self._sending = False
        # While the site turns everything away, one job at a time tries it.
        self._resume_at: float | None = None
        self._pauses = Backoff(0.5, context.settings.poll_interval)
        self.admission = Admission(context, self._admitted)
        self._table.on(self._note, Phase.READY, Phase.SENDING)
        self._table.on(self._note_movable, Phase.STAGING)
        self._table.on(self._forget, Phase.NEW, Phase.DONE, Phase.CLOSING, Phase.LIVE)
        context.health.on_change.append(self._health_changed)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as batches:
            while not self._context.stopping:
                now = time.monotonic()
                noted, self._noted = self._noted, []
                for job in noted:
                    self._file(job)
                for job in self._deferred.release(now):
                    self._ready.push_front(job)
                self._withdraw(now)
                while jobs := self._next_batch(now):
                    self._batches += 1
                    batches.create_task(self._send(jobs))
                await self._wakeup.wait(self._rest(now))

    async def begin_sending(self) -> None:
        """Until this is called, jobs are only admitted, staged and withdrawn."""
        self._sending = True
        self._wakeup.notify()

    def _note(self, job: JobRecord) -> None:
        if self._held.get(job.pk) is not job:
            self._held[job.pk] = job
            self._noted.append(job)
            self._wakeup.notify()

    def _note_movable(self, job: JobRecord) -> None:
        if job.placement:
            self._movable[job.pk] = job

    def _forget(self, job: JobRecord) -> None:
        self._held.pop(job.pk, None)
        self._movable.pop(job.pk, None)

    def _sendable(self, job: JobRecord) -> bool:
        return self._table.has(job, Phase.READY, Phase.SENDING) and not job.cancelling

    def _file(self, job: JobRecord) -> None:
        if self._sendable(job):
            self._note_movable(job)
            self.admission.offer(job)

    def _admitted(self, job: JobRecord) -> None:
        if job.has_inputs and not job.staged:
            del self._held[job.pk]
            self._table.set_phase(job, Phase.STAGING)
        else:
            self._ready.push(job)
            self._wakeup.notify()

    def _health_changed(self, source: Source, problem: str | None) -> None:
        if problem is None and source != "submit" and self._resume_at:
            self._resume_at = time.monotonic()
        self._wakeup.notify()

    def _withdraw(self, now: float) -> None:
        health = self._context.health
        if health.cause and now >= (health.down_since or now) + _WITHDRAW_AFTER:
            for job in list(self._movable.values()):
                if submissions.can_withdraw(job) or job.phase is Phase.STAGING:
                    submissions.withdraw(self._table, job, health.cause)

    def _next_batch(self, now: float) -> list[JobRecord]:
        health = self._context.health
        channels = self._context.settings.submit_channels
        if not self._sending:
            return []
        if self._batches == channels or health.problem("ssh") or health.problem("spool"):
            return []
        if self._resume_at and (self._batches or now < self._resume_at):
            return []
        # Batches shrink towards the end of a burst, so that the channels finish together.
        share = max(_LEAST_SHARE, math.ceil(len(self._ready) / channels))
        size = 1 if self._resume_at else min(BATCH_JOBS, share)
        jobs: list[JobRecord] = []
        weight = 0
        while self._ready.lines and len(jobs) < size and weight < BATCH_BYTES:
            if self._sendable(job := self._ready.pop()):
                jobs.append(job)
                weight += job.weight
        if self._resume_at and not jobs:
            self._resume()  # no job is left to try it with, so polls alone tell how the scheduler is
        return jobs

    def _rest(self, now: float) -> float | None:
        times = [self._deferred.due(), self._resume_at]
        if self._movable and self._context.health.cause:
            times.append(now + 1)
        return min((at - now for at in times if at and at > now), default=None)

    async def _send(self, jobs: list[JobRecord]) -> None:
        context = self._context
        messages = {job.pk: job.message for job in jobs}
        receipts: dict[int, SubmitResult] = {}
        try:
            with context.in_flight():
                receipts, unwritable = await batch.send(context, [job for job in jobs if self._sendable(job)])
        except SshError as error:
            context.report_error("submit", error)
            self._pause()
        else:
            self._weigh(receipts, unwritable)
        for job in reversed(jobs):
            receipt = receipts.get(job.pk)
            if isinstance(receipt, Accepted):
                self._deferred.passed(messages[job.pk])
            if not self._sendable(job):
                if self._held.get(job.pk) is job:
                    del self._held[job.pk]
            elif isinstance(receipt, Deferred) and not receipt.down:
                self._deferred.park(job, time.monotonic())
            else:
                self._ready.push_front(job)
        self._batches -= 1
        self._wakeup.notify()

    def _weigh(self, receipts: dict[int, SubmitResult], unwritable: bool) -> None:
        health = self._context.health
        down = next((r.message for r in receipts.values() if isinstance(r, Deferred) and r.down), None)
        if unwritable:
            health.suspect()
            down = f"cannot write a job's files to {self._context.spool.path}; is it full or read-only?"
        if down:
            if not health.problem("submit"):
                self._context.poll_now()
            health.tell("submit", down)
            self._pause()
        elif receipts:
            self._resume()

    def _pause(self) -> None:
        if (self._resume_at or 0) <= time.monotonic():
            self._resume_at = time.monotonic() + self._pauses.next()

    def _resume(self) -> None:
        self._resume_at = None
        self._pauses.reset()
        self._context.health.tell("submit", None)
