"""Bringing a store up to this release's schema."""

import secrets
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from broker.store import sql, tables


class SchemaTooNew(Exception):
    """A later release has migrated the store."""


def _config(db: sa.Connection) -> Config:
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    return config


def revision(db: sa.Connection) -> str | None:
    """The store's revision, or None for an empty one. Raises SchemaTooNew."""
    current = MigrationContext.configure(db).get_current_revision()
    known = {script.revision for script in ScriptDirectory.from_config(_config(db)).walk_revisions()}
    if current is not None and current not in known:
        raise SchemaTooNew(
            f"the store has schema {current}, which is newer than this release; upgrade hpc-broker"
        )
    return current


def migrate(db: sa.Connection) -> str:
    """Upgrade, one worker at a time, and return the store's id."""
    sql.lock(db, "migrate")
    revision(db)
    command.upgrade(_config(db), "head")
    if (existing := store_id(db)) is not None:
        return existing
    fresh = secrets.token_hex(8)
    db.execute(sa.insert(tables.identity).values(store_id=fresh))
    return fresh


def store_id(db: sa.Connection) -> str | None:
    return db.execute(sa.select(tables.identity.c.store_id)).scalar()
