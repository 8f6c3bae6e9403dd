"""A lease holder's jobs. Memory is the authority, and changes reach the database in group commits.

After a failed commit nobody knows what the database holds, so the table refuses to commit again. Its holder
then starts afresh from the database, under a new epoch.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import sqlalchemy as sa
import structlog

from broker import metrics, tracing
from broker.database import commits, jobs, restores, serials, wakeups
from broker.database.engine import Database, DatabaseUnavailable
from broker.database.leases import Lease
from broker.database.wakeups import Wakeup
from broker.jobs.changes import FULL_ROWS, ChangeSet, Handoffs
from broker.jobs.model import Allocation, JobRecord, Progress
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.linger import Linger
from broker.messages.events import JobState
from broker.messages.states import State
from broker.services.job_faults import RECENT_FAULTS
from broker.steps import Turns, pause

log = structlog.get_logger()

PAGE = 1000
_LEAVING = (Phase.DONE, Phase.NEW)
# Each lease's `unjudged` jobs. They outlive the table, because some faults make its holder start afresh.
_unjudged: dict[str, dict[str, float]] = {}


class PersistentJobTable(JobTable):
    def __init__(self, database: Database, lease: Lease, written: serials.Written) -> None:
        super().__init__(time.time)
        self.database, self.lease = database, lease
        self._written = written
        # The serial that may be written to the site's spool (see database/serials.py). It does not advance
        # until the spool has been `verified`. Otherwise a restored database could count up to the serial that
        # the spool already has, and the restore would go unnoticed.
        self.spooled = 0
        self.spooled_at: float | None = None  # When an earlier holder last advanced that serial.
        self.verified = False
        self.changed = Wakeup()
        self.version = 0  # This goes up whenever a job changes.
        self._lock = asyncio.Lock()
        self._commits_begun = 0
        self._commit_unfinished = False
        self.unjudged = _unjudged.setdefault(lease.name, {})

    def report_fault(self, job: JobRecord, stage: str, error: Exception) -> None:
        log.error(f"internal error in {stage} a job", job=job.job_id, tenant=job.tenant, exc_info=error)
        metrics.JOB_FAULTS.labels(stage).inc()
        RECENT_FAULTS.note(self.lease.name, stage)

    def touch(self, job: JobRecord, run: Progress | None = None) -> None:
        if job.phase is Phase.NEW and self.changes.jobs.get(job.pk) is not job:
            # It was handed over while a service waited for the cluster, and its row is now another holder's.
            return
        super().touch(job, run)
        self.version += 1
        self.changed.notify()

    def hand_off(self, job: JobRecord, allocation: Allocation | None = None) -> None:
        super().hand_off(job, allocation)
        self.changed.notify()

    def hand_off_cancel(self, job: JobRecord, *, just_listed: bool = False) -> None:
        super().hand_off_cancel(job, just_listed=just_listed)
        self.changed.notify()

    async def load(self) -> None:
        """Take up every job that an earlier holder had begun."""
        name = self.lease.name
        serial = await self.database.write(serials.begin, name, self._written.get(name, 0))
        self._written[name], self.spooled, self.spooled_at = serial.value, serial.spooled, serial.spooled_at
        after = 0
        while page := await self.database.read(jobs.open_at, name, after, PAGE, with_new=False):
            after = page[-1].pk
            for job in page:
                self.add(job, await self.database.read(jobs.tasks_of, job.pk) if job.counts else None)

    async def keep(self, route: Callable[[Handoffs], Iterable[None]]) -> None:
        """Pass changed jobs to their next service, and commit. Changes made meanwhile go in the next commit.

        Jobs can be passed on before they are stored, because a service calls `flush` before it acts on the
        cluster.
        """
        linger = Linger()
        while True:
            await self.changed.wait(None)
            while True:
                handoffs, self.handoffs = self.handoffs, Handoffs()
                await self.in_steps(route(handoffs))
                if not self.handoffs:
                    break
            events = len(self.changes.events)
            await self.flush()
            await linger.after(events)

    async def flush(self, *, fence: bool = False) -> None:
        """Return once all changes so far are stored. With `fence`, check the lease even if there are none."""
        # Changes that wait need the next commit. Any others are stored already, or in the one under way.
        needed = self._commits_begun + bool(self.changes or fence)
        async with self._lock:
            # One commit serves all who waited for it. Otherwise each would store what gathered during the
            # commit before, and the last in line would wait for them all.
            if self._commits_begun < needed or self._commit_unfinished:
                await self._commit(fence)

    async def in_steps(self, steps: Iterable[object]) -> None:
        """Run an iterator that changes jobs, with pauses that keep commits small and the event loop free.

        Each step must leave the jobs fit to be stored, and must allow for changes since the step before it.
        """
        turns = Turns()
        for _ in steps:
            if self.changes.full:
                await self.flush()
            if turns.over:
                await turns.pause()

    @asynccontextmanager
    async def settled(self) -> AsyncIterator[None]:
        """Store all changes so far, and commit no more until the block ends."""
        async with self._lock:
            await self._commit(False)
            yield

    async def _commit(self, fence: bool) -> None:
        if self._commit_unfinished:
            raise DatabaseUnavailable("an earlier commit did not finish")
        if not self.changes and not fence:
            return
        if len(self.changes.tasks) > FULL_ROWS:
            await pause()  # An array's tasks are made in one step, and encoding them takes as long again.
        changes, self.changes = self.changes, ChangeSet()
        leaving = [job for job in changes.jobs.values() if job.phase in _LEAVING]
        self._commits_begun += 1
        self._commit_unfinished = True
        serial = await self.database.write(self._write, commits.Commit(changes))
        self._written[self.lease.name] = serial
        if self.verified:
            self.spooled = serial
        self._commit_unfinished = False
        for job in leaving:
            if self.has(job, *_LEAVING):
                self.drop(job)
        _report(changes)

    def _write(self, db: sa.Connection, commit: commits.Commit) -> int:
        commits.write(db, self.lease, commit)
        name = self.lease.name
        return serials.advance(db, name, self._written[name], time.time() if self.verified else None)


async def after_replay(database: Database, stop: asyncio.Event) -> restores.Recovery | None:
    """Wait until a restored database has all that was announced. Returns None if `stop` is set first."""
    with database.wakeups.listen(wakeups.RESTORE) as wakeup:
        while (recovery := await database.read(restores.state)).replaying:
            await wakeup.wait(1)
            if stop.is_set():
                return None
    return recovery


def _report(changes: ChangeSet) -> None:
    for job, state, start, end in changes.spans:
        failed = job.state in (State.FAILED, State.REJECTED, State.LOST) and end == job.time
        about = {"tenant": job.tenant, "job": job.job_id, "cluster": job.cluster, "native_id": job.native_id}
        tracing.record(f"job {state}", job.traceparent, start, end, job.state if failed else None, **about)
    for _, event in changes.events:
        if isinstance(event, JobState):
            log.info(
                f"job {event.state}",
                job=event.job_id,
                tenant=event.tenant,
                cluster=event.cluster,
                native_id=event.native_id,
                detail=event.message,
            )
            if event.state.final:
                metrics.JOBS_ENDED.labels(event.cluster or "", event.state, event.tenant).inc()
