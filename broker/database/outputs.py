"""The whole list of a job's stored outputs. The job's own row holds only as many as an event does."""

from collections.abc import Collection

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from broker.database import jobs, leases, reruns, sql
from broker.database.tables import outputs
from broker.jobs.model import JobRecord
from broker.messages.files import Collected, StoredFile


def put(db: sa.Connection, lease: leases.Lease, pk: int, files: list[StoredFile]) -> None:
    leases.fence(db, lease)
    sql.upsert(db, outputs, [{"job": pk, "data": msgspec.msgpack.encode(files)}])


def get(db: sa.Connection, pk: int) -> list[StoredFile]:
    data = db.execute(sa.select(outputs.c.data).where(outputs.c.job == pk)).scalar()
    return [] if data is None else msgspec.msgpack.decode(data, type=list[StoredFile])


def of(db: sa.Connection, job: JobRecord) -> Collected | None:
    """What the job stored, with all the files. None if it had no outputs, or ended too long ago.

    A rerun of an array leaves out the tasks that had completed, so the earlier run's files are listed first.
    """
    if job.outputs is None:
        return None
    found, run = _whole(db, job), job
    # The record of a job that a restore had to rebuild does not say that it is a rerun.
    while run.counts and (origin := run.rerun_of or reruns.origin(db, job.tenant, run.job_id)):
        earlier = jobs.find(db, [(job.tenant, origin)]).get((job.tenant, origin))
        if earlier is None or (earlier.counts is None and earlier.native_id):
            return None  # Retention has removed the earlier list, so this one would be incomplete.
        if sum((earlier.counts or {}).values()) > sum(run.counts.values()):
            more = _whole(db, earlier)
            count, size = more.count + found.count, more.size + found.size
            found = Collected(count=count, size=size, files=more.files + found.files)
        run = earlier
    return found


def _whole(db: sa.Connection, job: JobRecord) -> Collected:
    own = job.outputs or Collected(count=0, size=0, files=[])
    return replace(own, files=get(db, job.pk)) if own.count > len(own.files) else own


def of_parents(db: sa.Connection, tenant: str, job_ids: Collection[str]) -> dict[str, Collected | None]:
    return {
        job_id: of(db, job) for (_, job_id), job in jobs.find(db, [(tenant, one) for one in job_ids]).items()
    }
