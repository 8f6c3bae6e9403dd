"""What one caller may take up of a worker: memory for bodies, open streams, and time spent on slow peers."""

import asyncio
import resource
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress

from aiohttp import web

from broker.messages.requests import MAX_REQUEST_BYTES, TOO_LARGE
from broker.messages.states import Code, Refusal

READ_TIMEOUT = 60
WRITE_TIMEOUT = 30
MAX_STREAMS = 4096
_WRITE_SIZE = 256 * 1024
_LARGE_BODY = 64 * 1024
_LARGE_BODIES_AT_ONCE = 4


class OverLimit(Refusal):
    """A refusal that HTTP has a more exact status for than its code would give."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(code, message)
        self.status = status


class Limits:
    def __init__(self) -> None:
        # Streams may take only half of the descriptors, because SSH and the database need some too.
        self._max_streams = min(MAX_STREAMS, _raise_descriptor_limit() // 2)
        self._streams: Counter[str] = Counter()
        self._large_bodies: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)
        )

    @contextmanager
    def stream(self, tenant: str) -> Iterator[None]:
        """Count a call that stays open. One tenant may have half of what the worker allows."""
        if self._streams[tenant] >= self._max_streams // 2 or self._streams.total() >= self._max_streams:
            raise OverLimit(429, Code.UNAVAILABLE, "this worker has too many open streams; close some")
        self._streams[tenant] += 1
        try:
            yield
        finally:
            self._streams[tenant] -= 1

    @asynccontextmanager
    async def body(self, tenant: str, call: web.Request) -> AsyncIterator[bytes]:
        """Read the body. To bound memory, only a few of a tenant's large bodies are read and held at once."""
        size = call.content_length
        if size and size > MAX_REQUEST_BYTES:
            raise OverLimit(413, Code.INVALID, TOO_LARGE)
        small = size is not None and size <= _LARGE_BODY and "Content-Encoding" not in call.headers
        async with nullcontext() if small or not call.body_exists else self._large_bodies[tenant]:
            try:
                async with asyncio.timeout(READ_TIMEOUT):
                    body = await call.read()
            except web.HTTPRequestEntityTooLarge:
                raise OverLimit(413, Code.INVALID, TOO_LARGE) from None
            except web.RequestPayloadError:
                raise Refusal(Code.INVALID, "the body does not fit its length or encoding") from None
            except TimeoutError:
                raise OverLimit(408, Code.INVALID, f"the body did not arrive in {READ_TIMEOUT} s") from None
            yield body


async def write(response: web.StreamResponse, data: bytes | memoryview) -> None:
    """Raises a ConnectionError if the reader has gone, or has stopped reading."""
    try:
        for start in range(0, len(data), _WRITE_SIZE):
            async with asyncio.timeout(WRITE_TIMEOUT):
                await response.write(data[start : start + _WRITE_SIZE])
    except TimeoutError:
        raise ConnectionResetError("the reader is too slow") from None


def _raise_descriptor_limit() -> int:
    """Many systems start a process with a soft limit of 1,024, which it is expected to raise itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * MAX_STREAMS if hard == resource.RLIM_INFINITY else min(hard, 4 * MAX_STREAMS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # The system's own ceiling can be below the hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if soft == resource.RLIM_INFINITY else min(wanted, soft)
