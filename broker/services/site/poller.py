"""Following a site's allocations: wrapper records often, and the scheduler within its budget.

Wrappers leave their records in the spool's `inbox` folder. One loop reads both sources, so that a poll is
never applied after a record that is newer than it.
"""

import time
from itertools import islice

from broker import steps
from broker.executors.interface import SchedulerError, Target
from broker.jobs import faults, identity, polls
from broker.jobs.evidence import RunLock, WrapperRecord
from broker.jobs.model import Task
from broker.jobs.pacing import idle_interval
from broker.jobs.phases import Phase
from broker.jobs.polls import Ending, Findings, Rows
from broker.services.site import details, headroom, listings
from broker.services.site.context import Context
from broker.services.site.listings import Listing
from broker.services.site.scheduler_logs import SchedulerLogs
from broker.spool import records
from broker.ssh.login import SshError

INBOX_INTERVAL = 0.5
# With only a few allocations the inbox is cheap to list, and somebody is likely to be waiting for each job.
_FEW, _INBOX_INTERVAL_FOR_FEW = 4, 0.2
# However long a script has run, its end is seen within so many seconds.
_INBOX_INTERVAL_WHILE_RUNNING = 5
# The most queries that one poll makes, with accounting.
_QUERIES_PER_POLL = 4
# Besides its own endings, a poll seals at most so many that were left over.
_LATE_SEALS_PER_POLL = 5000
_MAY_RUN = (Phase.SENDING, Phase.UNCONFIRMED, Phase.LIVE)


class Poller:
    def __init__(self, context: Context) -> None:
        self._context, self._table, self._spool = context, context.table, context.spool
        self._times, self._logs = context.poll_times, SchedulerLogs(context)
        self._spool_recoveries = 0
        self._unsealed: dict[tuple[str, int | None], None] = {}

    async def run(self) -> None:
        context, inbox_read, interval = self._context, 0.0, INBOX_INTERVAL
        # The lease's last holder may have died after it stored a task's end, and before it sealed the task.
        self._unsealed = dict.fromkeys(await steps.run(polls.finished_tasks(self._table)))
        while True:
            wait = self._times.wait(time.monotonic())
            if self._any_may_run():
                inbox_due = inbox_read + (INBOX_INTERVAL if context.active_at > inbox_read else interval)
                wait = min(wait, inbox_due - time.monotonic())
            if problem := context.health.problem("ssh"):
                context.listings.fail(SshError(problem))
            if wait > 0 or problem:
                await context.poller_wakeup.wait(wait if wait > 0 else None)
                continue
            try:
                applied = await self._read_inbox()
                if self._times.wait(time.monotonic()) <= 0:
                    await self._poll()
                # This comes last because it waits for a commit, and no event waits for it.
                await self._discard(applied)
            except SshError as error:
                context.report_error("follow the jobs", error)
                context.listings.fail(error)
                self._times.again(time.monotonic())
                await context.poller_wakeup.wait(INBOX_INTERVAL)
            inbox_read, interval = time.monotonic(), self._inbox_interval()

    def _inbox_interval(self) -> float:
        """Listing a directory costs a shared file system, so it is done less often while nothing happens."""
        context = self._context
        quiet = time.monotonic() - context.active_at
        few = len(self._table.allocations_in[Phase.LIVE]) <= _FEW and polls.any_started(self._table)
        shortest = _INBOX_INTERVAL_FOR_FEW if few else INBOX_INTERVAL
        interval = idle_interval(quiet, shortest, context.settings.poll_interval)
        if interval > _INBOX_INTERVAL_WHILE_RUNNING and polls.any_started(self._table):
            return _INBOX_INTERVAL_WHILE_RUNNING
        return interval

    def _any_may_run(self) -> bool:
        return any(self._table.allocations_in[phase] for phase in _MAY_RUN)

    async def _read_inbox(self) -> list[str]:
        """Apply the records that wait, and return the names of those that need not be read again."""
        if not (names := await self._spool.inbox()):
            return []
        self._context.active_at = time.monotonic()
        table, ended = self._table, list[WrapperRecord]()
        found = {name: records.wrapper_record(name) for name in names}
        await table.in_steps(polls.record_steps(table, filter(None, found.values()), ended))
        if ended:
            self._times.hurry(time.monotonic(), sparing=polls.any_yet_to_end(table))
        return [name for name, one in found.items() if not (one and faults.is_unjudged(table, one.uid))]

    async def _discard(self, names: list[str]) -> None:
        """Only the lease's present holder may discard a record, and only once it is stored."""
        if names:
            await self._table.flush(fence=True)
            await self._spool.tidy(names, [])

    async def _poll(self) -> None:
        context, table = self._context, self._table
        self._times.began(time.monotonic())
        faults.retry_due(table)
        context.listings.drop_if_stale()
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
        if self._any_may_run():
            found = await self._spool.wrapper_records()
            consistent = polls.records_consistent_with_poll(table, found, queue)
            await table.in_steps(polls.record_steps(table, consistent, []))
        recoveries = context.health.recoveries["spool"]
        if context.health.problem("spool") or recoveries != self._spool_recoveries:
            self._spool_recoveries = recoveries
            polls.restart_grace(table)
        findings, grace = Findings(), context.settings.grace_period
        await table.in_steps(polls.poll_steps(table, poll, began, queue, history, grace, findings))
        locks = await self._spool.locks(polls.locks_wanted(table, findings))
        await details.fetch_values(context, findings.endings)
        await self._logs.copy(findings.endings)
        await details.fetch_tails(context, findings.endings)
        raiser = await headroom.raiser(context, findings.endings)
        await table.in_steps(polls.conclusion_steps(table, findings.endings, locks, raiser))
        self._unsealed |= dict.fromkeys(_to_seal(findings.endings))
        polls.find_gone(table, poll, queue)
        self._plan_next(findings, history is None)
        await self._remove_extras(listing, locks)
        await self._seal(len(findings.endings) + _LATE_SEALS_PER_POLL)

    async def _list(self) -> Listing:
        context, grace = self._context, self._context.settings.grace_period
        known = [allocation.native_id or "" for _, allocation in identity.followed(self._table)]
        with context.reading("poll"):
            return await listings.make(
                context.executor, self._spool, context.query, context.matcher, known, grace
            )

    async def _history(self, poll: int, queue: Rows) -> Rows | None:
        context = self._context
        absent = await steps.run(polls.absent(self._table, poll, queue))
        if not any(needed for _, needed in absent):
            return {}
        try:
            with context.reading("accounting"):
                rows = await context.executor.history(
                    context.query, [context.accounting_query(*owned) for owned, _ in absent]
                )
        except SchedulerError as error:
            context.report_error("read accounting", error)
            return None
        return polls.group(rows, self._spool.prefix)

    def _plan_next(self, findings: Findings, incomplete: bool) -> None:
        now = time.monotonic()
        undecided = any(e.allocation.open and not (e.attempt and e.attempt.outcome) for e in findings.endings)
        if incomplete or undecided or findings.cancelling:
            self._times.again(now)
        elif findings.unsettled:
            self._times.again(now, sparing=polls.any_yet_to_end(self._table))
        for _, allocation in self._table.allocations_in[Phase.UNCONFIRMED].values():
            self._times.by(now + max(1, (allocation.unconfirmed_until or 0) - self._table.clock()))

    async def _seal(self, most: int) -> None:
        """Keep what has ended from starting again. If the spool has no room, the next poll tries again."""
        if runs := list(islice(reversed(self._unsealed), most)):
            await self._table.flush()
            if await self._spool.tidy([], runs):
                for run in runs:
                    del self._unsealed[run]

    async def _remove_extras(self, listing: Listing, locks: dict[str, RunLock]) -> None:
        """Cancel the scheduler's jobs that may not run: duplicates, and those whose allocation has ended."""
        context = self._context
        targets = [Target(native_id) for native_id in polls.barred(listing.queue, locks)]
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


def _to_seal(endings: list[Ending]) -> list[tuple[str, int | None]]:
    """The finalizer never sees these: tasks whose allocation goes on, and allocations given up by a move."""
    tasks: list[tuple[str, int | None]] = [
        (e.allocation.uid, e.run.index)
        for e in endings
        if isinstance(e.run, Task) and e.attempt and e.attempt.outcome and e.allocation.open
    ]
    given_up = {e.allocation.uid for e in endings if e.allocation.phase is Phase.DONE}
    return tasks + [(uid, None) for uid in sorted(given_up)]
