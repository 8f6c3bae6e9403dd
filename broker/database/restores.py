"""What the database knows of its own latest restore, and the jobs that are set aside because of it.

A restore is dealt with in three steps. The journal is replayed, each site reports what its spool holds, and
the planner returns each job to the site that has it, or lets it start afresh.
"""

import time
from collections.abc import Collection, Sequence
from typing import Literal

import msgspec
import sqlalchemy as sa

from broker.database import jobs as job_rows
from broker.database import leases, outbox, serials, sql, tables, wakeups
from broker.database.tables import controls, events, folders, jobs, labels, recovery, specs
from broker.jobs import restoring, views
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.jobs.restoring import Finding
from broker.messages.events import Refused
from broker.messages.states import Code

_LOST_REQUEST = job_rows.encode(restoring.LOST_REQUEST)


class Recovery(msgspec.Struct, omit_defaults=True):
    number: int = 0  # The number of the latest restore. It follows the clock, so no two have the same.
    replaying: bool = False  # The journal has yet to be replayed.
    reconciling: bool = False  # Some site has yet to report.
    journal_gap: bool = False  # The journal lacked some of the time that was lost.
    # The database has every event that the journal holds before this position, which is a `Marker` of
    # amqp/journal.py.
    checkpoint: tuple[int, str] | None = None
    journal_since: float = 0.0  # The journal has had every event since this time.

    @property
    def first_event(self) -> int:
        """Every event that was stored since the latest restore was noticed has this id or a higher one."""
        return self.number * 10**6


def state(db: sa.Connection, lock: Literal["share", "update"] | None = None) -> Recovery:
    query = sa.select(recovery.c.data)
    data = db.execute(query.with_for_update(read=lock == "share") if lock else query).scalar_one()
    return msgspec.msgpack.decode(data, type=Recovery)


def save(db: sa.Connection, new: Recovery) -> None:
    db.execute(sa.update(recovery).values(data=job_rows.encode(new)))


def notice(db: sa.Connection) -> Recovery:
    """Set every unfinished job aside, and make every lease holder start again from the database."""
    found, now = state(db, "update"), sql.now(db)
    found.number = max(found.number + 1, int(now))
    found.replaying = found.reconciling = True
    save(db, found)
    for name in db.execute(sa.select(tables.leases.c.name)).scalars().all():
        leases.interrupt(db, name)
    unfinished = sa.update(jobs).where(*tables.UNFINISHED)
    db.execute(unfinished.values(phase=Phase.RESTORED.value))
    serials.raise_to(db, int(now * 1e6))
    # Clients hold cursors into the events, and spools remember signals by their request's id.
    sql.skip_ids(db, events, found.first_event)
    sql.skip_ids(db, controls)
    return found


def notice_unless_whole(db: sa.Connection, written: serials.Written) -> str | None:
    """Begin handling a restore if the database lacks some of this worker's writes, and say what it lacks.

    Returns None if it lacks nothing, as when another worker has noticed the restore meanwhile.
    """
    state(db, "update")
    try:
        serials.check(db, written)
    except serials.WentBack as error:
        notice(db)
        return str(error)
    return None


def finish(db: sa.Connection, number: int) -> bool:
    """Record that every site has reported on that restore. Returns False if that changed nothing."""
    found = state(db, "update")
    if changed := found.reconciling and found.number == number:
        found.reconciling = False
        save(db, found)
    return changed


def add_lost(db: sa.Connection, lost: Sequence[tuple[JobRecord, str]]) -> None:
    """Insert jobs that only the journal or a spool knows, each with its request's digest."""
    job_rows.add(db, [job_rows.Arrival(job, restoring.LOST_REQUEST, digest) for job, digest in lost])


def give_back_id(db: sa.Connection, newcomer: JobRecord) -> None:
    """Remove a job that took the id of a different one, while the database did not know of that one."""
    for table in (specs, labels, tables.dependencies, events):
        db.execute(sa.delete(table).where(table.c.job == newcomer.pk))
    db.execute(sa.delete(jobs).where(jobs.c.id == newcomer.pk))
    refused = Refused(
        tenant=newcomer.tenant,
        time=views.moment(time.time()),
        request="submit",
        job_id=newcomer.job_id,
        code=Code.CONFLICT,
        message=f"`job_id` {newcomer.job_id} is taken by a different job, from before the restore",
    )
    outbox.add(db, outbox.rows([(None, refused)]))


def _is_lost(spec: sa.ColumnElement[bytes]) -> sa.ColumnElement[bool]:
    return (sa.func.length(spec) == len(_LOST_REQUEST)) & (spec == _LOST_REQUEST)


def supply_requests(db: sa.Connection, repeated: Sequence[job_rows.Arrival]) -> None:
    """Store the requests that producers have sent again, for jobs whose requests a restore had lost."""
    if repeated:
        unknown = sa.update(jobs).where(jobs.c.id == sa.bindparam("pk"), jobs.c.digest == "")
        db.execute(unknown, [{"pk": one.job.pk, "digest": one.digest} for one in repeated])
        rows = [{"pk": one.job.pk, "spec": job_rows.encode(one.spec)} for one in repeated]
        lacking = sa.update(specs).where(specs.c.job == sa.bindparam("pk"), _is_lost(specs.c.data))
        db.execute(lacking.values(data=sa.bindparam("spec")), rows)
        sql.wake(db, wakeups.RESTORE)


def in_phase(phase: Phase) -> sa.ColumnElement[bool]:
    return sa.and_(sa.text(tables.RESTORED), jobs.c.phase == phase.value)


def set_aside(db: sa.Connection) -> dict[int, tuple[bool, bool]]:
    """For each job that is set aside: whether its request is lost, and whether a control request waits."""
    asked = sa.exists().where(controls.c.tenant == jobs.c.tenant, controls.c.job_id == jobs.c.job_id)
    query = sa.select(jobs.c.id, _is_lost(specs.c.data), asked).join(specs, specs.c.job == jobs.c.id)
    return {pk: (lost, asked) for pk, lost, asked in db.execute(query.where(in_phase(Phase.RESTORED)))}


def among_set_aside(db: sa.Connection, pks: Sequence[int]) -> set[int]:
    return set(db.execute(sa.select(jobs.c.id).where(jobs.c.id.in_(pks), in_phase(Phase.RESTORED))).scalars())


def uids_set_aside(db: sa.Connection) -> set[str]:
    query = job_rows.ROWS.where(sa.text(tables.RESTORED))
    return {job_rows.decode(pk, data).uid for pk, data in db.execute(query)}


def returned_to(db: sa.Connection, site: str, limit: int) -> list[JobRecord]:
    query = job_rows.ROWS.where(in_phase(Phase.RETURNED), jobs.c.site == site)
    return job_rows.select(db, query.order_by(jobs.c.id).limit(limit))


def add_findings(db: sa.Connection, site: str, found: dict[str, Finding]) -> None:
    rows = [{"uid": uid, "site": site, "data": job_rows.encode(one)} for uid, one in found.items()]
    sql.upsert(db, folders, rows)


def findings(db: sa.Connection, uids: Sequence[str]) -> dict[str, dict[str, Finding]]:
    """By uid, then by site."""
    found: dict[str, dict[str, Finding]] = {}
    for some in sql.chunks(uids):
        for uid, site, data in db.execute(sa.select(folders).where(folders.c.uid.in_(some))):
            found.setdefault(uid, {})[site] = msgspec.msgpack.decode(data, type=Finding)
    return found


def drop_findings(db: sa.Connection, uids: Collection[str]) -> None:
    for some in sql.chunks(list(uids)):
        db.execute(sa.delete(folders).where(folders.c.uid.in_(some)))
