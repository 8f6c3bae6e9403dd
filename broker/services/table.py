"""A lease holder's jobs. Memory is the authority, and changes reach the store in group commits.

After a failed commit nobody knows what the store holds, so the ledger is dead: its holder starts again
from the store, under a new epoch.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import sqlalchemy as sa
import structlog

from broker import metrics, tracing
from broker.database import commits, jobs, restores, serials, wakeups
from broker.database.engine import Database, DatabaseUnavailable
from broker.database.leases import Lease
from broker.database.wakeups import Wakeup
from broker.jobs.lifecycle import ChangeSet
from broker.jobs.model import JobRecord, Phase, Progress, Task
from broker.jobs.table import JobTable
from broker.messages.events import JobState
from broker.messages.states import State

log = structlog.get_logger()

PAGE = 1000
_LEAVING = (Phase.DONE, Phase.NEW)


class PersistentJobTable(JobTable):
    def __init__(self, database: Database, lease: Lease, written: serials.Written) -> None:
        super().__init__(time.time)
        self.database, self.lease = database, lease
        self._written = written
        # The serial that the site's spool may be told. It stands still until the spool has been `verified`,
        # or the store could catch up with a spool that is ahead of it, and hide a restore.
        self.spooled = 0
        self.spooled_at: float | None = None  # as the holders before this one left it
        self.verified = False
        self.changed = Wakeup()
        self._lock = asyncio.Lock()
        self._in_doubt = False
        self._listeners: defaultdict[Phase, list[Callable[[JobRecord], None]]] = defaultdict(list)

    def on(self, listener: Callable[[JobRecord], None], *phases: Phase) -> None:
        """Call `listener` for each job that enters one of the phases, or is loaded in it.

        The change may be half done, so the listener should only take note.
        """
        for phase in phases:
            self._listeners[phase].append(listener)

    def has(self, job: JobRecord, *phases: Phase) -> bool:
        """Whether a job that was noted a while ago is still here, in one of these phases."""
        return self.jobs.get(job.pk) is job and job.phase in phases

    def add(self, job: JobRecord, tasks: dict[int, Task] | None = None) -> None:
        super().add(job, tasks)
        if job.phase is not Phase.NEW:
            self._tell(job)

    def set_phase(self, job: JobRecord, phase: Phase) -> None:
        super().set_phase(job, phase)
        self._tell(job)

    def _tell(self, job: JobRecord) -> None:
        for listener in self._listeners[job.phase]:
            listener(job)

    def touch(self, job: JobRecord, run: Progress | None = None) -> None:
        super().touch(job, run)
        self.changed.notify()

    async def load(self) -> None:
        """Take up every job that an earlier holder had begun."""
        name = self.lease.name
        serial = await self.database.write(serials.begin, name, self._written.get(name, 0))
        self._written[name], self.spooled, self.spooled_at = serial.value, serial.spooled, serial.spooled_at
        after = 0
        while page := await self.database.read(jobs.open_at, self.lease.name, after, PAGE):
            after = page[-1].pk
            for job in page:
                if job.phase is not Phase.NEW:
                    self.add(job, await self.database.read(jobs.tasks_of, job.pk) if job.counts else None)

    async def keep(self) -> None:
        """Commit changes as they come. What gathers during one commit makes up the next."""
        while True:
            await self.changed.wait(None)
            await self.flush()

    async def flush(self, *, fence: bool = False) -> None:
        """Return once all changes so far are stored. With `fence`, check the lease even if there are none."""
        async with self._lock:
            await self._commit(fence)

    @asynccontextmanager
    async def settled(self) -> AsyncIterator[None]:
        """Store all changes so far, and commit no more until the block ends."""
        async with self._lock:
            await self._commit(False)
            yield

    async def _commit(self, fence: bool) -> None:
        if self._in_doubt:
            raise DatabaseUnavailable("an earlier commit did not finish")
        if not self.journal and not fence:
            return
        journal, self.journal = self.journal, ChangeSet()
        leaving = [job for job in journal.jobs.values() if job.phase in _LEAVING]
        self._in_doubt = True
        serial = await self.database.write(self._write, commits.Commit(journal))
        self._written[self.lease.name] = serial
        if self.verified:
            self.spooled = serial
        self._in_doubt = False
        for job in leaving:
            if self.has(job, *_LEAVING):
                self.drop(job)
        _report(journal)

    def _write(self, db: sa.Connection, commit: commits.Commit) -> int:
        commits.write(db, self.lease, commit)
        name = self.lease.name
        return serials.advance(db, name, self._written[name], time.time() if self.verified else None)


async def after_replay(database: Database, stop: asyncio.Event) -> restores.Recovery | None:
    """No job is loaded while a restored store lacks what has been announced. None if `stop` is set first."""
    with database.wakeups.listen(wakeups.RESTORE) as wakeup:
        while (recovery := await database.read(restores.state)).replaying:
            await wakeup.wait(1)
            if stop.is_set():
                return None
    return recovery


def _report(journal: ChangeSet) -> None:
    for job, state, start, end in journal.stays:
        failed = job.state in (State.FAILED, State.REJECTED, State.LOST) and end == job.time
        about = {"tenant": job.tenant, "job": job.job_id, "cluster": job.cluster, "native_id": job.native_id}
        tracing.record(f"job {state}", job.traceparent, start, end, job.state if failed else None, **about)
    for _, event in journal.events:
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
                metrics.JOBS_ENDED.labels(event.cluster or "", event.state).inc()
