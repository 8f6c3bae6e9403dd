"""The whole list of a job's stored outputs. The job's own row holds only as many as an event does."""

import msgspec
import sqlalchemy as sa

from broker.database import leases, sql
from broker.database.tables import outputs
from broker.messages.files import StoredFile


def put(db: sa.Connection, lease: leases.Lease, pk: int, files: list[StoredFile]) -> None:
    leases.fence(db, lease)
    sql.upsert(db, outputs, [{"job": pk, "data": msgspec.msgpack.encode(files)}])


def get(db: sa.Connection, pk: int) -> list[StoredFile]:
    data = db.execute(sa.select(outputs.c.data).where(outputs.c.job == pk)).scalar()
    return [] if data is None else msgspec.msgpack.decode(data, type=list[StoredFile])
