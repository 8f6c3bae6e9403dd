"""Which clusters are drained, and which tenants are paused."""

from typing import Literal

import msgspec
import sqlalchemy as sa

from broker.database import sql, wakeups
from broker.database.tables import restrictions
from broker.jobs.restrictions import Restrictions
from broker.messages.operations import Restriction

Kind = Literal["cluster", "tenant"]

_ALL = sa.select(restrictions)


def read(db: sa.Connection) -> Restrictions:
    found = Restrictions()
    for kind, name, data in db.execute(_ALL):
        group = found.drains if kind == "cluster" else found.pauses
        group[name] = msgspec.msgpack.decode(data, type=Restriction)
    return found


def put(db: sa.Connection, kind: Kind, name: str, restriction: Restriction | None) -> None:
    """Set a restriction, or lift it with None."""
    if restriction:
        sql.upsert(
            db, restrictions, [{"kind": kind, "name": name, "data": msgspec.msgpack.encode(restriction)}]
        )
    else:
        db.execute(sa.delete(restrictions).where(restrictions.c.kind == kind, restrictions.c.name == name))
    sql.wake(db, wakeups.RESTRICTIONS, wakeups.HEALTH)
