"""Giving a restored database back the events that it had announced, and the states that they told of."""

import time
from collections.abc import Callable, Sequence

import msgspec
import sqlalchemy as sa

from broker.database import jobs, outbox, restores, serials, sql, tables, wakeups
from broker.database.tables import events
from broker.jobs import replaying, restoring
from broker.jobs.model import JobRecord, Task
from broker.messages.events import JobState, TaskState

# The site of a tenant's jobs on a cluster.
SiteOf = Callable[[str, str | None], str]


class Announced(msgspec.Struct):
    key: str
    request: str | None
    event: JobState | TaskState

    @property
    def job(self) -> jobs.Key:
        return self.event.tenant, self.event.job_id


def missing(db: sa.Connection, page: Sequence[Announced]) -> list[Announced]:
    """Return the events that the database lacks, except those that retention has removed.

    An event is identified by its key together with its time.
    """
    times = [one.event.time.timestamp() for one in page]
    stored = set(db.execute(sa.select(events.c.key, events.c.time).where(events.c.time.in_(times))))
    absent = list(
        {one.key: one for one, at in zip(page, times, strict=True) if (one.key, at) not in stored}.values()
    )
    known = jobs.find(db, {one.job for one in absent})
    row = tables.jobs.c
    query = sa.select(row.id).where(row.id.in_([job.pk for job in known.values()]), row.trimmed.is_not(None))
    trimmed = set(db.execute(query).scalars())
    return [one for one in absent if one.job not in known or known[one.job].pk not in trimmed]


def apply(db: sa.Connection, page: Sequence[Announced], site_of: SiteOf) -> int | None:
    """Replay what the database lacks. Returns the number of the restore, if this is how it was noticed."""
    recovery = restores.state(db, "update")
    whole, page = page, missing(db, page)
    if not page:
        _send_again(db, recovery, whole)
        return None
    noticed = None if recovery.replaying else (recovery := restores.notice(db)).number
    known = _jobs_of(db, page)
    tasks: dict[tuple[int, int], Task] = {}
    announced = []
    for one in page:
        job, event = known[one.job], one.event
        run: JobRecord | Task = job
        if isinstance(event, TaskState):
            key = job.pk, event.index
            run = tasks[key] = (
                tasks.get(key) or jobs.task(db, *key) or Task(index=event.index, state=event.state)
            )
        if event.seq <= run.seq:
            _drop_unannounced(db, job, event)
        replaying.replay(job, run, event, site_of(job.tenant, event.cluster))
        announced.append((job, event))
    jobs.update(db, [{"pk": job.pk, **jobs.columns(job)} for job in known.values()])
    rows = [{"job": pk, "number": index, "data": jobs.encode(task)} for (pk, index), task in tasks.items()]
    sql.upsert(db, tables.tasks, rows)
    history = zip(outbox.rows(announced), page, strict=True)
    outbox.add(db, [row | {"request": one.request, "sent": True} for row, one in history])
    first = set(map(id, page))
    _send_again(db, recovery, [one for one in whole if id(one) not in first])
    return noticed


def _send_again(db: sa.Connection, recovery: restores.Recovery, repeats: Sequence[Announced]) -> None:
    """Mark replayed events as unsent if the journal has them more than once.

    An event is published again when a subscriber's queue refuses it, so that subscriber may still be waiting
    for it.
    """
    if recovery.replaying and repeats:
        replayed = sa.update(events).where(events.c.id >= recovery.first_event).values(sent=None)
        times = [one.event.time.timestamp() for one in repeats]
        db.execute(replayed.where(events.c.time.in_(times), events.c.key.in_([one.key for one in repeats])))


def _jobs_of(db: sa.Connection, page: Sequence[Announced]) -> dict[jobs.Key, JobRecord]:
    """The jobs that these events are about. Those that the database lacks are made."""
    known = jobs.find_with_digests(db, {one.job for one in page})
    lost: dict[jobs.Key, tuple[JobRecord, str]] = {}
    for one in page:
        digest, has_outputs = restoring.read_summary(one.request)
        if digest and one.job in known and known[one.job][1] not in (digest, ""):
            restores.give_back_id(db, known.pop(one.job)[0])
        if one.job not in known and one.job not in lost:
            lost[one.job] = replaying.job_of_event(one.event, replaying.uid_in(one.key), has_outputs), digest
    restores.add_lost(db, list(lost.values()))
    return jobs.find(db, {one.job for one in page})


def _drop_unannounced(db: sa.Connection, job: JobRecord, event: JobState | TaskState) -> None:
    """Remove what the database wrote between the restore and its being noticed. None of it has been sent."""
    task = event.index if isinstance(event, TaskState) else None
    theirs = sa.select(events.c.id, events.c.key).where(events.c.job == job.pk, events.c.task == task)
    later = [id for id, key in db.execute(theirs) if int(key.rpartition("-")[2]) >= event.seq]
    db.execute(sa.delete(events).where(events.c.id.in_(later)))
    db.execute(sa.delete(tables.endings).where(tables.endings.c.job == job.pk))


def finish(db: sa.Connection, began: restores.Recovery, end: tuple[int, str], unbroken: bool) -> bool:
    """Record that the database has every event that the journal holds before the marker `end`.

    `unbroken` says that the journal still reaches back to the previous checkpoint.
    Returns False if a restore was just noticed.
    """
    recovery = restores.state(db, "update")
    if recovery.number != began.number:
        return False
    if not unbroken:
        recovery.journal_since = time.time()
    if recovery.replaying:
        recovery.replaying = False
        recovery.journal_gap = recovery.journal_since > (serials.oldest_spooled(db) or 0)
        sql.wake(db, wakeups.RESTORE)
    recovery.checkpoint = end
    restores.save(db, recovery)
    return True


def checkpoint(db: sa.Connection, marker: tuple[int, str], written: serials.Written) -> None:
    """Move the checkpoint to the marker without reading the journal.

    Only the relay may do this, because it has checked that the database still has every event that it
    published.
    """
    recovery = restores.state(db, "update")
    serials.check(db, written)
    if not recovery.replaying:
        recovery.checkpoint = marker
        restores.save(db, recovery)
