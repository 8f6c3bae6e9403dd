"""Reading events in the order of their ids without passing over one.

PostgreSQL hands out an id before its transaction commits, so a lower id can appear after a higher one. An
INSERT locks the table before it takes its ids. So once the transactions that held that lock at some moment
have ended, no id can still appear below the highest one that was visible before that moment.
"""

import sqlalchemy as sa

from broker.database import outbox, sql
from broker.database.tables import events

_WRITERS = sa.text("""
    SELECT virtualtransaction FROM pg_locks
    WHERE relation = CAST('events' AS regclass) AND mode = 'RowExclusiveLock' AND granted
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
""")


def highest(db: sa.Connection) -> tuple[int, set[str]]:
    """The highest id, and the transactions that must end before the events up to it are complete."""
    found = db.execute(sa.select(sa.func.max(events.c.id))).scalar() or 0
    return found, writers(db)


def writers(db: sa.Connection) -> set[str]:
    """SQLite has one writer at a time, so its ids are committed in order."""
    return set(db.execute(_WRITERS).scalars()) if sql.on_postgres(db) else set()


def between(
    db: sa.Connection, tenant: str | None, after: int, upto: int, limit: int
) -> list[tuple[int, str, bytes]]:
    """The id, tenant and body of the first events in the range, of one tenant or of all."""
    query = sa.select(events.c.id, events.c.tenant, *outbox.BODY).order_by(events.c.id).limit(limit)
    query = query.where(events.c.id > after, events.c.id <= upto)
    rows = db.execute(query.where(events.c.tenant == tenant) if tenant else query).all()
    return [(row.id, row.tenant, body) for row, body in zip(rows, outbox.bodies(db, rows), strict=True)]
