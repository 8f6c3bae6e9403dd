"""Bringing a database up to this release's schema."""

import secrets
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from broker.database import sql, tables


class Unusable(Exception):
    """A later release has migrated the database, or it has moved."""


def _config(db: sa.Connection) -> Config:
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    return config


def revision(db: sa.Connection) -> str | None:
    """The database's revision, or None for an empty one. Raises Unusable."""
    current = MigrationContext.configure(db).get_current_revision()
    known = {script.revision for script in ScriptDirectory.from_config(_config(db)).walk_revisions()}
    if current is not None and current not in known:
        raise Unusable(
            f"the database has schema {current}, which is newer than this release; upgrade hpc-broker"
        )
    return current


def upgrade(db: sa.Connection) -> None:
    """Run the migrations. A lock lets only one worker do so at a time."""
    # Running workers free the locks of one that was cut off, but this may be the only worker left.
    sql.end_abandoned_transactions(db)
    sql.lock(db, "migrate")
    revision(db)
    command.upgrade(_config(db), "head")


def migrate(db: sa.Connection) -> str:
    """Upgrade, and return the database's id."""
    upgrade(db)
    if (existing := database_id(db)) is not None:
        return existing
    fresh = secrets.token_hex(8)
    db.execute(sa.insert(tables.identity).values(store_id=fresh))
    return fresh


def database_id(db: sa.Connection) -> str | None:
    """Raises Unusable if the database has moved."""
    row = db.execute(sa.select(tables.identity)).first()
    if row and row.move_finished:
        raise Unusable(f"the database has been copied to {row.moved_to}; set `database_url` to that")
    if row and row.moved_to:
        raise Unusable(f"`hpc-broker store copy` to {row.moved_to} was interrupted; run it again")
    return row.store_id if row else None


def rehearse(db: sa.Connection) -> tuple[str | None, str]:
    """Try what a starting worker would need, and undo it. Returns the database's id and version."""
    version = ".".join(map(str, db.dialect.server_version_info or ()))
    empty = revision(db) is None
    with db.begin_nested() as attempt:
        if empty:
            upgrade(db)
        db.execute(sa.delete(tables.workers).where(sa.false()))
        found = database_id(db)
        attempt.rollback()
    return found, f"{'PostgreSQL' if sql.on_postgres(db) else 'SQLite'} {version}"
