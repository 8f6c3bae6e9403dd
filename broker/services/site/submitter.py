"""Deciding when allocations go to the scheduler: in batches, over a few channels, with back-off."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Collection

from broker.backoff import Backoff
from broker.database.wakeups import Wakeup
from broker.jobs import placing
from broker.jobs.evidence import Accepted, Deferred, SubmitResult
from broker.jobs.model import JobRecord
from broker.jobs.pacing import DeferredJobs, submit_budget
from broker.round_robin import RoundRobinQueue
from broker.services.site import batch
from broker.services.site.context import Context
from broker.services.site.limits import RECOUNT_INTERVAL, Limits
from broker.ssh.login import SshError

BATCH_JOBS = 50
BATCH_BYTES = 8 * 1024**2
# Fewer jobs than this are not worth a channel of their own.
_LEAST_SHARE = 8
# A site must be down for so many seconds before jobs that could run elsewhere leave it.
_WITHDRAW_AFTER = 5


class Submitter:
    """A job is queued once, however many allocations it has to send, and sends one with each batch."""

    def __init__(self, context: Context, limits: Limits) -> None:
        self._context, self._table, self._limits = context, context.table, limits
        self._sendable = limits.sendable
        rate = context.settings.submits_per_minute
        self._budget = submit_budget(rate, time.monotonic()) if rate else None
        self._wakeup = Wakeup()
        self._ready = RoundRobinQueue[JobRecord]()
        self._deferred = DeferredJobs(2 * context.settings.poll_interval)
        self._queued: dict[int, JobRecord] = {}  # Every job that is ready, waiting or in a batch.
        self._movable: dict[int, JobRecord] = {}  # The jobs to withdraw if the site goes down.
        self._batches = 0  # The short batch is not counted here.
        self._has_short_batch = False
        self._in_batches = Counter[str]()  # How many jobs each tenant has in all the batches.
        self._recount_at = 0.0
        self._sending = False
        # While the site turns everything away, a single job is sent at this time to see if that is over.
        self._resume_at: float | None = None
        self._pauses = Backoff(0.5, context.settings.poll_interval)

    def update(self, job: JobRecord) -> None:
        """Queue the job if it has something to send, and keep track of whether it may still be withdrawn."""
        if placing.can_withdraw(job):
            self._movable[job.pk] = job
            self._wakeup.notify()
        elif self._movable.get(job.pk) is job:
            del self._movable[job.pk]
        if self._queued.get(job.pk) is not job and self._sendable(job):
            self._queued[job.pk] = job
            self._ready.push(job)
            self._wakeup.notify()

    def health_changed(self, *, retry_now: bool) -> None:
        if retry_now and self._resume_at:
            self._resume_at = time.monotonic()
        self._wakeup.notify()

    async def begin_sending(self) -> None:
        """Until this is called, jobs are only queued and withdrawn."""
        self._sending = True
        self._wakeup.notify()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as batches:
            while not self._context.stopping:
                now = time.monotonic()
                for job in self._deferred.release(now):
                    self._ready.push_front(job)
                if now >= self._recount_at:
                    self._recount_at = now + RECOUNT_INTERVAL
                    for job in reversed(list(self._limits.release(now))):
                        self._ready.push_front(job)
                self._withdraw(now)
                if jobs := self._short_batch(now):
                    self._has_short_batch = True
                    batches.create_task(self._send(jobs, short=True))
                while jobs := self._next_batch(now):
                    self._batches += 1
                    batches.create_task(self._send(jobs, short=False))
                await self._wakeup.wait(self._idle_time(now))

    def _forget(self, job: JobRecord) -> None:
        if self._queued.get(job.pk) is job:
            del self._queued[job.pk]

    def _withdraw(self, now: float) -> None:
        health = self._context.health
        if health.cause and now >= (health.down_since or now) + _WITHDRAW_AFTER:
            for job in self._movable.values():
                if placing.can_withdraw(job):
                    placing.withdraw(self._table, job, health.cause)

    def _can_send(self) -> bool:
        health = self._context.health
        return self._sending and not health.problem("ssh") and not health.problem("spool")

    def _short_batch(self, now: float) -> list[JobRecord]:
        """The jobs of tenants that have only a few, while another tenant has many or is being submitted.

        They get a channel of their own. Otherwise they would wait for a long batch to end, and then for all
        the other jobs of the next.
        """
        if self._has_short_batch or self._resume_at or self._context.settings.submit_channels == 1:
            return []
        lines = self._ready.lines
        few = [name for name in lines if len(lines[name]) <= _LEAST_SHARE and name not in self._in_batches]
        if not self._can_send() or (len(few) == len(lines) and not self._in_batches):
            return []
        return self._take(_LEAST_SHARE, now, few)

    def _next_batch(self, now: float) -> list[JobRecord]:
        channels = self._context.settings.submit_channels
        if self._batches >= channels or not self._can_send():
            return []
        if self._resume_at and (self._in_batches or now < self._resume_at):
            return []
        # Batches shrink towards the end of a burst, so that the channels finish together.
        share = max(_LEAST_SHARE, math.ceil(len(self._ready) / channels))
        size = 1 if self._resume_at else min(BATCH_JOBS, share)
        jobs = self._take(size, now)
        if self._resume_at and not jobs and not self._ready.lines:
            self._resume()  # No job is left to try the scheduler with, so only polls can tell how it is.
        return jobs

    def _take(self, size: int, now: float, only: Collection[str] | None = None) -> list[JobRecord]:
        """Up to so many jobs, from each tenant in turn, or from `only` these tenants."""
        if self._budget:
            size = min(size, int(self._budget.tokens(now)))
        jobs: list[JobRecord] = []
        weight = 0
        while len(jobs) < size and weight < BATCH_BYTES:
            if not (
                tenant := next((name for name in self._ready.lines if only is None or name in only), None)
            ):
                break
            if self._sendable(job := self._ready.pop(tenant)):
                jobs.append(job)
                self._in_batches[tenant] += 1
                weight += job.weight
                if self._budget:
                    self._budget.take(now)
            else:
                self._limits.keeps(job)
                self._forget(job)
        return jobs

    def _idle_time(self, now: float) -> float | None:
        times = [self._deferred.due(), self._resume_at]
        if self._limits.any_waiting:
            times.append(self._recount_at)
        if self._budget and self._ready.lines:
            times.append(now + self._budget.until(1, now))
        if self._movable and self._context.health.cause:
            times.append(now + 1)
        return min((at - now for at in times if at and at > now), default=None)

    async def _send(self, jobs: list[JobRecord], *, short: bool) -> None:
        context = self._context
        deferrals = {job.pk: [one.message for one in job.allocations if one.message] for job in jobs}
        results: dict[int, SubmitResult] = {}
        at_limit: set[int] = set()
        try:
            with context.in_flight():
                results, at_limit, unwritable = await batch.send(context, self._limits, jobs)
        except SshError as error:
            context.report_error("submit", error)
            self._pause()
        else:
            self._report_health(results, unwritable)
        for job in reversed(jobs):
            result = results.get(job.pk)
            if isinstance(result, Accepted) and deferrals[job.pk]:
                self._deferred.passed(deferrals[job.pk][-1])
            if self._limits.keeps(job):
                if self._budget:
                    self._budget.give_back()
            elif not self._sendable(job):
                self._forget(job)
            elif isinstance(result, Deferred) and not result.down and job.pk not in at_limit:
                self._deferred.add(job, result.message, time.monotonic())
            elif isinstance(result, Accepted):
                self._ready.push(job)  # Its next allocation takes its turn behind the other jobs.
            else:
                self._ready.push_front(job)
        self._in_batches -= Counter(job.tenant for job in jobs)
        if short:
            self._has_short_batch = False
        else:
            self._batches -= 1
        self._wakeup.notify()

    def _report_health(self, results: dict[int, SubmitResult], unwritable: bool) -> None:
        health = self._context.health
        down = next((r.message for r in results.values() if isinstance(r, Deferred) and r.down), None)
        if unwritable:
            health.suspect()
            down = f"cannot write a job's files to {self._context.spool.path}; is it full or read-only?"
        if down:
            if not health.problem("submit"):
                self._context.poll_now()
            health.tell("submit", down)
            self._pause()
        elif results:
            self._resume()

    def _pause(self) -> None:
        if (self._resume_at or 0) <= time.monotonic():
            self._resume_at = time.monotonic() + self._pauses.next()

    def _resume(self) -> None:
        self._resume_at = None
        self._pauses.reset()
        self._context.health.tell("submit", None)
