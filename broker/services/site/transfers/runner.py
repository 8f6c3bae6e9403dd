"""What staging and collecting share: a task for each job, fair turns, and retries after transient faults."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping, Sized
from contextlib import asynccontextmanager

from broker.backoff import Backoff
from broker.database import jobs
from broker.database.wakeups import Wakeup
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.messages.job import Job
from broker.services.site.context import Context
from broker.ssh.login import SshError
from broker.staging.files import Fault
from broker.staging.sftp.connection import LIGHT_BYTES, TransferConnection
from broker.staging.stores.interface import FileStore

Work = Callable[[JobRecord], Coroutine[None, None, None]]

# A tiny file costs its round trips and next to no memory, so many are moved at once.
TINY_AT_ONCE = 128
LIGHT_AT_ONCE = 32
HEAVY_AT_ONCE = 2
_JOBS_AT_ONCE = 16
# Files are grouped by size into lanes, so that a small one never waits behind a large one. Each pair has the
# largest size in a lane, and how many of its files are transferred at once.
_LANES = (
    (32 * 1024, TINY_AT_ONCE),
    (LIGHT_BYTES, LIGHT_AT_ONCE),
    (8 * 1024**2, 4),
    (256 * 1024**2, 2),
    (float("inf"), 2),
)


class Transfers:
    """Turns and lanes are each store's own, so that one that hangs holds up only the jobs that use it."""

    def __init__(self, context: Context, stores: Mapping[str, FileStore]) -> None:
        self._context, self._table, self._stores = context, context.table, stores
        self.sftp = TransferConnection(context.shells)
        self._work: dict[Phase, Work] = {}
        self._waiting: dict[int, JobRecord] = {}
        self._running: dict[int, tuple[JobRecord, Phase, asyncio.Task[None]]] = {}
        self._wakeup = Wakeup()
        self.reading = asyncio.Lock()
        self._turns: defaultdict[frozenset[str | None], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_JOBS_AT_ONCE)
        )
        self._lanes: defaultdict[str | None, list[tuple[float, asyncio.Semaphore]]] = defaultdict(
            lambda: [(most, asyncio.Semaphore(width)) for most, width in _LANES]
        )

    def serve(self, phase: Phase, work: Work) -> None:
        """Run `work` for each job in the phase. It is cancelled if something else moves the job on."""
        self._work[phase] = work

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            try:
                while True:
                    waiting, self._waiting = self._waiting, {}
                    for job in waiting.values():
                        if self._table.has(job, *self._work):
                            self._running[job.pk] = (
                                job,
                                job.phase,
                                group.create_task(self._work[job.phase](job)),
                            )
                    await self._wakeup.wait(None)
            finally:
                self.sftp.abort()  # Otherwise a cancelled task could wait for the cluster on its way out.

    def update(self, job: JobRecord) -> None:
        """Stop a transfer whose job has moved on, and start the one that its phase calls for."""
        if running := self._running.get(job.pk):
            if self._table.has(running[0], running[1]):
                return
            del self._running[job.pk]
            running[2].cancel()
        if job.phase in self._work:
            self._waiting[job.pk] = job
            self._wakeup.notify()

    def store(self, job: JobRecord, name: str) -> FileStore:
        if store := self._stores.get(f"{job.tenant}/{name}"):
            return store
        raise Fault(f"the tenant no longer has the store {name}")

    def tenant_folder(self, job: JobRecord, name: str) -> str:
        """What comes before the job's id in its default prefix."""
        table = self._context.config.stores.get(name)
        return table.folder_of(job.tenant) if table else ""

    def lane(self, store: str | None, size: int) -> asyncio.Semaphore:
        return next(lane for most, lane in self._lanes[store] if size <= most)

    @asynccontextmanager
    async def turn(self, job: JobRecord, stores: Callable[[Job], Iterable[str | None]]) -> AsyncIterator[Job]:
        """Wait for the job's turn to list its files and copy the small ones, and yield its request.

        A request may be large, so it is read again afterwards rather than kept while the job waits.
        """
        async with self.reading:
            turns = self._turns[frozenset(stores(await self.request(job)))]
        async with turns:
            yield await self.request(job)

    async def request(self, job: JobRecord) -> Job:
        # Cancelling a read midway would close its connection to the database, so it is shielded.
        found = await asyncio.shield(self._context.database.read(jobs.requests, [job.pk]))
        return job.current(found[job.pk])

    async def retry(self, job: JobRecord, attempt: Callable[[], Awaitable[None]], done: Sized) -> str | None:
        """Try until it works, or return why it was given up. The timeout starts again whenever `done` grows.

        A site that cannot be reached is waited for without limit, as it is for submissions.
        """
        context, timeout = self._context, self._context.config.transfer_patience
        backoff, spent, progress = Backoff(0.5, min(30, timeout / 4)), 0.0, 0
        while True:
            if problem := context.health.problem("ssh"):
                self._say(job, f"waiting for {job.cluster}: {problem}")
                await context.health.until_reachable()
                self._say(job, None)
                spent = 0
            began = time.monotonic()
            try:
                await attempt()
                return None
            except (Fault, SshError) as error:
                if isinstance(error, Fault) and not error.transient:
                    return str(error)
                cause = str(error)
            if len(done) > progress:
                spent, progress = 0, len(done)
                backoff.reset()
            if spent >= timeout and not context.health.problem("ssh"):
                return f"{cause} (tried for {timeout:g} s)"
            if self._say(job, f"trying again: {cause}"):
                context.log.warning("a transfer failed", job=job.job_id, tenant=job.tenant, cause=cause)
            pause = backoff.next()
            # A long transfer that breaks once or twice should not use up the timeout.
            spent += pause + min(time.monotonic() - began, timeout / 8)
            await asyncio.sleep(pause)

    def _say(self, job: JobRecord, message: str | None) -> bool:
        """Tell `get` why the job waits. Returns whether the message has changed."""
        changed = message != job.message
        if self._table.has(job, *self._work):
            self._table.set_message(job, message)
        return changed
