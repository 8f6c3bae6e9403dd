"""Counting each lease's writes, to notice a database that has been restored from a backup.

The count is called the lease's serial. Workers and spools keep copies of it, so a database whose serial is
below a copy has lost writes. consumers/replay.py holds no lease, but has a serial too, so that it notices a
restore that happens while it compares the database with the journal.
"""

from collections.abc import Mapping

import sqlalchemy as sa
from msgspec import Struct

from broker.database import sql
from broker.database.tables import serials

# The latest serial that this worker has written under each lease. It outlives the leases' services.
Written = dict[str, int]


class WentBack(Exception):
    """The database lacks something that it had committed."""


class Serial(Struct):
    value: int
    spooled: int
    spooled_at: float | None


def begin(db: sa.Connection, name: str, written: int) -> Serial:
    """Return the serial that a new holder of the lease starts from. Raises WentBack."""
    db.execute(sql.insert(db, serials).values(name=name, value=0, spooled=0).on_conflict_do_nothing())
    check(db, {name: written})
    return Serial(*db.execute(sa.select(serials).where(serials.c.name == name)).one()[1:])


_ALL = sa.select(serials.c.name, serials.c.value)


def check(db: sa.Connection, written: Mapping[str, int]) -> None:
    """Raises WentBack."""
    stored = dict(db.execute(_ALL).all())
    for name, value in written.items():
        if stored.get(name, 0) < value:
            raise WentBack(f"it lacks what this worker has written for {name}")


_ADVANCE = (
    sa.update(serials)
    .where(serials.c.name == sa.bindparam("lease"), serials.c.value >= sa.bindparam("written"))
    .values(value=serials.c.value + 1)
    .returning(serials.c.value)
)
_ADVANCE_SPOOLED = _ADVANCE.values(spooled=serials.c.value + 1, spooled_at=sa.bindparam("now"))


def advance(db: sa.Connection, name: str, written: int, spooled_at: float | None = None) -> int:
    """Count a write. With `spooled_at`, the site's spool may be told the new serial. Raises WentBack."""
    values = {"lease": name, "written": written}
    if spooled_at is None:
        value = db.execute(_ADVANCE, values).scalar()
    else:
        value = db.execute(_ADVANCE_SPOOLED, values | {"now": spooled_at}).scalar()
    if value is None:
        raise WentBack(f"it lacks what this worker has written for {name}")
    return int(value)


def raise_to(db: sa.Connection, least: int, name: str | None = None) -> None:
    """Raise serials above the copies in workers and spools, so that one restore is not noticed twice."""
    behind = sa.update(serials).where(serials.c.value < least).values(value=least)
    db.execute(behind.where(serials.c.name == name) if name else behind)


def oldest_spooled(db: sa.Connection) -> float | None:
    return db.execute(sa.select(sa.func.min(serials.c.spooled_at))).scalar()
