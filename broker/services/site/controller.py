"""Carrying out holds, releases, signals and updates of jobs that the scheduler has."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from shlex import join
from typing import Literal

from msgspec.structs import replace

from broker.database.controls import Recorded
from broker.database.wakeups import Wakeup
from broker.executors.interface import CommandResult, SchedulerError, Target
from broker.jobs import control
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.jobs.model import Allocation, JobRecord, index_of
from broker.jobs.phases import Phase
from broker.jobs.transitions import STARTED_STATES
from broker.messages.requests import Signal, Update
from broker.messages.states import Code, Refusal
from broker.services.site import canceller
from broker.services.site.context import Context
from broker.services.site.listings import Listing
from broker.spool import signals
from broker.ssh.login import SshError

# So many commands for single jobs may run at once. The other shells are left for submissions and polls.
_AT_ONCE = 2
# A request is refused once it has failed this often and for so many seconds, while polls were answered.
# Otherwise it would hold up its job's later requests for ever, even a cancel.
_MAX_FAILURES, _FAILING_TIMEOUT = 5, 60
_NOT_SHOWN = "the scheduler no longer lists the job, or its id there cannot be shown to be this job's"


class Controller:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._wakeup = Wakeup()

    def wake(self) -> None:
        self._wakeup.notify()

    async def run(self) -> None:
        context, arrivals = self._context, self._context.arrivals
        backoff = context.backoff()
        while True:
            if not arrivals.for_cluster:
                await self._wakeup.wait(None)
                continue
            try:
                await _Round(context).run()
                backoff.reset()
            except (SshError, SchedulerError) as error:
                context.report_error("pass on a request", error)
                await asyncio.sleep(backoff.next())
                arrivals.retry()
            context.poll_soon()


def _shown(job: JobRecord, listing: Listing) -> list[Allocation]:
    """The job's open allocations that the listing proves to be ours."""
    return [allocation for allocation in job.open_allocations if listing.shown(allocation)]


def _keeps_failing(one: Recorded) -> bool:
    """Count a failure of the request, and tell whether that was its last."""
    now = time.monotonic()
    one.failures, one.failing_since = one.failures + 1, one.failing_since or now
    return one.failures >= _MAX_FAILURES and now - one.failing_since >= _FAILING_TIMEOUT


def _is_held(job: JobRecord, listing: Listing) -> bool:
    return any(row.state is SchedulerState.HELD for one in job.open_allocations for row in listing.shown(one))


class _Round:
    """Carries out the requests that are waiting, once.

    A native id may have been reused, so a request acts only on allocations that a listing made after it
    arrived shows to be ours.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._arrivals = context, context.arrivals
        self._began = time.monotonic()
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._unasked: dict[str, asyncio.Task[CommandResult]] = {}
        self._fault: SshError | SchedulerError | None = None

    async def run(self) -> None:
        context = self._context
        # The listing comes first. If it fails, no request has been recorded as perhaps carried out.
        listing = await context.listings.since(self._began)
        requests = self._arrivals.for_cluster_since(listing.asked)
        with context.in_flight():
            for job, one in requests:
                if _shown(job, listing):
                    control.passing_on(context.table, job, one.id)
            # If this worker dies, earlier requests must not be carried out again after these.
            await context.table.flush()
            self._began = listing.asked
            await self._hold("hold", [job for job, one in requests if one.request.type == "hold"])
            await self._hold("release", [job for job, one in requests if one.request.type == "release"])
            updated = [
                allocation.uid
                for job, one in requests
                if isinstance(one.request, Update)
                for allocation in job.open_allocations
                if allocation.native_id
            ]
            if updated and context.executor.job_shell.after_update:
                await context.spool.call(f"post {uid} updated yes" for uid in updated)
            singles = [(job, one) for job, one in requests if isinstance(one.request, Signal | Update)]
            # A failure ends the round, so a request that has failed before must not go ahead of the others.
            singles.sort(key=lambda single: single[1].failures)
            await asyncio.gather(*(self._single(job, one) for job, one in singles))
        if self._fault:
            raise self._fault

    async def _hold(self, action: Literal["hold", "release"], jobs: list[JobRecord]) -> None:
        if not jobs:
            return
        context = self._context
        if action == "release":
            # Tasks that were cancelled while they were held must be gone before the others may start.
            owned = [(job, one) for job in jobs if not job.cancelling for one in job.open_allocations]
            await canceller.tell_scheduler(context, owned, await context.listings.since(self._began))
        listing = await context.listings.since(self._began)
        shown = {job.pk: _shown(job, listing) for job in jobs}
        targets = {one.uid: Target(one.native_id or "") for some in shown.values() for one in some}
        said = await context.executor.control(context.act, action, list(targets.values()))
        refused = {}
        for job in jobs:
            answers = (said.get(targets[one.uid]) for one in shown[job.pk])
            refused[job.pk] = next(filter(None, answers), None) if shown[job.pk] else _NOT_SHOWN
        # An earlier release whose answer was lost may have let the job run, and end.
        in_question = [
            job for job in jobs if refused[job.pk] and action == "release" and not _is_held(job, listing)
        ]
        locks = await context.spool.locks({one.uid: None for job in in_question for one in job.allocations})
        started = {uid for uid, lock in locks.items() if lock.started or lock.started_tasks}
        # A folder that has been packed since no longer shows the start, but the job's record does.
        ran = {job.pk for job in in_question if any(run.started for run in context.table.runs(job))}
        for job in jobs:
            if job.pk in ran or any(one.uid in started for one in job.allocations):
                self._arrivals.finish(job)
            elif words := refused[job.pk]:
                self._arrivals.finish(job, Refusal(Code.CONFLICT, words))
            else:
                control.held(context.table, job, shown[job.pk], action == "hold")
                self._arrivals.finish(job)

    async def _single(self, job: JobRecord, one: Recorded) -> None:
        context = self._context
        try:
            control.check_unfinished(job, one.request)
            if isinstance(one.request, Signal):
                await self._signal(job, one, one.request.signal)
            elif isinstance(one.request, Update):
                assert one.spec
                request, changes = job.current(one.spec), replace(one.request.changes, cluster=None)
                for allocation in await self._allocations(job):
                    act = partial(self._act, allocation)
                    await context.executor.update(
                        act, allocation.native_id or "", request, changes, self._query
                    )
                if job.phase is not Phase.NEW:
                    control.updated(context.table, job, one.request, one.traceparent)
        except Refusal as refusal:
            self._arrivals.finish(job, refusal)
        except (SshError, SchedulerError) as error:
            if isinstance(error, SchedulerError) and error is not self._fault and _keeps_failing(one):
                self._arrivals.finish(job, Refusal(Code.UNCERTAIN, f"the command keeps failing: {error}"))
            else:
                self._fault = self._fault or error
        else:
            self._arrivals.finish(job)

    async def _signal(self, job: JobRecord, one: Recorded, signal: str) -> None:
        """Signal each running allocation. Raises a Refusal if none got it, or if it is uncertain for any."""
        what = "no task of the array is running" if job.counts else "the job is not running"
        sent, refusal = False, Refusal(Code.CONFLICT, what)
        for allocation in await self._allocations(job):
            if lines := self._signal_lines(job, allocation, await self._rows(allocation), signal):
                try:
                    await signals.send(partial(self._act, allocation), allocation.uid, one.id, lines)
                    sent = True
                except Refusal as error:
                    refusal = refusal if refusal.code == Code.UNCERTAIN else error
        if not sent or refusal.code == Code.UNCERTAIN:
            raise refusal

    def _signal_lines(
        self, job: JobRecord, allocation: Allocation, rows: Sequence[SchedulerRow], signal: str
    ) -> list[str]:
        executor = self._context.executor
        if all(row.over for row in rows):
            return []
        if not executor.job_shell.signals_by_file:
            return [join(executor.signal_command(target, signal)) for target in _running(rows)]
        return [
            signals.by_file(allocation.uid, index_of(run), attempt.start, signal)
            for run, attempt in self._context.table.live_attempts(job, allocation)
            if run.state in STARTED_STATES and not attempt.exit
        ]

    async def _allocations(self, job: JobRecord) -> list[Allocation]:
        if shown := _shown(job, await self._context.listings.since(self._began)):
            return shown
        raise Refusal(Code.CONFLICT, _NOT_SHOWN)

    async def _rows(self, allocation: Allocation) -> list[SchedulerRow]:
        return (await self._context.listings.since(self._began)).shown(allocation)

    async def _act(self, allocation: Allocation, line: str) -> CommandResult:
        async with self._room:
            if self._fault:
                raise self._fault.with_traceback(None)  # Each further command would only fail as slowly.
            if not await self._rows(allocation):  # A long round outlasts a listing, so this is checked again.
                raise Refusal(Code.CONFLICT, _NOT_SHOWN)
            return await self._context.act(line)

    async def _query(self, line: str) -> CommandResult:
        """Callers that ask the same thing while the query waits for the budget share its answer."""

        async def ask() -> CommandResult:
            try:
                await self._context.wait_for_query()
            finally:
                del self._unasked[line]
            return await self._context.spool.run(line)

        if line not in self._unasked:
            self._unasked[line] = asyncio.create_task(ask())
        return await self._unasked[line]


def _running(rows: Sequence[SchedulerRow]) -> list[Target]:
    seen = {Target(row.native_id, index): row.state for row in rows for index in row.indexes or (None,)}
    return [
        target
        for target, state in seen.items()
        if state in (SchedulerState.RUNNING, SchedulerState.SUSPENDED)
    ]
