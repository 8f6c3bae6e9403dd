"""Moving a SQLite database into PostgreSQL, so that at no moment can workers use both."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from broker.database import schema, sql, tables
from broker.database.engine import Database, Sqlite
from broker.database.tables import identity

_BATCH_ROWS = 2000
_BATCH_BYTES = 8 * 1024**2
# These tables are not copied row by row. The identity is set separately, and the workers have stopped.
_LEFT_BEHIND = (identity, tables.workers)


class CannotCopy(Exception):
    """The message says why, and what to do."""


async def copy(source: Sqlite, target: Database) -> dict[str, int]:
    """Returns the number of rows in each table. After an interruption, calling it again finishes the move.

    Before the target commits, the SQLite file is marked as moved, so that no worker will use it. After the
    commit it is marked as finished, so that it cannot be copied again.
    """
    with _exclusively(source.path) as old:
        with _transaction(old):
            schema.upgrade(old)
            database_id, moved_to, finished = old.execute(sa.select(identity)).one()
        if finished:
            raise CannotCopy(f"this database has been copied to {moved_to} already, and is out of date")
        if moved_to not in (None, target.address):
            raise CannotCopy(f"a copy to {moved_to} was interrupted; run that one again")
        counts = await target.write(_fill, old, database_id, target.address, moved_to is not None)
        with _transaction(old):
            old.execute(sa.update(identity).values(move_finished=True))
    return counts


@contextmanager
def _exclusively(path: str) -> Iterator[sa.Connection]:
    """In WAL mode every open connection holds a lock, so this fails even beside an idle or paused worker."""
    if not os.path.isfile(path):
        raise CannotCopy(f"there is no database at {path}")
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=path),
        connect_args={"timeout": 1, "isolation_level": None},
        poolclass=sa.NullPool,
        hide_parameters=True,
    )
    with engine.connect() as db:
        try:
            db.exec_driver_sql("PRAGMA locking_mode = EXCLUSIVE")
            db.exec_driver_sql("BEGIN EXCLUSIVE")
            db.commit()
        except sa.exc.DatabaseError as error:
            if "locked" in str(error.orig):
                raise CannotCopy(f"{path} is in use; stop its worker first, and the jobs run on") from None
            raise CannotCopy(f"{path}: {error.orig}") from None
        yield db


@contextmanager
def _transaction(db: sa.Connection) -> Iterator[None]:
    db.rollback()
    with db.begin():
        db.exec_driver_sql("BEGIN")
        yield


def _fill(
    db: sa.Connection, old: sa.Connection, database_id: str, address: str, resumed: bool
) -> dict[str, int]:
    copied = [table for table in tables.metadata.sorted_tables if table not in _LEFT_BEHIND]
    # This holds the migration lock to the end, so a worker that starts meanwhile waits for the whole copy.
    if schema.migrate(db) != database_id or not resumed:
        _check_unused(db, address)
        for table in copied:
            db.execute(sa.delete(table))
            for rows in _batches(old, table):
                db.execute(sa.insert(table), rows)
            _continue_ids(db, old, table)
            db.exec_driver_sql(f"ANALYZE {table.name}")
        db.execute(sa.update(identity).values(store_id=database_id))
        with _transaction(old):
            old.execute(sa.update(identity).values(moved_to=address))
    return {table.name: _count(db, table) for table in copied}


def _count(db: sa.Connection, source: sa.Table, *conditions: sa.ColumnElement[bool]) -> int:
    return db.execute(sa.select(sa.func.count()).select_from(source).where(*conditions)).scalar_one()


def _check_unused(db: sa.Connection, address: str) -> None:
    if _count(db, tables.jobs):
        raise CannotCopy(f"{address} holds jobs already; copy into an empty database")
    if _count(db, tables.workers, tables.workers.c.expires > sql.now(db)):
        raise CannotCopy(f"a worker is using {address}; copy into an empty database")


def _batches(old: sa.Connection, table: sa.Table) -> Iterator[list[dict[str, Any]]]:
    rows: list[dict[str, Any]] = []
    size = 0
    for row in old.execute(sa.select(table)).mappings():
        rows.append(dict(row))
        size += sum(len(value) for value in row.values() if isinstance(value, bytes))
        if len(rows) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _continue_ids(db: sa.Connection, old: sa.Connection, table: sa.Table) -> None:
    """Make the new database's ids continue after the highest that the old one ever issued.

    Not even a deleted row's id may be reused, because spools remember signals by their request's id, and
    clients hold cursors.
    """
    if (column := table.autoincrement_column) is None:
        return
    issued = old.exec_driver_sql("SELECT seq FROM sqlite_sequence WHERE name = ?", (table.name,)).scalar()
    if last := issued or old.execute(sa.select(sa.func.max(column))).scalar():
        sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
        db.execute(sa.select(sa.func.setval(sequence, sa.cast(last, sa.BigInteger))))
