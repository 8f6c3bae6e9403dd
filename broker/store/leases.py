"""Which worker holds which site. All times are the database's."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from broker.store import sql, wakeups
from broker.store.tables import leases, workers


class Lease(Struct, frozen=True):
    name: str
    epoch: int


class LeaseLost(Exception):
    """Another worker has taken the lease. Nothing more may be done in its name."""


class Holdings(Struct):
    held: list[Lease]
    surplus: list[str]  # to be given up, so that a newcomer has its share
    others: int  # live workers besides this one


_FENCE = sa.select(leases.c.epoch).where(leases.c.name == sa.bindparam("name")).with_for_update(read=True)


def fence(db: sa.Connection, lease: Lease) -> None:
    """Check the lease, and keep it from changing hands until this transaction ends."""
    if db.execute(_FENCE, {"name": lease.name}).scalar() != lease.epoch:
        raise LeaseLost(lease.name)


def renew(db: sa.Connection, worker: str, groups: Sequence[Sequence[str]], lifetime: float) -> Holdings:
    """Stay alive for `lifetime`, and take free leases up to a fair share of each group."""
    now = sql.now(db)
    digest = hashlib.sha256(repr([sorted(names) for names in groups]).encode()).hexdigest()[:16]
    alive = {row.name: row.sites for row in db.execute(sa.select(workers).where(workers.c.expires > now))}
    sql.upsert(db, workers, [{"name": worker, "expires": now + lifetime, "sites": digest}])
    if worker not in alive:
        alive[worker] = digest
        sql.wake(db, wakeups.LEASES)
    peers = [name for name in alive if name != worker and alive[name] == digest]
    rows = {row.name: row for row in db.execute(sa.select(leases))}
    holdings = Holdings([], [], len(alive) - 1)
    for names in groups:
        holders = {name: rows[name].holder if name in rows else None for name in names}
        loads = Counter(holders.values())
        mine = [name for name in names if holders[name] == worker]
        free = [name for name in names if holders[name] not in alive]
        share = _share(len(mine), len(free), [loads[peer] for peer in peers])
        taken = (_take(db, name, rows.get(name), worker, now) for name in free[: max(0, share - len(mine))])
        holdings.held += [Lease(name, rows[name].epoch) for name in mine] + [
            lease for lease in taken if lease
        ]
        holdings.surplus += mine[share:]
    return holdings


def _share(mine: int, free: int, others: Sequence[int]) -> int:
    """How many leases to hold: the same as everyone, and one of the remainder if nobody goes short for it."""
    least, remainder = divmod(mine + free + sum(others), len(others) + 1)
    wanted_by_others = sum(max(0, least - load) for load in others)
    return least + 1 if remainder and mine + free - wanted_by_others > least else least


def _take(
    db: sa.Connection, name: str, row: sa.Row[*tuple[Any, ...]] | None, worker: str, now: float
) -> Lease | None:
    # Clusters remember the highest epoch, so it follows the clock: a restored backup then still goes forward.
    epoch = max(int(now), row.epoch + 1 if row else 0)
    if row is None:
        insert = sql.insert(db, leases).values(name=name, holder=worker, epoch=epoch)
        won = db.execute(insert.on_conflict_do_nothing().returning(leases.c.name)).first()
    else:
        # A row that is locked is being used or taken just now, and must not hold up this renewal.
        same = sa.select(leases.c.name).where(leases.c.name == name, leases.c.epoch == row.epoch)
        update = sa.update(leases).where(leases.c.name.in_(same.with_for_update(skip_locked=True)))
        won = db.execute(update.values(holder=worker, epoch=epoch).returning(leases.c.name)).first()
    return Lease(name, epoch) if won else None


def release(db: sa.Connection, lease: Lease) -> None:
    db.execute(
        sa.update(leases)
        .where(leases.c.name == lease.name, leases.c.epoch == lease.epoch)
        .values(holder=None)
    )
    sql.wake(db, wakeups.LEASES)


def retire(db: sa.Connection, worker: str | None) -> None:
    """Free all the leases of one worker, or of all."""
    db.execute(sa.delete(workers).where(workers.c.name == worker) if worker else sa.delete(workers))
    sql.wake(db, wakeups.LEASES)


def holders(db: sa.Connection) -> dict[str, str]:
    """The live holder of each lease that has one."""
    alive = sa.select(leases.c.name, leases.c.holder).join(workers, workers.c.name == leases.c.holder)
    return {row.name: row.holder for row in db.execute(alive.where(workers.c.expires > sql.now(db)))}
