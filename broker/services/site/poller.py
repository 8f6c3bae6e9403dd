"""Following a site's jobs: their own records twice a second, and the scheduler within its budget.

One loop does both, so that no record is weighed against a poll that is older than it.
"""

import time
from contextlib import suppress

from more_itertools import chunked

from broker.executors.interface import SchedulerError, Target
from broker.jobs import polls
from broker.jobs.evidence import RunLock, WrapperRecord
from broker.jobs.model import JobRecord, Phase, Task
from broker.jobs.polls import Ending, Findings, Rows
from broker.messages.states import State
from broker.services.site import listings
from broker.services.site.context import Context
from broker.services.site.health import Source
from broker.services.site.listings import Listing
from broker.services.site.scheduler_logs import SchedulerLogs
from broker.spool import records
from broker.ssh.login import SshError

INBOX_INTERVAL = 0.5
_TAILS_PER_CALL = 500
# The most queries that one poll makes, with accounting.
_QUERIES_PER_POLL = 4
_MAY_RUN = (Phase.SENDING, Phase.DOUBT, Phase.LIVE)


class Poller:
    def __init__(self, context: Context) -> None:
        self._context, self._table, self._spool = context, context.table, context.spool
        self._times, self._logs = context.poll_times, SchedulerLogs(context)
        self._table.on(self._submitted, Phase.LIVE)
        self._table.on(lambda _: context.poll_now(), Phase.DOUBT)
        context.health.on_change.append(self._health_changed)

    async def run(self) -> None:
        context, inbox_due = self._context, 0.0
        while True:
            wait = self._times.wait(time.monotonic())
            if any(self._table.in_phase[phase] for phase in _MAY_RUN):
                wait = min(wait, inbox_due - time.monotonic())
            if problem := context.health.problem("ssh"):
                context.listings.fail(SshError(problem))
            if wait > 0 or problem:
                await context.poller_wakeup.wait(wait if wait > 0 else None)
                continue
            try:
                await self._read_inbox()
                if self._times.wait(time.monotonic()) <= 0:
                    await self._poll()
            except SshError as error:
                context.report_error("follow the jobs", error)
                context.listings.fail(error)
                self._times.again(time.monotonic())
                await context.poller_wakeup.wait(INBOX_INTERVAL)
            inbox_due = time.monotonic() + INBOX_INTERVAL

    def _submitted(self, _: JobRecord) -> None:
        self._times.look_soon(time.monotonic())
        self._context.poller_wakeup.notify()

    def _health_changed(self, source: Source, problem: str | None) -> None:
        if problem is None and source == "spool":
            polls.restart_grace(self._table)
        if problem is None and source in ("ssh", "spool", "submit"):
            self._context.poll_now()
        self._context.poller_wakeup.notify()

    async def _notes(self) -> dict[str, WrapperRecord | None]:
        return {name: records.note(name) for name in await self._spool.inbox()}

    async def _read_inbox(self) -> None:
        if not (found := await self._notes()):
            return
        if polls.apply_records(self._table, filter(None, found.values())):
            self._times.hurry(time.monotonic())
        # Only the lease's present holder may discard a record, and only once it is stored.
        await self._table.flush(fence=True)
        await self._spool.tidy(list(found), [])

    async def _poll(self) -> None:
        context, table = self._context, self._table
        self._times.began(time.monotonic())
        poll, began = table.begin_poll(), table.clock()
        try:
            listing = await self._list()
        except SchedulerError as error:
            context.health.tell("poll", str(error))
            context.listings.fail(error)
            self._times.again(time.monotonic())
            return
        context.health.tell("poll", None)
        context.listings.publish(listing)
        if not listing.fresh:
            self._times.save_up(_QUERIES_PER_POLL)
        queue = listing.queue
        history = await self._history(poll, queue)
        if any(table.in_phase[phase] for phase in _MAY_RUN):
            notes = filter(None, (await self._notes()).values())
            polls.apply_records(table, polls.records_consistent_with_poll(table, notes, queue))
        if context.health.problem("spool"):
            polls.restart_grace(table)
        findings = polls.apply_poll(table, poll, began, queue, history, context.settings.grace_period)
        marks = await self._spool.marks(polls.locks_wanted(table, findings))
        await self._logs.copy(findings.endings)
        await self._fetch_tails(findings.endings)
        for ending in findings.endings:
            polls.conclude(table, ending, marks.get(ending.job.uid))
        polls.let_go(table, poll, queue)
        context.polled.notify()
        self._plan_next(findings, history is None, listing)
        await self._remove_extras(listing, marks)
        await self._seal_tasks(findings.endings)

    async def _list(self) -> Listing:
        context, grace = self._context, self._context.settings.grace_period
        known = [job.native_id for job in self._table.jobs.values() if job.native_id]
        with context.reading("poll"):
            return await listings.make(
                context.executor, self._spool, context.query, context.evidence, known, grace
            )

    async def _history(self, poll: int, queue: Rows) -> Rows | None:
        context = self._context
        absent = polls.absent(self._table, poll, queue)
        if not any(needed for _, needed in absent):
            return {}
        try:
            with context.reading("accounting"):
                rows = await context.executor.history(
                    context.query, [context.sought(job) for job, _ in absent]
                )
        except SchedulerError as error:
            context.report_error("read accounting", error)
            return None
        return polls.group(rows, self._spool.prefix)

    async def _fetch_tails(self, endings: list[Ending]) -> None:
        failed = list(
            {
                ending.job.uid: ending.run.index if isinstance(ending.run, Task) else None
                for ending in reversed(endings)
                if ending.outcome.state is State.FAILED and ending.run.start and not ending.job.stderr_tail
            }.items()
        )
        with suppress(SshError):  # a verdict does not wait for them
            for some in chunked(failed, _TAILS_PER_CALL):
                tails = await self._spool.stderr_tails(dict(some))
                for uid, tail in tails.items():
                    if job := self._table.by_uid.get(uid):
                        job.stderr_tail = tail or None

    def _plan_next(self, findings: Findings, incomplete: bool, listing: Listing) -> None:
        now, arrivals = time.monotonic(), self._context.arrivals
        if findings.unsettled or incomplete or any(e.run.outcome is None for e in findings.endings):
            self._times.again(now)
        for job in self._table.in_phase[Phase.DOUBT].values():
            self._times.by(now + max(1, (job.doubt_until or 0) - self._table.clock()))
        for job in findings.uncancelled:
            arrivals.pass_on_cancel(job, listing.asked)

    async def _seal_tasks(self, endings: list[Ending]) -> None:
        """Keep a finished task from starting again while the rest of its array goes on."""
        tasks = [
            (ending.job.uid, ending.run.index)
            for ending in endings
            if isinstance(ending.run, Task) and ending.run.outcome and ending.job.outcome is None
        ]
        if tasks:
            await self._table.flush()
            await self._spool.tidy([], tasks)

    async def _remove_extras(self, listing: Listing, marks: dict[str, RunLock]) -> None:
        context = self._context
        targets = [Target(native_id) for native_id in polls.losers(listing.queue, marks)]
        if not targets:
            return
        await self._table.flush()
        if not listing.fresh:
            self._times.save_up(_QUERIES_PER_POLL)
            self._times.again(time.monotonic())
            return
        context.log.info("removing jobs that may not run", native_ids=[t.native_id for t in targets][:20])
        try:
            await context.executor.control(context.act, "cancel", targets)
        except SchedulerError as error:
            context.report_error("remove jobs", error)
        self._times.again(time.monotonic())
