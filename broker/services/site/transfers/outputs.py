"""Storing the outputs of a job that has ended, and only then giving it its final state."""

from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial

from msgspec import Struct

from broker import metrics
from broker.database import outputs
from broker.jobs import views
from broker.jobs.model import JobRecord
from broker.jobs.transfers import collected, outputs_stored
from broker.messages.files import Collected, Output, StoredFile
from broker.messages.states import State
from broker.services.site.context import Context
from broker.services.site.transfers.runner import HEAVY_AT_ONCE, TINY_AT_ONCE, Transfers
from broker.services.site.transfers.workdirs import Workdirs
from broker.staging import files
from broker.staging.files import Fault
from broker.staging.sftp.connection import LIGHT_BYTES, Sftp, each
from broker.staging.sftp.outputs import MAX_REPORTED, Found, Search
from broker.staging.sftp.uploads import upload

_Target = tuple[str, str]  # A file store and a key.


class _Upload(Struct, frozen=True, gc=False):
    store: str
    key: str
    found: Found
    spare: str | None  # The key to use if `key` is taken, or None if the file may always replace another.
    only_on_success: bool


class _Collection:
    """One job's outputs. A file that fails does not keep the others from being stored."""

    def __init__(self, transfers: Transfers, job: JobRecord) -> None:
        self._transfers, self._job = transfers, job
        self.stored: dict[_Target, StoredFile] = {}
        self._folders: set[_Target] = set()  # The empty folders that have been stored.
        self._completing = False
        self.remove_workdir = False
        self.unmatched: list[str] = []
        self.missing: list[str] = []
        self.skipped: list[str] = []
        self._faults: defaultdict[str | None, list[Fault]] = defaultdict(list)  # By file store.

    async def attempt(self) -> None:
        self._faults.clear()
        async with AsyncExitStack() as stack:
            sftp, heavy = await self._begin(stack)
            await each(heavy, partial(self._copy, sftp), HEAVY_AT_ONCE)
        if faults := [fault for some in self._faults.values() for fault in some]:
            first = min(faults, key=lambda fault: (not fault.transient, str(fault)))
            raise Fault(f"{first}{', among others' if faults[1:] else ''}", transient=first.transient)

    async def _begin(self, stack: AsyncExitStack) -> tuple[Sftp, list[_Upload]]:
        """Do all but the heavy files, and return those."""
        transfers, job = self._transfers, self._job
        assert job.paths and job.outcome
        async with transfers.turn(job, lambda request: (item.store for item in request.outputs)) as request:
            self.remove_workdir = request.remove_workdir
            sftp = await stack.enter_async_context(transfers.sftp.use())
            succeeded = job.outcome.state is State.COMPLETED
            items = [item for item in request.outputs if succeeded or not item.only_on_success]
            search = Search(sftp, [item.glob for item in items])
            await search.run(job.paths.workdir)
            matched = {number for found in search.found if not found.empty_folder for number in found.globs}
            unmatched = [item for number, item in enumerate(items) if number not in matched]
            self.unmatched = [item.glob for item in unmatched]
            self.missing = [item.glob for item in unmatched if item.required and succeeded]
            wanted = self._uploads(items, search)
            self.skipped = sorted(search.skipped)
            missed = {why for number, why in search.missed.items() if not items[number].best_effort}
            self._faults[None] += [*search.unreadable, *map(Fault, missed)]
            self._completing = succeeded and not self._faults[None] and not self.missing
            if not self._completing:
                wanted = {at: one for at, one in wanted.items() if not one.only_on_success}
            left = [one for at, one in wanted.items() if at not in self.stored and at not in self._folders]
            light = [one for one in left if one.found.size <= LIGHT_BYTES]
            await each(light, partial(self._copy, sftp), TINY_AT_ONCE)
        return sftp, [one for one in left if one.found.size > LIGHT_BYTES]

    def _uploads(self, items: list[Output], search: Search) -> dict[_Target, _Upload]:
        transfers, job = self._transfers, self._job
        # The uid makes this folder the job's own, and the same if the collection is repeated.
        aside = f"incomplete-{job.job_id}-{job.uid[:8]}"
        wanted: dict[_Target, _Upload] = {}
        for found in search.found:
            for number in found.globs:
                item = items[number]
                try:
                    store = transfers.store(job, item.store)
                except Fault as fault:
                    self._faults[item.store] = [fault]
                    continue
                prefix = item.prefix or f"{transfers.tenant_folder(job, item.store)}{job.job_id}/"
                exact, spare = files.output_keys(prefix, found.path, aside)
                if (key := store.escape(exact)) != exact:
                    search.skip(found.path, f"the store cannot hold this name, so its key is {key}", [number])
                one = _Upload(
                    item.store,
                    key,
                    found,
                    None if item.overwrite == "always" else store.escape(spare),
                    item.only_on_success,
                )
                if len(key.encode()) > files.MAX_KEY_BYTES:
                    self._faults[None].append(
                        Fault(f"the key {key[:200]}... is over {files.MAX_KEY_BYTES} bytes")
                    )
                elif (other := wanted.setdefault((item.store, key), one)).found is not found:
                    self._faults[None].append(Fault(f"two files would both become {item.store}:{key}"))
                elif other is not one:
                    # Two outputs match this file. `spare` is used only if the job does not complete, so an
                    # `only_on_success` output does not count. Of the others, one that may overwrite wins.
                    deciding = [it for it in (other, one) if not it.only_on_success] or [one]
                    wanted[item.store, key] = min(deciding, key=lambda it: it.spare is not None)
            if len(wanted) > files.MAX_FILES:
                raise Fault(f"the globs come to over {files.MAX_FILES:,} keys; pack the files with tar")
        return wanted

    async def _copy(self, sftp: Sftp, one: _Upload) -> None:
        name, key, found = one.store, one.key, one.found
        if len(self._faults[name]) >= MAX_REPORTED:
            return  # With so many faults, the file store or the connection is to blame.
        try:
            store = self._transfers.store(self._job, name)
            async with self._transfers.lane(name, found.size):
                if found.empty_folder:
                    await store.make_folder(key)
                    self._folders.add((name, key))
                    return
                stored = await upload(sftp, found, store, key, None if self._completing else one.spare)
        except Fault as fault:
            self._faults[name].append(fault)
        else:
            self.stored[name, key] = stored
            metrics.TRANSFERRED.labels(self._job.cluster, "out").inc(stored.size)

    async def make_durable(self) -> None:
        for name in {name for name, _ in self.stored}:
            keys = [file.key for file in self.stored.values() if file.store == name]
            await self._transfers.store(self._job, name).make_durable(keys)


class Collecting:
    def __init__(self, context: Context, transfers: Transfers) -> None:
        self._context, self._table, self._transfers = context, context.table, transfers
        self._workdirs = Workdirs(context, transfers)

    async def collect(self, job: JobRecord) -> None:
        table = self._table
        # If the job has its list, an earlier lease holder stored everything and may have removed the files.
        resumed = job.outputs is not None
        if job.outputs is None:
            outputs_stored(table, job, await self._store(job))
        assert job.outcome and job.outputs
        remark = None
        if not job.outputs.error and (await self._transfers.request(job)).remove_workdir:
            await table.flush(fence=True)
            if why := await self._workdirs.remove(job, resumed=resumed):
                remark = f"the working directory was kept: {why}"
        collected(table, job, files.after_collection(job.outcome, job.outputs, remark))

    async def _store(self, job: JobRecord) -> Collected:
        collection = _Collection(self._transfers, job)
        error = await self._transfers.retry(job, collection.attempt, collection.stored)
        if not error and collection.remove_workdir:
            error = await self._transfers.retry(job, collection.make_durable, ())
        stored = sorted(
            collection.stored.values(), key=lambda file: (not file.instead_of, file.store, file.key)
        )
        if len(stored) > views.FILES_IN_EVENT:
            await self._context.database.write(outputs.put, self._table.lease, job.pk, stored)
        return Collected(
            count=len(stored),
            size=sum(file.size for file in stored),
            files=stored[: views.FILES_IN_EVENT],
            set_aside=sum(1 for file in stored if file.instead_of),
            unmatched=collection.unmatched,
            missing=collection.missing,
            skipped=collection.skipped,
            error=error,
        )
