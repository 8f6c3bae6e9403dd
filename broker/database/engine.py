"""Running database functions on SQLite or PostgreSQL, each call as one transaction."""

import asyncio
import copy
import fcntl
import os
import secrets
import sqlite3
import ssl
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakSet

import asyncpg
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from broker.database import sql
from broker.database.postgres_url import PostgresUrl, Server
from broker.database.wakeups import BACKSTOP, Wakeups

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[[sa.Connection], T]

_CHANNEL = "hpc_broker"
_CONNECT_TIMEOUT = 10
_STATEMENT_TIMEOUT = 30
# With several servers, a dead one must leave time to reach the next before the leases run out.
_FAILOVER_TIMEOUT = 3
QUERY_CONNECTIONS = 8
# asyncpg raises InternalClientError if the server has ended a connection between two statements.
_DRIVER_ERRORS = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
# A prepared statement is missing, or its name is taken: the session is being shared with other clients.
_POOLER_STATES = ("26000", "42P05")
# The SQLSTATEs of `statement_timeout` and of `temp_file_limit`.
_LIMIT_STATES = ("57014", "53400")
_UNVERIFIED = (
    "A server on another machine must prove who it is: add ?sslrootcert=FILE to the URL for a private "
    "authority, or ?sslmode=disable to do without TLS"
)


class DatabaseUnavailable(Exception):
    """The database is away, full or locked. A commit that was under way may or may not have happened."""


class StatementLimit(DatabaseUnavailable):
    """The server ended one statement, which was over a limit that its administrator has set."""


class Database(ABC):
    def __init__(self, address: str) -> None:
        self.address = address
        self.wakeups = Wakeups()

    async def read(
        self, function: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self._outages():
            return await self._read(lambda db: function(db, *args, **kwargs))

    async def query(
        self, function: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Read for a user, on connections that the broker's own work never needs. Cancelling stops it."""
        with self._outages():
            return await self._query(lambda db: function(db, *args, **kwargs))

    async def write(
        self, function: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        topics: set[str] = set()

        def work(db: sa.Connection) -> T:
            db.info["topics"] = topics
            result = function(db, *args, **kwargs)
            self._notify(db, topics)
            return result

        with self._outages():
            result = await self._write(work)
        for topic in sorted(topics):
            self.wakeups.notify(topic)
        return result

    def for_leases(self) -> "Database":
        """The same database, for calls that must not queue behind those of all the sites."""
        return self

    async def ping(self) -> None:
        await self.read(lambda db: db.execute(sa.select(1)).all())

    @contextmanager
    def _outages(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError, *_DRIVER_ERRORS) as error:
            cause = getattr(error, "orig", error)
            # Bad data or a bad statement would fail again after any wait. 42501 is a missing privilege.
            state = getattr(cause, "sqlstate", None) or ""
            if state in _POOLER_STATES:
                raise DatabaseUnavailable(f"{self.address}: a pooler must be in session mode") from None
            our_bug = state[:2] in ("22", "23", "42", "54") and state != "42501"
            if our_bug or isinstance(error, sa.exc.IntegrityError | sa.exc.DataError):
                raise
            kind = StatementLimit if state in _LIMIT_STATES else DatabaseUnavailable
            raise kind(f"{self.address}: {str(cause) or type(cause).__name__}") from None

    @abstractmethod
    async def _read(self, work: Work[T]) -> T: ...

    @abstractmethod
    async def _query(self, work: Work[T]) -> T: ...

    @abstractmethod
    async def _write(self, work: Work[T]) -> T: ...

    @abstractmethod
    def _notify(self, db: sa.Connection, topics: set[str]) -> None: ...

    @abstractmethod
    async def listen(self) -> None:
        """Pass on other workers' wake-ups, until cancelled or DatabaseUnavailable."""

    @abstractmethod
    def alone(self) -> bool:
        """Join the database's workers, and tell whether it is certain that no other is alive."""

    @abstractmethod
    async def close(self) -> None: ...


class Sqlite(Database):
    """Each transaction runs whole in a thread. An async driver would switch threads for every statement."""

    def __init__(self, url: sa.URL) -> None:
        super().__init__(url.set(query={}).render_as_string())
        self.path = os.path.expanduser(url.database or "")
        # A write empties the page cache of every other connection, so all writes use the same connection.
        self._for_reads, self._for_writes = (
            sa.create_engine(
                "sqlite://", creator=self._connect, poolclass=sa.QueuePool, pool_size=0, hide_parameters=True
            )
            for _ in range(2)
        )
        self._writer = ThreadPoolExecutor(1, "database-write")
        self._readers = ThreadPoolExecutor(3, "database-read")
        self._queries = ThreadPoolExecutor(QUERY_CONNECTIONS, "database-query")
        self._leases = ThreadPoolExecutor(1, "database-leases")
        self._writing, self._next_to_write = threading.Lock(), threading.Lock()
        self._lock: int | None = None

    def for_leases(self) -> Database:
        view = copy.copy(self)
        view._writer = view._readers = self._leases
        return view

    def _connect(self) -> sqlite3.Connection:
        if not os.path.exists(self.path):
            # Requests hold secrets. SQLite gives its side files the mode of the main one.
            os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
        db = sqlite3.connect(
            self.path,
            timeout=_CONNECT_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        return db

    def _transaction(self, work: Work[T], *, writes: bool = False) -> T:
        with (self._for_writes if writes else self._for_reads).begin() as db:
            db.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            return work(db)

    async def _read(self, work: Work[T]) -> T:
        return await asyncio.wrap_future(self._readers.submit(self._transaction, work))

    async def _query(self, work: Work[T]) -> T:
        abandoned = threading.Event()

        def interruptible(db: sa.Connection) -> T:
            driver: Any = db.connection.driver_connection
            driver.set_progress_handler(abandoned.is_set, 1_000_000)
            try:
                return work(db)
            finally:
                driver.set_progress_handler(None, 0)

        try:
            return await asyncio.wrap_future(self._queries.submit(self._transaction, interruptible))
        finally:
            abandoned.set()

    async def _write(self, work: Work[T]) -> T:
        return await asyncio.wrap_future(self._writer.submit(self._write_in_turn, work))

    def _write_in_turn(self, work: Work[T]) -> T:
        """Make the thread for leases and the thread for all other writes take turns.

        SQLite's own lock is not fair, so a long queue of writes could keep leases from being renewed.
        """
        with self._next_to_write:
            self._writing.acquire()
        try:
            return self._transaction(work, writes=True)
        finally:
            self._writing.release()

    def _notify(self, db: sa.Connection, topics: set[str]) -> None:
        """SQLite is for one worker. A second one is safe, but has to find new work by polling."""

    async def listen(self) -> None:
        await asyncio.Future()

    def alone(self) -> bool:
        self._lock = os.open(f"{self.path}.lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        else:
            return True
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_SH)

    async def close(self) -> None:
        for pool in (self._writer, self._readers, self._queries, self._leases):
            await asyncio.to_thread(pool.shutdown)
        self._for_reads.dispose()
        self._for_writes.dispose()
        if self._lock is not None:
            os.close(self._lock)


class _ReadOnly(ConnectionError):
    pass


async def _check_writable(connection: Any, timeout: float) -> None:
    """The server is asked, because what a pooler reports at start-up may be from before a failover."""
    if await connection.fetchval("SHOW transaction_read_only", timeout=timeout) == "on":
        raise _ReadOnly("the server is read-only; it may be a standby")


def _replace_if_closed(_connection: object, record: Any, _proxy: object) -> None:
    """After a failover, each pooled connection would otherwise fail one piece of work."""
    if record.driver_connection.is_closed():
        raise sa.exc.DisconnectionError


class Postgres(Database):
    def __init__(self, url: PostgresUrl) -> None:
        super().__init__(url.address)
        self.url = url
        self._engine = self._new_pool(pool_size=6, max_overflow=4)
        self._queries = self._new_pool(
            pool_size=QUERY_CONNECTIONS, max_overflow=0, isolation_level="AUTOCOMMIT"
        )
        self._autocommit = self._engine.execution_options(isolation_level="AUTOCOMMIT")
        self._primary: Server | None = None
        self._sender = secrets.token_hex(4)
        self._connections: WeakSet[Any] = WeakSet()

    def _new_pool(self, **options: Any) -> AsyncEngine:
        engine = create_async_engine(
            "postgresql+asyncpg://", async_creator=self._connect, hide_parameters=True, **options
        )
        sa.event.listen(engine.sync_engine, "checkout", _replace_if_closed)
        return engine

    async def _connect(self) -> Any:
        """Connect to whichever server takes writes, starting with the one that last did."""
        servers: list[Server | None] = [*self.url.servers] or [None]
        failures = []
        for server in sorted(servers, key=lambda server: server != self._primary):
            try:
                connection = await self._connect_to(server)
            except (OSError, ValueError, *_DRIVER_ERRORS) as error:  # A bad option is a ValueError.
                where = f"{server.host}:{server.port or 5432}: " if server and servers[1:] else ""
                failures.append(where + self._explain(error))
            else:
                self._primary = server
                self._connections.add(connection)
                return connection
        raise ConnectionError("; ".join(failures))

    async def _connect_to(self, server: Server | None) -> Any:
        default = _FAILOVER_TIMEOUT if self.url.servers[1:] else _CONNECT_TIMEOUT
        timeout = max(self.url.connect_timeout or 0, 0) or default
        connection = await asyncpg.connect(
            **self.url.arguments(server),
            timeout=timeout,
            command_timeout=_STATEMENT_TIMEOUT,
            server_settings={"application_name": sql.APPLICATION},
        )
        try:
            # PgBouncer would refuse this as a start-up parameter.
            setting = f"SET idle_in_transaction_session_timeout = '{sql.ABANDONED_AFTER}'"
            await connection.execute(setting, timeout=timeout)
            await _check_writable(connection, timeout)
        except BaseException:
            connection.terminate()
            raise
        return connection

    def _explain(self, error: Exception) -> str:
        unproven = isinstance(error, ssl.SSLCertVerificationError) or "rejected SSL" in str(error)
        if unproven and self.url.verified_by_default:
            return f"{error}. {_UNVERIFIED}"
        return str(error) or "no answer in time"

    async def _read(self, work: Work[T]) -> T:
        async with self._autocommit.connect() as db:
            return await db.run_sync(work)

    async def _query(self, work: Work[T]) -> T:
        async with self._queries.connect() as db:
            return await db.run_sync(work)

    async def _write(self, work: Work[T]) -> T:
        async with self._engine.begin() as db:
            return await db.run_sync(work)

    def _notify(self, db: sa.Connection, topics: set[str]) -> None:
        if topics:
            payload = "\n".join([self._sender, *topics])
            # A payload holds at most 8000 bytes. If the topics might not fit, only the sender's id is sent,
            # and the other workers then wake every service.
            db.execute(
                sa.select(sa.func.pg_notify(_CHANNEL, payload if len(payload) < 4000 else self._sender))
            )

    def _heard(self, _connection: object, _pid: int, _channel: str, payload: str) -> None:
        sender, *topics = payload.split("\n")
        if sender == self._sender:
            return
        if not topics:
            self.wakeups.notify_all()
        for topic in topics:
            self.wakeups.notify(topic)

    async def listen(self) -> None:
        with self._outages():
            connection = await self._connect()
            try:
                await connection.add_listener(_CHANNEL, self._heard)
                self.wakeups.notify_all()  # Wake-ups may have been missed while nobody listened.
                while True:
                    await asyncio.sleep(BACKSTOP / 2)
                    await _check_writable(connection, _CONNECT_TIMEOUT)
            except (TimeoutError, _ReadOnly):
                # The other connections lead to the same server, and are of no more use than this one.
                for other in list(self._connections):
                    other.terminate()
                raise
            finally:
                connection.terminate()

    def alone(self) -> bool:
        return False

    async def close(self) -> None:
        await self._engine.dispose()
        await self._queries.dispose()


def open_database(url: str) -> Database:
    """Connects on first use."""
    return Sqlite(sa.make_url(url)) if url.startswith("sqlite:") else Postgres(PostgresUrl(url))
