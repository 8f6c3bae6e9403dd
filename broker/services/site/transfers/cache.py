"""Sending a large input to a site only once, however many jobs use it.

The first job gets the file directly, so an input that nobody shares costs no extra copy and no extra space.
When a second job wants it, the first job's file is copied into the site's cache, if it is still untouched.
From then on each job gets a copy that is made on the cluster. Whatever goes wrong here, the file is simply
sent again.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from shlex import join, quote

from broker.jobs.model import JobRecord
from broker.messages import units
from broker.services.site.context import Context
from broker.ssh.shell import remote_code
from broker.staging.sftp.inputs import InputWriter
from broker.staging.stores.interface import Entry, FileStore

_REMEMBERED = 10_000
# A copy on the cluster is given up if it is slower than this many bytes a second.
_SLOWEST = 5 * 1024**2
# Each copy takes one of the site's shells, and login nodes are shared with other people.
_COPIES_AT_ONCE = 2


class InputCache:
    def __init__(self, context: Context) -> None:
        self._context, settings = context, context.settings.cache
        self._max_size = units.parse_size(settings.max_size) if settings.inputs else 0
        self._min_file_size = units.parse_size(settings.min_file_size)
        # For each input that only one job has had, this has the path of that job's file and its stamp. A
        # stamp is the file's size, inode and change time, which show whether the job has touched it since.
        self._first_copies: dict[str, tuple[str, str]] = {}
        self._locks: dict[str, asyncio.Lock] = {}
        self._wanted: Counter[str] = Counter()
        self._copying, self._keeping = asyncio.Semaphore(_COPIES_AT_ONCE), asyncio.Lock()

    def suits(self, entry: Entry) -> bool:
        return self._min_file_size <= entry.size <= self._max_size

    async def put(
        self,
        job: JobRecord,
        writer: InputWriter,
        path: str,
        source: tuple[FileStore, Entry],
        send: Callable[[set[object]], Awaitable[None]],
        *,
        executable: bool,
    ) -> None:
        """Put the input at `path`. `send` transfers it, and is given the version that it must have."""
        store, entry = source
        # This read also shows that the tenant may still have the file.
        *_, version = await store.read_range(entry, 0, 1)
        if version is None:
            return await send(set())
        url = self._context.config.stores[store.name].url
        name = hashlib.sha256(repr((job.tenant, store.name, url, entry, version)).encode()).hexdigest()[:40]
        folder = f"{self._context.spool.location(job).cache}/inputs"

        async def take() -> bool:
            unfinished = writer.unfinished()
            mode = writer.mode_word(executable=executable)
            if await self._run(folder, entry.size, "take", name, unfinished, mode) is None:
                return False
            await writer.finish(unfinished, path)
            return True

        async with self._turn(name):
            first = self._first_copies.pop(name, None)
            if first:
                await self._keep(folder, name, entry.size, *first)
            if await take():
                return None
            await send({version})
            target = writer.target(path)
            if stamp := await self._run(folder, 0, "settled_stamp", target):
                # The job may change its file once it starts, so one that is known to be shared is kept now.
                if first or self._wanted[name] > 1:
                    await self._keep(folder, name, entry.size, target, stamp)
                else:
                    self._remember(name, target, stamp)
        return None

    @asynccontextmanager
    async def _turn(self, name: str) -> AsyncIterator[None]:
        self._wanted[name] += 1
        try:
            async with self._locks.setdefault(name, asyncio.Lock()):
                yield
        finally:
            self._wanted[name] -= 1
            if not self._wanted[name]:
                del self._wanted[name], self._locks[name]

    def _remember(self, name: str, path: str, stamp: str) -> None:
        self._first_copies[name] = path, stamp
        if len(self._first_copies) > _REMEMBERED:
            del self._first_copies[next(iter(self._first_copies))]

    async def _keep(self, folder: str, name: str, size: int, source: str, stamp: str) -> None:
        async with self._keeping:
            await self._run(folder, size, "keep", name, source, stamp, str(self._max_size - size))

    async def _run(self, folder: str, size: int, *words: str) -> str | None:
        """Call a function of cache.sh that may copy `size` bytes. Returns its output, or None on failure."""
        context = self._context
        script = f"cache={quote(folder)}\n{remote_code('spool/scripts/cache.sh')}run {quote(join(words))}"
        async with self._copying, context.shells.shell() as shell:
            answer = await shell.run(script, context.settings.query_timeout + size / _SLOWEST)
        errors = answer.of("err")
        if errors and errors[0].fields == ["0"]:
            return answer.of("out")[0].text.strip()
        if cause := (errors[0].text.strip()[-300:] if errors else "the copy took too long"):
            context.log.warning("could not use the cache of inputs", cause=cause)
        return None
