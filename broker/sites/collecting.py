"""Storing the outputs of a job that has ended, and only then giving it its final state."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial
from shlex import join

from broker import metrics
from broker.executors import sftp_outputs
from broker.executors.sftp import LIGHT_BYTES, Sftp, each
from broker.executors.sftp_outputs import MOST_REMARKS, Found, Search
from broker.executors.shell import remote_code
from broker.messages.files import Collected, Output, StoredFile
from broker.messages.states import State
from broker.rules import files, views
from broker.rules.files import Fault
from broker.rules.tracked import Phase, Tracked
from broker.sites.context import Context
from broker.sites.transfers import HEAVY_AT_ONCE, LIGHT_AT_ONCE, Transfers
from broker.store import outputs

# The largest log that outlives a removed working directory.
KEPT_LOG_BYTES = 16 * 1024**2

_Target = tuple[str, str]  # a store and a key


class _Collection:
    """One job's outputs. A file that fails does not keep the others from being stored."""

    def __init__(self, transfers: Transfers, job: Tracked) -> None:
        self._transfers, self._job = transfers, job
        self.stored: dict[_Target, int] = {}
        self.remove_workdir = False
        self.unmatched: list[str] = []
        self.skipped: list[str] = []
        self._faults: defaultdict[str | None, list[Fault]] = defaultdict(list)  # by store

    async def attempt(self) -> None:
        self._faults.clear()
        async with AsyncExitStack() as stack:
            sftp, heavy = await self._begin(stack)
            await each(heavy, partial(self._copy, sftp), HEAVY_AT_ONCE)
        if faults := [fault for some in self._faults.values() for fault in some]:
            first = min(faults, key=lambda fault: (not fault.passing, str(fault)))
            raise Fault(f"{first}{', among others' if faults[1:] else ''}", passing=first.passing)

    async def _begin(self, stack: AsyncExitStack) -> tuple[Sftp, list[tuple[_Target, Found]]]:
        """Do all but the heavy files, and return those."""
        transfers, job = self._transfers, self._job
        assert job.paths
        async with transfers.turn(job, lambda request: (item.store for item in request.outputs)) as request:
            self.remove_workdir = request.remove_workdir
            sftp = await stack.enter_async_context(transfers.link.use())
            search = Search(sftp, [item.glob for item in request.outputs])
            await search.run(job.paths.workdir)
            matched = {number for found in search.found for number in found.globs}
            self.unmatched = [
                item.glob for number, item in enumerate(request.outputs) if number not in matched
            ]
            self.skipped = sorted(search.skipped)
            self._faults[None] += search.unreadable
            wanted = self._targets(request.outputs, search.found)
            left = [(target, found) for target, found in wanted.items() if target not in self.stored]
            light = [one for one in left if one[1].size <= LIGHT_BYTES]
            await each(light, partial(self._copy, sftp), LIGHT_AT_ONCE)
        return sftp, [one for one in left if one[1].size > LIGHT_BYTES]

    def _targets(self, items: list[Output], matches: list[Found]) -> dict[_Target, Found]:
        wanted: dict[_Target, Found] = {}
        for found in matches:
            for item in (items[number] for number in found.globs):
                key = files.output_key(item.prefix, self._job.job_id, found.path)
                if len(key.encode()) > files.MAX_KEY_BYTES:
                    self._faults[None].append(
                        Fault(f"the key {key[:200]}... is over {files.MAX_KEY_BYTES} bytes")
                    )
                elif wanted.setdefault((item.store, key), found) is not found:
                    self._faults[None].append(Fault(f"two files would both become {item.store}:{key}"))
            if len(wanted) > files.MAX_FILES:
                raise Fault(f"the globs come to over {files.MAX_FILES:,} keys; pack the files with tar")
        return wanted

    async def _copy(self, sftp: Sftp, one: tuple[_Target, Found]) -> None:
        (name, key), found = one
        if len(self._faults[name]) >= MOST_REMARKS:
            return  # it is the store or the link that is at fault, not the files
        try:
            store = self._transfers.store(self._job, name)
            async with self._transfers.lane(name, found.size):
                size = self.stored[name, key] = await sftp_outputs.upload(sftp, found, store, key)
        except Fault as fault:
            self._faults[name].append(fault)
        else:
            metrics.TRANSFERRED.labels(self._job.cluster, "out").inc(size)

    async def make_durable(self) -> None:
        for name in {name for name, _ in self.stored}:
            keys = [key for store, key in self.stored if store == name]
            await self._transfers.store(self._job, name).make_durable(keys)


class Collecting:
    def __init__(self, context: Context, transfers: Transfers) -> None:
        self._context, self._ledger, self._transfers = context, context.ledger, transfers
        self._removing = asyncio.Lock()  # it takes a shell, and may keep it for long

    async def collect(self, job: Tracked) -> None:
        ledger = self._ledger
        # With a list, an earlier lease holder had stored everything, and may have removed the files since.
        if job.outputs is None:
            job.outputs = await self._store(job)
            ledger.touch(job)
        assert job.outcome
        remark = None
        if not job.outputs.error and (await self._transfers.request(job)).remove_workdir:
            await ledger.flush(fence=True)
            if why := await self._remove_workdir(job, job.outputs):
                remark = f"the working directory was kept: {why}"
        job.outcome = outcome = files.after_collection(job.outcome, job.outputs.error, remark)
        ledger.set_phase(job, Phase.CLOSING)
        ledger.move(job, job, outcome.state, outcome.message)

    async def _store(self, job: Tracked) -> Collected:
        collection = _Collection(self._transfers, job)
        error = await self._transfers.persist(job, collection.attempt, collection.stored)
        if not error and collection.remove_workdir:
            error = await self._transfers.persist(job, collection.make_durable, ())
        stored = [
            StoredFile(store=name, key=key, size=size)
            for (name, key), size in sorted(collection.stored.items())
        ]
        if len(stored) > views.FILES_IN_EVENT:
            await self._context.database.write(outputs.put, self._ledger.lease, job.pk, files.listing(stored))
        return Collected(
            count=len(stored),
            size=sum(collection.stored.values()),
            files=stored[: views.FILES_IN_EVENT],
            unmatched=collection.unmatched,
            skipped=collection.skipped,
            error=error,
        )

    async def _remove_workdir(self, job: Tracked, collected: Collected) -> str | None:
        """Returns why it was not removed."""
        assert job.outcome
        if collected.unmatched:
            return f"{collected.unmatched[0]} matched no file"
        if job.outcome.state is State.LOST:
            return "the job may still be using it"
        return await self._transfers.persist(job, partial(self._remove, job), ())

    async def _remove(self, job: Tracked) -> None:
        spool = self._context.spool
        assert job.paths
        async with self._removing:
            async with spool.link.shell():  # which tells where the login's home is
                place = spool.place(job)
            if job.paths.workdir != place.absolute(place.default_workdir):
                raise Fault("it is not the default one")
            line = join(["remove_workdir", job.uid, job.paths.workdir, str(KEPT_LOG_BYTES)])
            answer = await spool.call([remote_code("workdir.sh"), "fence", line])
        if not answer.of("removed"):
            raise Fault(files.printable(answer.of("errors")[0].text.strip()[:300]))
