"""Putting a job's inputs in place before it is submitted."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from msgspec import Struct

from broker import metrics
from broker.database import leases, outputs
from broker.executors import launch_plan
from broker.jobs import retries
from broker.jobs.model import JobRecord, Outcome
from broker.jobs.phases import Phase
from broker.jobs.transfers import begin_staging, staged
from broker.messages.files import Collected, Input, StoredFile
from broker.messages.job import Job
from broker.messages.software import Container
from broker.messages.states import Reason, Refusal, State
from broker.services.site.context import Context
from broker.services.site.transfers.cache import InputCache
from broker.services.site.transfers.images import Images
from broker.services.site.transfers.runner import HEAVY_AT_ONCE, LIGHT_AT_ONCE, Transfers
from broker.staging import files
from broker.staging.files import Fault
from broker.staging.sftp.connection import LIGHT_BYTES, each
from broker.staging.sftp.inputs import InputWriter, input_writer
from broker.staging.stores.interface import PART_BYTES, Entry, FileStore


class _File(Struct, frozen=True):
    path: str
    executable: bool
    source: bytes | tuple[FileStore, Entry]

    @property
    def heavy(self) -> bool:
        return not isinstance(self.source, bytes) and self.source[1].size > LIGHT_BYTES


class _InputListing:
    """Finds the files that a job's inputs stand for.

    All are looked up before any is copied, so that a missing one is reported early.
    """

    def __init__(self, context: Context, transfers: Transfers, job: JobRecord, request: Job) -> None:
        self._database = context.database
        self._transfers, self._job, self._inputs = transfers, job, request.inputs
        self._parents = {parent.job_id for parent in request.after}
        self._found: dict[int, list[_File]] = {}
        self._count = 0
        self._outputs: dict[str, Collected | None] = {}  # Those of parents, by job id.
        self.empty_folders: list[str] = []

    async def run(self) -> dict[str, _File]:
        inputs = self._inputs
        if parents := {item.from_job for item in inputs if item.from_job}:
            # Cancelling a read midway would close its connection to the database, so it is shielded.
            self._outputs = await asyncio.shield(
                self._database.read(outputs.of_parents, self._job.tenant, parents)
            )
        await each(list(enumerate(inputs)), self._look_up, LIGHT_AT_ONCE)
        # Of two inputs for one path, the later wins.
        return {file.path: file for number in range(len(inputs)) for file in self._found[number]}

    async def _look_up(self, numbered: tuple[int, Input]) -> None:
        number, item = numbered
        self._found[number] = []
        if item.empty_folder:
            self.empty_folders.append(files.normalize(item.path))
        elif item.from_job:
            await self._take_outputs(item, item.from_job, self._found[number])
        elif item.store is None or item.key is None:
            self._found[number].append(_File(files.normalize(item.path), item.executable, item.content()))
        else:
            store = self._transfers.store(self._job, item.store)
            for key in self._keys(item.store, files.normalize(item.key)):
                if await self._take(item, store, key, self._found[number]):
                    return
            raise Fault(f"the input {item.key} is not in the store {store.name}")

    async def _take_outputs(self, item: Input, parent: str, found: list[_File]) -> None:
        top = files.normalize(item.output or "")

        async def take(file: StoredFile) -> None:
            self._count_one()
            store, name = self._transfers.store(self._job, file.store), file.path or file.key
            entry = await store.find(file.key)
            if entry is None or entry.size != file.size:
                raise Fault(f"{file.store}:{file.key} has been removed or replaced since {parent} stored it")
            if name == top:
                inside = name.rpartition("/")[2] if files.names_folder(item.path) else ""
            else:
                inside = name.removeprefix(top)
            found.append(_File(files.normalize(item.path, inside), item.executable, (store, entry)))

        await each(files.select(self._outputs.get(parent), parent, item.output), take, LIGHT_AT_ONCE)

    def _count_one(self) -> None:
        self._count += 1
        if self._count > files.MAX_FILES:
            raise Fault(f"the inputs come to over {files.MAX_FILES:,} files; pack them with tar")

    def _keys(self, store: str, key: str) -> list[str]:
        """In a shared store, `PARENT/...` means the outputs of this tenant's parent job, if it left any."""
        folder = self._transfers.tenant_folder(self._job, store)
        return [folder + key, key] if folder and key.partition("/")[0] in self._parents else [key]

    async def _take(self, item: Input, store: FileStore, key: str, found: list[_File]) -> bool:
        """Add the file or the folder at this key to `found`. Returns whether there is one."""
        if not files.names_folder(item.key or "") and (entry := await store.find(key)):
            name = key.rpartition("/")[2] if files.names_folder(item.path) else ""
            found.append(_File(files.normalize(item.path, name), item.executable, (store, entry)))
            return True
        exists = False
        async for entry in store.under(key):
            exists = True
            self._count_one()
            path = files.normalize(item.path, entry.key.removeprefix(key))
            if entry.folder:
                self.empty_folders.append(path)
            else:
                found.append(_File(path, item.executable, (store, entry)))
        return exists


class Staging:
    def __init__(self, context: Context, transfers: Transfers) -> None:
        self._context, self._table, self._transfers = context, context.table, transfers
        self._first_login, self._logged_in = asyncio.Lock(), False
        self._cache, self._images = InputCache(context), Images(context)

    async def stage(self, job: JobRecord) -> None:
        table = self._table
        if not table.has(job, Phase.STAGING):
            return
        begin_staging(table, job, self._context.settings.workdir_root)
        done: set[str] = set()
        failure = None
        try:
            if error := await self._transfers.retry(job, partial(self._attempt, job, done), done):
                failure = Outcome(State.FAILED, reason=Reason.STAGING.value, message=error)
        except Refusal as refusal:  # The cluster's settings have changed since the job was accepted.
            failure = Outcome(State.REJECTED, message=refusal.message)
        if not table.has(job, Phase.STAGING):
            return  # It has just been cancelled or withdrawn.
        if failure:
            retries.end_or_retry(table, job, job, failure)
        else:
            staged(table, job)

    async def _attempt(self, job: JobRecord, done: set[str]) -> None:
        container, has_files = await self._needs(job)
        await self._log_in()
        if container and container.remote:
            await self._images.provide(job, container)
        if not has_files:
            return
        async with AsyncExitStack() as stack:
            writer, heavy = await self._begin(job, done, stack)
            await each(heavy, partial(self._copy, job, writer, done), HEAVY_AT_ONCE)

    async def _needs(self, job: JobRecord) -> tuple[Container | None, bool]:
        """The job's container, and whether it has inputs. Requests may be large, so one is read at a time."""
        if self._context.settings.container is None:
            return None, True
        async with self._transfers.reading:
            request = await self._transfers.request(job)
        return request.container, bool(request.inputs)

    async def _begin(
        self, job: JobRecord, done: set[str], stack: AsyncExitStack
    ) -> tuple[InputWriter, list[_File]]:
        """Do all but the heavy files, and return those."""
        transfers = self._transfers
        async with transfers.turn(job, lambda request: (item.store for item in request.inputs)) as request:
            listing = _InputListing(self._context, transfers, job, request)
            wanted = await listing.run()
            folders = files.folders_for(wanted, listing.empty_folders)
            workdir, default = self._workdirs(job, request)
            sftp = await stack.enter_async_context(transfers.sftp.use())
            writer = await stack.enter_async_context(
                input_writer(sftp, workdir, job.uid, self._check_lease, default)
            )
            await writer.make_folders(folders)
            left = [file for path, file in wanted.items() if path not in done]
            await each(
                [file for file in left if not file.heavy],
                partial(self._copy, job, writer, done),
                LIGHT_AT_ONCE,
            )
        return writer, [file for file in left if file.heavy]

    async def _check_lease(self) -> None:
        await asyncio.shield(self._context.database.write(leases.fence, self._table.lease))

    async def _log_in(self) -> None:
        async with self._first_login:
            if not self._logged_in:
                async with self._context.shells.shell():  # Opening one tells where the login's home is.
                    self._logged_in = True

    def _workdirs(self, job: JobRecord, request: Job) -> tuple[str, str]:
        """The job's working directory, and the one that it would have by default."""
        context = self._context
        location = context.spool.location(job)
        return launch_plan.plan(context.executor, request, location).paths.workdir, location.absolute(
            location.default_workdir
        )

    async def _copy(self, job: JobRecord, writer: InputWriter, done: set[str], file: _File) -> None:
        source, send = file.source, partial(self._send, writer, file)
        has_shell = not self._context.shells.taking_turns  # The cache is worked with shell commands.
        if has_shell and not isinstance(source, bytes) and self._cache.suits(source[1]):
            await self._cache.put(job, writer, file.path, source, send, executable=file.executable)
        else:
            await send(set())
        done.add(file.path)

    async def _send(self, writer: InputWriter, file: _File, versions: set[object]) -> None:
        source = file.source

        async def part(offset: int) -> bytes | memoryview:
            if isinstance(source, bytes):
                return source[offset : offset + PART_BYTES]
            return await source[0].read(source[1], offset, versions)

        store, size = (None, len(source)) if isinstance(source, bytes) else (source[0].name, source[1].size)
        async with self._transfers.lane(store, size):
            await writer.put(file.path, size, part, executable=file.executable)
        metrics.TRANSFERRED.labels(self._context.site.cluster, "in").inc(size)
