"""Carrying out holds, releases, signals and updates of jobs that the scheduler has."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from shlex import join
from typing import Literal

from broker.backoff import Backoff
from broker.database.controls import Recorded
from broker.executors.interface import CommandResult, SchedulerError, Target
from broker.jobs import control
from broker.jobs.evidence import SchedulerRow, SchedulerState
from broker.jobs.model import JobRecord
from broker.messages.requests import Signal, Update
from broker.messages.states import Code, Refusal, State
from broker.services.site.context import Context
from broker.spool import signals
from broker.ssh.login import SshError

# Commands for single jobs that may run at once. The link's other shells are left for submissions and polls.
_AT_ONCE = 2
_NOT_SHOWN = "the scheduler no longer lists the job, or its id there cannot be shown to be this job's"


async def run(context: Context) -> None:
    arrivals = context.arrivals
    backoff = Backoff(0.5, min(15, context.settings.poll_interval))
    while True:
        if not arrivals.for_cluster:
            await arrivals.request_wakeup.wait(None)
            continue
        try:
            await _Round(context).run()
            backoff.reset()
        except (SshError, SchedulerError) as error:
            context.report_error("pass on a request", error)
            await asyncio.sleep(backoff.next())
            arrivals.retry()
        context.poll_times.look_soon(time.monotonic())
        context.poller_wakeup.notify()


class _Round:
    """The requests that are waiting. Each acts only on a job that a listing made since has shown as ours."""

    def __init__(self, context: Context) -> None:
        self._context, self._arrivals = context, context.arrivals
        self._began = time.monotonic()
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._unasked: dict[str, asyncio.Task[CommandResult]] = {}
        self._fault: SshError | SchedulerError | None = None

    async def run(self) -> None:
        context = self._context
        # Nothing is in doubt at a site that cannot be listed, so this comes before the requests are marked.
        listing = await context.listings.since(self._began)
        requests = self._arrivals.for_cluster_since(listing.asked)
        with context.in_flight():
            for job, one in requests:
                if job.outcome is None and listing.shown(job):
                    job.passed_on = one.id
                    context.table.touch(job)
            # What was done before these must not be done again after them, should this worker die.
            await context.table.flush()
            self._began = listing.asked
            await self._hold("hold", [job for job, one in requests if one.request.type == "hold"])
            await self._hold("release", [job for job, one in requests if one.request.type == "release"])
            updated = [
                job.uid for job, one in requests if isinstance(one.request, Update) and not job.outcome
            ]
            if updated and context.executor.job_shell.after_update:
                await context.spool.call(f"post {uid} updated yes" for uid in updated)
            singles = [(job, one) for job, one in requests if isinstance(one.request, Signal | Update)]
            await asyncio.gather(*(self._single(job, one) for job, one in singles))
        if self._fault:
            raise self._fault

    async def _hold(self, action: Literal["hold", "release"], jobs: list[JobRecord]) -> None:
        if not jobs:
            return
        context = self._context
        listing = await context.listings.since(self._began)
        targets = {job.pk: Target(job.native_id or "") for job in jobs if listing.shown(job)}
        said = await context.executor.control(context.act, action, list(targets.values()))
        refused = {job.uid: said.get(targets[job.pk]) if job.pk in targets else _NOT_SHOWN for job in jobs}
        # An earlier try whose answer was lost may have let the job run, and end.
        doubted = [uid for uid, words in refused.items() if words and action == "release"]
        marks = await context.spool.marks(dict.fromkeys(doubted))
        for job in jobs:
            if (mark := marks.get(job.uid)) and (mark.started or mark.started_tasks):
                self._arrivals.finish(job)
            elif words := refused[job.uid]:
                self._arrivals.finish(job, Refusal(Code.CONFLICT, words))
            else:
                control.held(context.table, job, action == "hold")
                self._arrivals.finish(job)

    async def _single(self, job: JobRecord, one: Recorded) -> None:
        context = self._context
        try:
            control.check_unfinished(job, one.request)
            if isinstance(one.request, Signal):
                await self._signal(job, one, one.request.signal)
            elif isinstance(one.request, Update):
                assert one.spec and job.native_id
                await self._shown(job)
                act, request = partial(self._act, job), job.current(one.spec)
                await context.executor.update(act, job.native_id, request, one.request.changes, self._query)
                control.updated(context.table, job, one.request, one.traceparent)
        except Refusal as refusal:
            self._arrivals.finish(job, refusal)
        except (SshError, SchedulerError) as error:
            self._fault = self._fault or error
        else:
            self._arrivals.finish(job)

    async def _signal(self, job: JobRecord, one: Recorded, signal: str) -> None:
        context, rows = self._context, await self._shown(job)
        if context.executor.job_shell.signals_by_file:
            lines = [
                signals.by_file(job.uid, getattr(run, "index", None), run.start, signal)
                for run in context.table.runs(job)
                if run.state in (State.RUNNING, State.SUSPENDED) and not run.exit
            ]
        else:
            lines = [join(context.executor.signal_command(target, signal)) for target in _running(rows)]
        if not lines or all(row.over for row in rows):
            what = "no task of the array is running" if job.numbering else "the job is not running"
            raise Refusal(Code.CONFLICT, what)
        await signals.send(partial(self._act, job), job.uid, one.id, lines)

    async def _shown(self, job: JobRecord) -> list[SchedulerRow]:
        if rows := (await self._context.listings.since(self._began)).shown(job):
            return rows
        raise Refusal(Code.CONFLICT, _NOT_SHOWN)

    async def _act(self, job: JobRecord, line: str) -> CommandResult:
        async with self._room:
            if self._fault:
                raise self._fault.with_traceback(None)  # each further command would only fail as slowly
            await self._shown(job)  # again, since a long round outlasts a listing
            return await self._context.act(line)

    async def _query(self, line: str) -> CommandResult:
        """All who ask the same thing before it is the turn of that query share its answer."""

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
    seen = {Target(row.native_id, index): row.seen for row in rows for index in row.indexes or (None,)}
    return [
        target
        for target, state in seen.items()
        if state in (SchedulerState.RUNNING, SchedulerState.SUSPENDED)
    ]
