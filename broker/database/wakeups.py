"""Telling a service that the store has something for it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

OUTBOX = "outbox"
LEASES = "leases"
ENDINGS = "endings"
EVERY_SITE = "every-site"
ANSWERS = "answers"
HEALTH = "health"
RESTORE = "restore"

# A notification can be lost, so waits end after this long regardless.
BACKSTOP = 10.0


def site(name: str) -> str:
    return f"site:{name}"


def asks(name: str) -> str:
    return f"asks:{name}"


class Bell:
    """Rings that come while its service is at work are remembered, and count as one."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, timeout: float | None = BACKSTOP) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._rung.wait()
        self._rung.clear()


class Wakeups:
    def __init__(self) -> None:
        self._bells: defaultdict[str, set[Bell]] = defaultdict(set)

    @contextmanager
    def listen(self, *topics: str) -> Iterator[Bell]:
        bell = Bell()
        for topic in topics:
            self._bells[topic].add(bell)
        try:
            yield bell
        finally:
            for topic in topics:
                self._bells[topic].discard(bell)

    def ring(self, topic: str) -> None:
        for bell in self._bells.get(topic, ()):
            bell.ring()

    def ring_all(self) -> None:
        for topic in self._bells:
            self.ring(topic)
