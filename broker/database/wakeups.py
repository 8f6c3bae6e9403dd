"""Telling a service that the store has something for it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

OUTBOX = "outbox"
LEASES = "leases"
ENDINGS = "endings"
EVERY_SITE = "every-site"
HEALTH = "health"
RESTORE = "restore"

# A notification can be lost, so waits end after this long regardless.
BACKSTOP = 10.0


def site(name: str) -> str:
    return f"site:{name}"


class Wakeup:
    """Rings that come while its service is at work are remembered, and count as one."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def notify(self) -> None:
        self._rung.set()

    async def wait(self, timeout: float | None = BACKSTOP) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._rung.wait()
        self._rung.clear()


class Wakeups:
    def __init__(self) -> None:
        self._bells: defaultdict[str, set[Wakeup]] = defaultdict(set)

    @contextmanager
    def listen(self, *topics: str) -> Iterator[Wakeup]:
        wakeup = Wakeup()
        for topic in topics:
            self._bells[topic].add(wakeup)
        try:
            yield wakeup
        finally:
            for topic in topics:
                self._bells[topic].discard(wakeup)

    def notify(self, topic: str) -> None:
        for wakeup in self._bells.get(topic, ()):
            wakeup.notify()

    def ring_all(self) -> None:
        for topic in self._bells:
            self.notify(topic)
