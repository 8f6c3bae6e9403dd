"""Letting a retry be sent, once the attempt before it can neither start again nor still be running.

A scheduler may requeue a job after it has shown it as ended. So the attempt's folder is sealed first, which
stops any later start. A listing from after that must then show nothing of the attempt that is unfinished.
"""

import asyncio
import time
from contextlib import suppress
from shlex import join

from more_itertools import chunked

from broker.backoff import Backoff
from broker.database import jobs as job_rows
from broker.database.wakeups import Wakeup
from broker.executors import launch_plan
from broker.executors.interface import SchedulerError
from broker.jobs import faults, retries
from broker.jobs.model import Allocation, Attempt, JobRecord, Owned, Progress, index_of
from broker.jobs.phases import OPEN_PHASES
from broker.messages.states import Refusal
from broker.services.planner.requests import pages
from broker.services.site.context import Context
from broker.services.site.listings import Listing
from broker.spool.directory import suffix
from broker.ssh.login import SshError
from broker.ssh.shell import remote_code

_PER_CALL = 500

_Failed = list[tuple[Progress, Attempt]]


class Retrier:
    def __init__(self, context: Context) -> None:
        self._context, self._table = context, context.table
        self._waiting: dict[int, Owned] = {}  # By the `id` of each retry's allocation.
        self._wakeup = Wakeup()

    def update(self, job: JobRecord) -> None:
        for allocation in job.allocations if job.retry else ():
            if allocation.retry_at is not None:
                self._waiting[id(allocation)] = job, allocation
                self._wakeup.notify()

    async def run(self) -> None:
        context = self._context
        backoff = Backoff(1, context.settings.poll_interval)
        while True:
            self._waiting = {key: owned for key, owned in self._waiting.items() if self._waits(*owned)}
            now = self._table.clock()
            if not (due := [owned for owned in self._waiting.values() if retries.is_due(*owned, now)]):
                times = (one.retry_at - now for _, one in self._waiting.values() if one.retry_at)
                await self._wakeup.wait(min((wait for wait in times if wait > 0), default=None))
                continue
            try:
                await self._release(due)
            except (SshError, SchedulerError) as error:
                context.report_error("prepare retries", error)
            if any(self._waits(*owned) for owned in due):
                await asyncio.sleep(backoff.next())
            else:
                backoff.reset()

    def _waits(self, job: JobRecord, retry: Allocation) -> bool:
        return self._table.has(job, *OPEN_PHASES) and retry.open and retry.retry_at is not None

    async def _release(self, due: list[Owned]) -> None:
        context, table = self._context, self._table
        plans = await self._plans([job for job, _ in due])
        ready = [
            (job, retry, retries.failed_attempts(table, job, retry))
            for job, retry in due
            if self._waits(job, retry)
        ]
        if ended := [(attempt.allocation, index_of(run)) for *_, failed in ready for run, attempt in failed]:
            await table.flush()  # The spool must never show an end that the database lacks.
            await self._seal(ended)
            listing = await context.listings.since(time.monotonic())
            ready = [one for one in ready if self._waits(*one[:2]) and self._are_over(one[2], listing)]
        overwritten = [(job, *one) for job, _, failed in ready if _truncates(job, plans) for one in failed]
        await self._rename_logs([one for one in overwritten if one[2].start and not one[2].logs_renamed])
        for job, retry, failed in ready:
            # A task that has joined meanwhile has not been checked, so its allocation has to wait.
            checked = {id(attempt) for _, attempt in failed}
            if not self._waits(job, retry):
                continue
            if all(id(attempt) in checked for _, attempt in retries.failed_attempts(table, job, retry)):
                retries.release(table, job, retry)

    async def _plans(self, jobs: list[JobRecord]) -> dict[int, launch_plan.LaunchPlan]:
        """Plan each unfinished job, to learn whether its retry would overwrite its logs.

        The helper `with_specs` is not used, because it skips an array whose phase changes during the read.
        """
        plans: dict[int, launch_plan.LaunchPlan] = {}
        for page in pages({job.pk: job for job in jobs}.values()):
            specs = await self._table.database.read(job_rows.requests, [job.pk for job in page])
            for job in page:
                # A Refusal means that the settings no longer allow the job. The submitter gets the same
                # Refusal and ends the job, so it is ignored here.
                with faults.passed_over(self._table, job), suppress(Refusal):
                    if job.outcome is None:
                        plans[job.pk] = launch_plan.trial(self._context.executor, job.current(specs[job.pk]))
        return plans

    async def _seal(self, ended: list[tuple[str, int | None]]) -> None:
        for some in chunked(ended, _PER_CALL):
            lines = [join(["seal", uid, suffix(index)]) for uid, index in some]
            answer = await self._context.spool.call(["fence", *lines])
            if answer.of("unsealed"):
                raise SshError("the spool cannot be written, so a failed attempt could start again")

    def _are_over(self, failed: _Failed, listing: Listing) -> bool:
        unfinished = {
            uid: retries.unfinished_indexes(self._table.allocations[uid][1], listing.queue.get(uid, ()))
            for uid in {attempt.allocation for _, attempt in failed}
        }
        return all(
            unfinished[attempt.allocation].isdisjoint({None, index_of(run)}) for run, attempt in failed
        )

    async def _rename_logs(self, failed: list[tuple[JobRecord, Progress, Attempt]]) -> None:
        for some in chunked(failed, _PER_CALL):
            lines = [
                join(["rename_logs", attempt.allocation, suffix(index_of(run)), attempt.log_ending])
                for _, run, attempt in some
            ]
            await self._context.spool.call([remote_code("spool/scripts/retry.sh"), "fence", *lines])
            for one in some:
                retries.logs_renamed(self._table, *one)


def _truncates(job: JobRecord, plans: dict[int, launch_plan.LaunchPlan]) -> bool:
    """Whether a retry would write over the failed attempt's logs, and no other task writes to those files."""
    plan = plans.get(job.pk)
    if plan is None or plan.appends:
        return False
    paths = (plan.paths.stdout, plan.paths.stderr)
    return not job.counts or all("{index" in path or path == "/dev/null" for path in paths)
