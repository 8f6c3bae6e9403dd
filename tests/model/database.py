"""Real SQLite, in memory and without threads, so that a seed alone decides the order of transactions."""

import functools
import sqlite3
import time
from types import SimpleNamespace

import msgspec
import sqlalchemy as sa

from broker.database import jobs, replay, restores, schema, tables
from broker.database.engine import Database
from broker.database.wakeups import Wakeups
from broker.jobs.model import PLANNER
from broker.messages.events import JobState, TaskState

_ID = "0123456789abcdef"
_UNIX_EPOCH = 2440587.5  # as a Julian day


@functools.cache
def _sqlite():
    """One engine serves all scenarios, because compiling the statements takes longer than running them."""
    connection, empty = sqlite3.connect(":memory:", isolation_level=None), sqlite3.connect(":memory:")
    connection.create_function("julianday", 1, lambda _: _UNIX_EPOCH + time.time() / 86400)
    engine = sa.create_engine("sqlite://", creator=lambda: connection, poolclass=sa.StaticPool)
    with engine.begin() as db:
        db.exec_driver_sql("BEGIN")
        db.info["topics"] = set()
        # `migrate` would draw a random id, and only in the first scenario of a process.
        schema.upgrade(db)
        db.execute(sa.insert(tables.identity).values(store_id=_ID))
    connection.backup(empty)
    return SimpleNamespace(connection=connection, empty=empty, engine=engine)


class Server:
    """An empty database. It passes the body of each event to `announce` as soon as that is committed."""

    def __init__(self, announce):
        self._sqlite, self._announce, self._last_event = _sqlite(), announce, 0
        self._sqlite.empty.backup(self._sqlite.connection)
        self.id, self.wakeups = _ID, Wakeups()
        self._journal, self._backup, self.publishing = [], None, True

    def allocations(self, job_id):
        rows = self._sqlite.connection.execute("SELECT id, data FROM jobs WHERE job_id = ?", [job_id])
        return [allocation for row in rows for allocation in jobs.decode(*row).allocations]

    def back_up(self):
        self._backup = sqlite3.connect(":memory:")
        self._sqlite.connection.backup(self._backup)

    def restore(self):
        (self._backup or self._sqlite.empty).backup(self._sqlite.connection)
        self.catch_up()

    def catch_up(self):
        """Replay the journal, as a starting worker does, and as the relay does once a restore is noticed."""

        def work(db):
            replay.apply(db, self._journal, lambda tenant, cluster: cluster or PLANNER)
            replay.finish(db, restores.state(db), (len(self._journal), ""), unbroken=True)
            self._last_event = db.exec_driver_sql("SELECT max(id) FROM events").scalar() or 0

        self.transaction(work)

    def transaction(self, work):
        with self._sqlite.engine.begin() as db:
            self._sqlite.connection.execute("BEGIN")
            result = work(db)
        if not self.publishing:
            return result
        query = "SELECT id, key, request, body FROM events WHERE id > ? ORDER BY id"
        for id, key, request, body in self._sqlite.connection.execute(query, [self._last_event]).fetchall():
            self._last_event = id
            if b'"seq"' in body:
                event = msgspec.json.decode(body, type=JobState | TaskState)
                self._journal.append(replay.Announced(key, request, event))
            self._announce(body)
        return result


class Connection(Database):
    """One process's way to the server. `travel` is awaited before and after a transaction, and may raise."""

    def __init__(self, server, travel):
        super().__init__("model")
        self._server, self._travel, self.wakeups = server, travel, server.wakeups

    async def _write(self, work):
        await self._travel()
        result = self._server.transaction(work)
        await self._travel()
        return result

    _read = _query = _write

    def _notify(self, db, topics):
        """All connections share one `Wakeups`."""

    async def listen(self):
        raise NotImplementedError

    def alone(self):
        return False

    async def close(self):
        pass
