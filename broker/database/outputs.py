"""The whole list of a job's stored outputs. The job's own row holds only as many as an event does."""

from collections.abc import Collection

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from broker.database import jobs, leases, sql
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
    """What the job stored, with all the files. None if it had no outputs, or ended too long ago."""
    if job.outputs and job.outputs.count > len(job.outputs.files):
        return replace(job.outputs, files=get(db, job.pk))
    return job.outputs


def of_parents(db: sa.Connection, tenant: str, job_ids: Collection[str]) -> dict[str, Collected | None]:
    return {
        job_id: of(db, job) for (_, job_id), job in jobs.find(db, [(tenant, one) for one in job_ids]).items()
    }
