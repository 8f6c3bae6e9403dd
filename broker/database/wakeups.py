"""Telling a service that the database has something for it."""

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
RESTRICTIONS = "restrictions"

# A notification can be lost, so waits end after this long regardless.
BACKSTOP = 10.0


def site(name: str) -> str:
    return f"site:{name}"


class Wakeup:
    """Notifications that come while the service is busy are remembered, and count as one."""

    def __init__(self) -> None:
        self._notified = asyncio.Event()

    def notify(self) -> None:
        self._notified.set()

    async def wait(self, timeout: float | None = BACKSTOP) -> bool:
        """Returns False if the time ran out."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._notified.wait()
        notified = self._notified.is_set()
        self._notified.clear()
        return notified


class Wakeups:
    def __init__(self) -> None:
        self._listeners: defaultdict[str, list[Wakeup]] = defaultdict(list)

    @contextmanager
    def listen(self, *topics: str) -> Iterator[Wakeup]:
        wakeup = Wakeup()
        for topic in topics:
            self._listeners[topic].append(wakeup)
        try:
            yield wakeup
        finally:
            for topic in topics:
                self._listeners[topic].remove(wakeup)

    def notify(self, topic: str) -> None:
        for wakeup in self._listeners.get(topic, ()):
            wakeup.notify()

    def notify_all(self) -> None:
        for topic in self._listeners:
            self.notify(topic)
