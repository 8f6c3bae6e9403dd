"""Taking jobs into pools: deciding which pool has each, and writing its files to the spool."""

import asyncio

from msgspec.structs import replace

from broker.database import jobs as job_rows
from broker.database.wakeups import Wakeup
from broker.executors import launch_plan, pooling
from broker.jobs import allocations, faults, manifests, retries, submissions
from broker.jobs.model import IN_POOL, Allocation, JobRecord, Outcome
from broker.jobs.phases import Phase
from broker.jobs.pools import intake
from broker.linger import LOGIN_NODE, Linger
from broker.messages.job import Changes, Job
from broker.messages.states import Refusal, State
from broker.round_robin import RoundRobinQueue
from broker.services.site.batch import Refused, give_up
from broker.services.site.context import Context
from broker.spool import pools
from broker.ssh.login import SshError

_BATCH_JOBS = 250
_BATCH_BYTES = 8 * 1024**2


class PoolIntake:
    def __init__(self, context: Context) -> None:
        self._context, self._table = context, context.table
        self._ready = RoundRobinQueue[JobRecord]()
        self._queued: dict[int, JobRecord] = {}
        self._wakeup = Wakeup()

    def update(self, job: JobRecord) -> None:
        if self._queued.get(job.pk) is not job and self._is_due(job):
            self._queued[job.pk] = job
            self._ready.push(job)
            self._wakeup.notify()

    def _is_due(self, job: JobRecord) -> bool:
        return intake.is_for_pools(job, self._context.settings) and self._context.due_to_send(job)

    async def run(self) -> None:
        context, backoff = self._context, self._context.backoff()
        linger = Linger(LOGIN_NODE)
        while True:
            if context.stopping or not (jobs := self._next_batch()):
                await self._wakeup.wait(None)
                continue
            try:
                with context.in_flight():
                    await self._take(jobs)
                backoff.reset()
            except SshError as error:
                context.report_error("take jobs into pools", error)
                await asyncio.sleep(backoff.next())
            for job in reversed(jobs):
                if self._is_due(job):
                    self._ready.push_front(job)
                elif self._queued.get(job.pk) is job:
                    del self._queued[job.pk]
            if len(jobs) < _BATCH_JOBS:
                await linger.after(len(jobs))

    def _next_batch(self) -> list[JobRecord]:
        jobs: list[JobRecord] = []
        weight = 0
        while self._ready.lines and len(jobs) < _BATCH_JOBS and weight < _BATCH_BYTES:
            jobs.append(self._ready.pop())
            weight += jobs[-1].weight
        return jobs

    async def _take(self, jobs: list[JobRecord]) -> None:
        """After an SshError the submissions stay open. Writing their files again does no harm."""
        context, table = self._context, self._table
        async with context.shells.shell() as shell:  # Opening one tells where the login's home is.
            problem = shell.profile_problem
        requests = await context.database.read(job_rows.requests, [job.pk for job in jobs])
        opened: list[tuple[JobRecord, Allocation, pools.Files]] = []
        refused: list[Refused] = []
        for job in filter(self._is_due, jobs):
            if problem:
                submissions.wait(table, job, problem)
                continue
            allocation = submissions.next_allocation(table, job, context.settings.workdir_root)
            try:
                if files := self._open(job, allocation, job.current(requests[job.pk])):
                    opened.append((job, allocation, files))
            except Refusal as refusal:  # The settings have changed, or a retry asks for too much.
                refused.append((job, allocation, Outcome(State.REJECTED, message=refusal.message)))
            except Exception as error:
                refused.append((job, allocation, faults.rejection(table, job, "submitting", error)))
        if problem:
            raise SshError(problem)
        written = await self._write(opened, refused) if opened else True
        await give_up(context, refused)
        if not written:
            raise SshError(f"cannot write a job's files to {context.spool.path}; is it full or read-only?")

    def _open(self, job: JobRecord, allocation: Allocation, request: Job) -> pools.Files | None:
        """Plan the job and open its submission. Returns None if it is left to the scheduler."""
        context, table = self._context, self._table
        attempt, raised = retries.as_sent(table, job, allocation)
        request = Changes(resources=raised).applied(request) if raised else request
        pool = intake.pool_so_far(job, allocation) or pooling.taken_by(context.executor, request)
        if pool is None:
            intake.decline(table, job)
            return None
        request = request if request.pool else replace(request, pool=pool)
        location = context.spool.location(job, allocation.uid)
        plan = launch_plan.plan(context.executor, request, location, job.hold, allocation.indexes)
        assert plan.pool_share
        plan.attempt = attempt
        submissions.begin(table, job, allocation, request, plan.layout, context.shells.login_info.now())
        intake.set_share(allocation, plan.pool_share, plan.max_running)
        manifest = manifests.of(job, allocation, attempt, raised)
        assert manifest
        return pools.Files(allocation.uid, allocation.submissions, plan, (job.uid, manifest))

    async def _write(
        self, opened: list[tuple[JobRecord, Allocation, pools.Files]], refused: list[Refused]
    ) -> bool:
        table = self._table
        await table.flush()
        order = pools.Order(allocation="", files=[files for *_, files in opened])
        (reply,) = (await pools.exchange(self._context.spool, [order])).values()
        for job, allocation, _ in opened:
            if fault := reply.faults.get(allocation.uid):
                refused.append((job, allocation, faults.rejection(table, job, "submitting", fault)))
            elif reply.fed and allocation.phase is Phase.SENDING:
                allocations.adopt(table, job, allocation, IN_POOL)
        return reply.fed
