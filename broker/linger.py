"""Letting work gather between the rounds of a busy service.

A round, such as a commit or a call to the login node, costs as much as dozens of the items in it. A service
that starts its next round at once spends most of its time on that overhead when items arrive in a steady
stream. One that has little to do never waits.
"""

import asyncio
import math
import time

# A service is busy once it has handled so many items in about so many seconds.
_BUSY_ITEMS, _RECENT = 30, 0.5
# The periods, in seconds, for rounds that use the database and for those that use the login node.
DATABASE, LOGIN_NODE = 0.04, 0.15


class Linger:
    def __init__(self, period: float = DATABASE) -> None:
        """A busy service starts at most one round in each `period`."""
        self._period = period
        self._items = 0.0
        self._began = time.monotonic()

    async def after(self, items: int) -> None:
        """Call this after each round, with the number of items that it handled."""
        passed = time.monotonic() - self._began
        self._items = self._items * math.exp(-passed / _RECENT) + items
        if self._items >= _BUSY_ITEMS and passed < self._period:
            await asyncio.sleep(self._period - passed)
        self._began = time.monotonic()
