"""Letting a worker's logins on one cluster share the answer to a query that is the same for them all."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable

from broker.executors.interface import CommandResult

# How many seconds one login waits for another's query. That login may be in trouble of its own.
_WAIT = 10


class SharedListings:
    def __init__(self) -> None:
        self._answers: dict[Hashable, tuple[float, CommandResult]] = {}
        self._in_flight: dict[Hashable, asyncio.Future[None]] = {}

    async def get(
        self, key: Hashable, since: float, ask: Callable[[], Awaitable[CommandResult]]
    ) -> tuple[float, CommandResult]:
        """Return an answer that was asked for after `since`, and the time at which it was asked for."""
        if not self._known(key, since) and (other := self._in_flight.get(key)) and not other.done():
            await asyncio.wait([other], timeout=_WAIT)
        if known := self._known(key, since):
            return known
        mine = self._in_flight[key] = asyncio.get_running_loop().create_future()
        try:
            asked, output = time.time(), await ask()
            if not output.status and not self._known(key, asked):
                self._answers[key] = asked, output
            return asked, output
        finally:
            mine.set_result(None)

    def _known(self, key: Hashable, since: float) -> tuple[float, CommandResult] | None:
        known = self._answers.get(key)
        return known if known and known[0] > since else None


# Sites come and go with their leases, so this belongs to the worker's process.
SHARED = SharedListings()
