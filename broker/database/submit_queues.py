"""Which tenants have a queue of their own for submits."""

from collections.abc import Collection

import sqlalchemy as sa

from broker.database import sql
from broker.database.tables import submit_queues


def tenants(db: sa.Connection) -> set[str]:
    return set(db.execute(sa.select(submit_queues.c.tenant)).scalars())


def add(db: sa.Connection, names: Collection[str]) -> None:
    # Every worker inserts in the same order, so that no two deadlock.
    db.execute(
        sql.insert(db, submit_queues).on_conflict_do_nothing(), [{"tenant": one} for one in sorted(names)]
    )
