"""Which worker holds which site. All times are the database's."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from broker.database import sql, wakeups
from broker.database.tables import leases, workers


class Lease(Struct, frozen=True):
    name: str
    epoch: int


class LeaseLost(Exception):
    """Another worker has taken the lease. Nothing more may be done in its name."""


class Holdings(Struct):
    held: list[Lease]
    surplus: list[str]  # These are to be given up, so that a new worker has its share.
    others: int  # How many workers are alive besides this one.
    blocked: bool = False  # A lease's row was locked, so it is worth asking again soon.
    superseded: list[str] = []  # This worker has pinned these, but so has the worker that holds them.


_PIN = "pin:"
_FENCE = sa.select(leases.c.epoch).where(leases.c.name == sa.bindparam("name")).with_for_update(read=True)


def fence(db: sa.Connection, lease: Lease) -> None:
    """Check the lease, and keep it from changing hands until this transaction ends."""
    if db.execute(_FENCE, {"name": lease.name}).scalar() != lease.epoch:
        raise LeaseLost(lease.name)


def renew(
    db: sa.Connection,
    worker: str,
    groups: Sequence[Sequence[str]],
    lifetime: float,
    ended: Collection[Lease] = (),
    pinned: Collection[str] = (),
) -> Holdings:
    """Stay alive for `lifetime`, give up `ended`, and take free leases up to a fair share of each group.

    A worker pins a lease that only it can serve, as when it has the site's interactive login. Such a lease is
    not shared out, but goes to that worker.
    """
    sql.end_abandoned_transactions(db)
    released = [_change(db, lease, holder=None) for lease in ended]
    if any(released):
        sql.wake(db, wakeups.LEASES)
    # Leases are read before workers. Otherwise a worker that joined and took a lease between the two reads
    # would seem to be dead.
    rows = {row.name: row for row in db.execute(sa.select(leases))}
    now = sql.now(db)
    digests = [_digest(sorted(names)) for names in groups]
    alive = {row.name: row.sites for row in db.execute(sa.select(workers).where(workers.c.expires > now))}
    serves = " ".join([*digests, *map(_pin, sorted(pinned))])
    sql.upsert(db, workers, [{"name": worker, "expires": now + lifetime, "sites": serves}])
    if alive.get(worker) != serves:
        alive[worker] = serves
        sql.wake(db, wakeups.LEASES)
    held = [Lease(row.name, row.epoch) for row in rows.values() if row.holder == worker]
    holdings = Holdings(held, [], len(alive) - 1, blocked=not all(released))
    offers = {name: set(words.split()) for name, words in alive.items()}
    every_pin = {word for words in offers.values() for word in words if word.startswith(_PIN)}
    bound = {name for name in rows if _pin(name) in every_pin} if every_pin else set()
    for name in bound:
        holder = rows[name].holder
        if holder not in alive:
            if name in pinned and (lease := _take(db, name, rows[name], worker, now)):
                held.append(lease)
            else:
                holdings.blocked |= name in pinned
        elif holder == worker and name not in pinned:
            holdings.surplus.append(name)
        elif holder != worker and name in pinned and _pin(name) in offers[holder]:
            holdings.superseded.append(name)
    for group, digest in zip(groups, digests, strict=True):
        names = [name for name in group if name not in bound]
        holders = {name: rows[name].holder if name in rows else None for name in names}
        loads = Counter(holders.values())
        mine = [name for name in names if holders[name] == worker]
        free = [name for name in names if holders[name] not in alive]
        peers = [name for name in alive if name != worker and digest in offers[name]]
        share = _share(len(mine), len(free), [loads[peer] for peer in peers])
        holdings.surplus += mine[share:]
        # Workers that renew at the same moment want the same lease, and whoever misses it tries the next.
        wanted = share - len(mine)
        for name in free:
            if wanted > 0 and (lease := _take(db, name, rows.get(name), worker, now)):
                held.append(lease)
                wanted -= 1
        holdings.blocked |= wanted > 0 and bool(free)
    return holdings


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _pin(name: str) -> str:
    """Return the word by which a worker's row says that it has pinned this lease."""
    return _PIN + _digest(name)


def _share(mine: int, free: int, others: Sequence[int]) -> int:
    """Return how many leases this worker should hold.

    That is an equal share, plus one of the remainder if every other worker can still get its share.
    """
    least, remainder = divmod(mine + free + sum(others), len(others) + 1)
    wanted_by_others = sum(max(0, least - load) for load in others)
    return least + 1 if remainder and mine + free - wanted_by_others > least else least


def _take(
    db: sa.Connection, name: str, row: sa.Row[*tuple[Any, ...]] | None, worker: str, now: float
) -> Lease | None:
    # A spool refuses any epoch below the highest that it has seen. Epochs follow the clock, so that they
    # still go up after the database has been restored from a backup.
    epoch = max(int(now), row.epoch + 1 if row else 0)
    if row is None:
        insert = sql.insert(db, leases).values(name=name, holder=worker, epoch=epoch)
        won = bool(db.execute(insert.on_conflict_do_nothing().returning(leases.c.name)).first())
    else:
        won = _change(db, Lease(name, row.epoch), holder=worker, epoch=epoch)
    return Lease(name, epoch) if won else None


def _change(db: sa.Connection, lease: Lease, **values: object) -> bool:
    # A row that is locked is being used or taken just now, and must not hold up this renewal.
    same = sa.select(leases.c.name).where(leases.c.name == lease.name, leases.c.epoch == lease.epoch)
    update = sa.update(leases).where(leases.c.name.in_(same.with_for_update(skip_locked=True)))
    return bool(db.execute(update.values(values).returning(leases.c.name)).first())


def interrupt(db: sa.Connection, name: str) -> Lease:
    """Give the lease a new epoch, so that its holder starts again from the database."""
    now = int(sql.now(db))
    later = sa.case((leases.c.epoch < now, now), else_=leases.c.epoch + 1)
    insert = sql.insert(db, leases).values(name=name, epoch=now)
    upsert = insert.on_conflict_do_update(index_elements=[leases.c.name], set_={"epoch": later})
    sql.wake(db, wakeups.LEASES)
    return Lease(name, db.execute(upsert.returning(leases.c.epoch)).scalar_one())


def retire(db: sa.Connection, worker: str | None) -> None:
    """Free all the leases of one worker, or of all."""
    db.execute(sa.delete(workers).where(workers.c.name == worker) if worker else sa.delete(workers))
    sql.wake(db, wakeups.LEASES)


def holders(db: sa.Connection) -> dict[str, str]:
    """The live holder of each lease that has one."""
    alive = sa.select(leases.c.name, leases.c.holder).join(workers, workers.c.name == leases.c.holder)
    return {row.name: row.holder for row in db.execute(alive.where(workers.c.expires > sql.now(db)))}


def epoch(db: sa.Connection, name: str) -> int | None:
    """The epoch of the lease's present or last holder."""
    return db.execute(sa.select(leases.c.epoch).where(leases.c.name == name)).scalar()
