"""The latest listing of the scheduler's queue, for services that must see a job before acting on its id.

They ask for a poll rather than make a query, so any number of requests share one, within the budget.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

from msgspec import Struct

from broker import steps
from broker.executors.interface import CommandResult, Executor, RunCommand
from broker.jobs import identity
from broker.jobs.evidence import SchedulerRow
from broker.jobs.model import Allocation
from broker.jobs.polls import Rows
from broker.spool import submit_times
from broker.spool.directory import Spool

# A listing may be acted on for this many seconds. That is too short for a scheduler to lose its state,
# restart and give one of the ids to another job.
MAX_AGE = 10
_MANY_ROWS = 10_000


class Listing(Struct, frozen=True):
    """Both times are on the monotonic clock."""

    asked: float
    answered: float
    queue: Rows

    @property
    def fresh(self) -> bool:
        return time.monotonic() - self.answered <= MAX_AGE

    def shown(self, allocation: Allocation) -> list[SchedulerRow]:
        return identity.shown(allocation, self.queue)


async def make(
    executor: Executor,
    spool: Spool,
    run: RunCommand,
    matcher: identity.RowMatcher,
    known: Sequence[str],
    grace: float,
) -> Listing:
    """Ask the scheduler for its queue, and tell whose each row is."""
    asked, answered = time.monotonic(), 0.0

    async def query(line: str) -> CommandResult:
        nonlocal answered
        output = await run(line)
        answered = answered or time.monotonic()  # Any further query only adds details.
        return output

    rows = await executor.queue(query, spool.prefix, known)
    if len(rows) > _MANY_ROWS:
        await steps.pause()
    matcher.submit_times |= await submit_times.read(spool, matcher.submit_times_wanted(rows))
    queue = await steps.run(matcher.attribute(rows, spool.shells.login_info.now(), grace))
    return Listing(asked, answered, queue)


class Listings:
    def __init__(self, poll_now: Callable[[], None]) -> None:
        self._poll_now = poll_now
        self._latest: Listing | None = None
        self._failure: Exception | None = None
        self._polled = asyncio.Event()

    def ask(self, moment: float) -> None:
        """Have a listing made for a later call of `since`, unless the latest will do."""
        if not self._made_since(moment):
            self._poll_now()

    async def since(self, moment: float) -> Listing:
        """A fresh listing that was asked for after `moment`. Raises what the next poll fails with."""
        while not (listing := self._made_since(moment)):
            polled = self._polled
            self._poll_now()
            await polled.wait()
            if self._failure:
                raise self._failure.with_traceback(None)
        return listing

    def _made_since(self, moment: float) -> Listing | None:
        return self._latest if self._latest and self._latest.asked >= moment and self._latest.fresh else None

    def drop_if_stale(self) -> None:
        """Free the memory of a listing that nobody may act on any more."""
        if self._latest and not self._latest.fresh:
            self._latest = None

    def publish(self, listing: Listing) -> None:
        self._latest, self._failure = listing, None
        self._wake()

    def fail(self, error: Exception) -> None:
        # A scheduler that has been away may come back without its jobs.
        self._latest, self._failure = None, error
        self._wake()

    def _wake(self) -> None:
        self._polled.set()
        self._polled = asyncio.Event()
