"""The few places where SQLite and PostgreSQL differ, and what statements share."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar

import sqlalchemy as sa
from more_itertools import chunked
from sqlalchemy.dialects import postgresql, sqlite

T = TypeVar("T")

# Both drivers limit the number of parameters in a statement.
_CHUNK = 5000
# With SQLite, one statement writes many rows, because after each statement the thread must wait for the GIL.
# The number is kept small, since each number of rows is a different statement in a cache of limited size.
_ROWS_PER_STATEMENT = 50
# SQLite normally copies the pages that such a statement changes to a temporary file, so that it can undo that
# statement alone. This clause saves the copy, which we never need: any error rolls the whole transaction
# back.
_NO_UNDO = "OR FAIL"

APPLICATION = "hpc-broker"
# A worker that is paused or dead must not keep the locks that its successor needs.
ABANDONED_AFTER = "8s"
_END_ABANDONED = sa.text(f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND application_name = '{APPLICATION}'
    AND xact_start IS NOT NULL AND wait_event_type = 'Client'
    AND state_change < clock_timestamp() - interval '{ABANDONED_AFTER}'
""")


def on_postgres(db: sa.Connection) -> bool:
    return db.dialect.name == "postgresql"


def insert(db: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that can say ON CONFLICT."""
    return postgresql.insert(table) if on_postgres(db) else sqlite.insert(table)


def execute_many(db: sa.Connection, statement: sa.Insert | sa.Update, rows: Sequence[dict[str, Any]]) -> None:
    """Run a constant statement for each row. Rows have two or more values, of types that the drivers know.

    SQLAlchemy would convert each value of each row, which takes longer than the database does.
    """
    if not rows:
        return
    if isinstance(statement, sa.Insert) and not on_postgres(db):
        _insert_on_sqlite(db, statement, rows)
    else:
        text, values = _compiled(statement, db.dialect, tuple(rows[0]))
        db.exec_driver_sql(text, [*map(values, rows)])


def update_by_id(db: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
    """Set the columns that the rows name. Each has a different id, under the name `pk`."""
    if on_postgres(db) or not rows:
        execute_many(db, _update_by_id(table), rows)
        return
    names = [name for name in rows[0] if name != "pk"]
    values = itemgetter("pk", *names)
    columns = ", ".join(f"{name} = new.column{number}" for number, name in enumerate(names, 2))
    one = f"({', '.join('?' * len(rows[0]))})"
    for some in chunked(rows, _ROWS_PER_STATEMENT):
        new = f"(VALUES {', '.join([one] * len(some))}) AS new"
        text = f"UPDATE {_NO_UNDO} {table.name} SET {columns} FROM {new} WHERE {table.name}.id = new.column1"
        db.exec_driver_sql(text, tuple(chain.from_iterable(map(values, some))))


@cache
def _update_by_id(table: sa.Table) -> sa.Update:
    return sa.update(table).where(table.c.id == sa.bindparam("pk"))


def insert_returning(
    db: sa.Connection, statement: sa.Insert, rows: Sequence[dict[str, Any]]
) -> Sequence[sa.Row[*tuple[Any, ...]]]:
    """Like `execute_many`, for a statement that returns rows."""
    return db.execute(statement, rows).all() if on_postgres(db) else _insert_on_sqlite(db, statement, rows)


def _insert_on_sqlite(
    db: sa.Connection, statement: sa.Insert, rows: Sequence[dict[str, Any]]
) -> list[sa.Row[*tuple[Any, ...]]]:
    text, values = _compiled(statement, db.dialect, tuple(rows[0]))
    text = text.replace("INSERT", f"INSERT {_NO_UNDO}", 1)
    one = f"({', '.join('?' * len(values(rows[0])))})"
    returned: list[sa.Row[*tuple[Any, ...]]] = []
    for some in chunked(rows, _ROWS_PER_STATEMENT):
        widened = text.replace(one, ", ".join([one] * len(some)), 1)
        result = db.exec_driver_sql(widened, tuple(chain.from_iterable(map(values, some))))
        if result.returns_rows:
            returned += result
    return returned


@lru_cache(64)
def _compiled(
    statement: sa.Insert | sa.Update, dialect: sa.Dialect, names: tuple[str, ...]
) -> tuple[str, Callable[[dict[str, Any]], tuple[Any, ...]]]:
    compiled = statement.inline().compile(dialect=dialect, column_keys=names)
    return compiled.string, itemgetter(*compiled.positiontup or ())


def upsert(db: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
    for some in chunks(rows):  # With PostgreSQL, a statement's rows are prepared on the event loop.
        execute_many(db, _upsert(table, on_postgres(db)), some)


@cache
def _upsert(table: sa.Table, postgres: bool) -> sa.Insert:
    statement = postgresql.insert(table) if postgres else sqlite.insert(table)
    rest = {column.name: statement.excluded[column.name] for column in table.c if not column.primary_key}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=rest)


def now(db: sa.Connection) -> float:
    """The database's clock, the only one that workers share."""
    clock = (
        "extract(epoch from clock_timestamp())"
        if on_postgres(db)
        else "(julianday('now') - 2440587.5) * 86400"
    )
    return float(db.exec_driver_sql(f"SELECT {clock}").scalar_one())


def lock(db: sa.Connection, name: str) -> None:
    """Keep other transactions that take this lock out until the commit. SQLite has one writer anyway."""
    if on_postgres(db):
        db.execute(
            sa.select(sa.func.pg_advisory_xact_lock(sa.cast(zlib.crc32(name.encode()), sa.BigInteger)))
        )


def end_abandoned_transactions(db: sa.Connection) -> None:
    """End the transactions of workers that have frozen while they hold locks.

    PostgreSQL's own timeout covers a client that is silent between statements, but not one that stops in the
    middle of sending one.
    """
    if on_postgres(db):
        db.execute(_END_ABANDONED)


def skip_ids(db: sa.Connection, table: sa.Table, least: int = 0) -> None:
    """Number new rows from the present microsecond, and so past all ids that a restore may have undone.

    If `least` is higher than that, they are numbered from there.
    """
    values = {"table": table.name, "id": max(least, int(now(db) * 1e6))}
    if on_postgres(db):
        sequence = "pg_get_serial_sequence(:table, 'id')"
        db.execute(sa.text(f"SELECT setval({sequence}, greatest(nextval({sequence}), :id))"), values)
    elif not db.execute(
        sa.text("UPDATE sqlite_sequence SET seq = max(seq, :id) WHERE name = :table"), values
    ).rowcount:
        db.execute(sa.text("INSERT INTO sqlite_sequence (name, seq) VALUES (:table, :id)"), values)


def wake(db: sa.Connection, *topics: str) -> None:
    """Notify these topics on every worker, once this transaction has committed."""
    db.info["topics"].update(topics)


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return chunked(items, _CHUNK)
