"""Sharing out the work of queries, so that no tenant's queries hold up another's."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from msgspec import Struct

from broker.api.calls import Caller, Sites
from broker.database import sql
from broker.database.engine import Database, StatementLimit
from broker.messages.states import Code, Refusal

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound=Struct)

# How long a query may take in the database, including its wait for a turn.
TIMEOUT = 20
# Once `backlog` queries wait in one line, further ones are refused if the oldest has waited so many seconds.
_BACKLOG_AGE = 2


class QueryTurns:
    """Lets queries wait in a separate line for each tenant and subject.

    At most `each` queries of one line run at once, and `total` of all lines. Both semaphores are first in,
    first out, and no more than `each` queries of a line can wait for `total`. So the lines take turns,
    however long one is.
    """

    def __init__(self, each: int, total: int, backlog: int, timeout: float | None = TIMEOUT) -> None:
        self._backlog, self._timeout = backlog, timeout
        self._total = asyncio.Semaphore(total)
        self._slots: dict[tuple[str, str], asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(each))
        self._arrivals: dict[tuple[str, str], list[float]] = defaultdict(list)

    @asynccontextmanager
    async def turn(self, tenant: str, subject: str) -> AsyncIterator[None]:
        """Raises an `unavailable` Refusal if the line is long and slow, or the work is not done in time."""
        arrivals, now = self._arrivals[tenant, subject], asyncio.get_running_loop().time()
        deadline = None if self._timeout is None else now + self._timeout
        excess = len(arrivals) >= self._backlog
        arrivals.append(now)
        try:
            async with (
                asyncio.timeout_at(arrivals[0] + _BACKLOG_AGE if excess else deadline) as timeout,
                self._slots[tenant, subject],
                self._total,
            ):
                excess = False
                timeout.reschedule(deadline)
                yield
        except TimeoutError:
            if excess:
                cause = f"the tenant has over {self._backlog} queries for {subject} waiting; send fewer"
            else:
                cause = f"the query was not answered within {self._timeout} s; narrow it, or try again"
            raise Refusal(Code.UNAVAILABLE, cause) from None
        finally:
            arrivals.remove(now)


class FairQueries:
    """The only way from a query to the database and the sites."""

    def __init__(self, database: Database, sites: Sites) -> None:
        self._database, self._sites = database, sites
        # Together these stay below the database's QUERY_CONNECTIONS.
        self._lookups = QueryTurns(each=3, total=4, backlog=10_000)
        self._scans = QueryTurns(each=1, total=3, backlog=100)
        # A site answers many queries with one command, and has a timeout of its own.
        self._site_calls = QueryTurns(each=512, total=10_000, backlog=512, timeout=None)

    async def look_up(
        self,
        caller: Caller,
        function: Callable[Concatenate[sa.Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Read a few rows by their keys."""
        async with self._lookups.turn(caller.tenant, "jobs"):
            return await self._read(function, *args, **kwargs)

    async def scan(
        self,
        caller: Caller,
        kind: str,
        function: Callable[Concatenate[sa.Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Read what may be many rows. Each kind of request has its own line."""
        async with self._scans.turn(caller.tenant, f"`{kind}`"):
            return await self._read(function, *args, **kwargs)

    async def wake(self, *topics: str) -> None:
        await self._database.write(sql.wake, *topics)

    async def ask(self, caller: Caller, site: str, message: Struct, reply_type: type[S]) -> S:
        async with self._site_calls.turn(caller.tenant, site):
            return await self._sites.ask(site, caller.tenant, message, reply_type)

    async def _read(
        self, function: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        try:
            return await self._database.query(function, *args, **kwargs)
        except StatementLimit:
            cause = "the query is over a limit that the database sets; narrow it"
            raise Refusal(Code.UNAVAILABLE, cause) from None
