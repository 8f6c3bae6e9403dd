"""Where each site's jobs live, and the jobs that a change of the settings would leave behind."""

from collections import defaultdict

import msgspec
import sqlalchemy as sa

from broker.config import Config
from broker.database import jobs as job_rows
from broker.database import leases, sql, tables, wakeups
from broker.database.migrations.versions.v0002_restores import split_job
from broker.database.restores import Recovery
from broker.database.tables import jobs, spools
from broker.jobs.homes import Home
from broker.jobs.model import PLANNER, JobRecord


class SpoolRecord(msgspec.Struct, omit_defaults=True):
    home: Home | None = None
    looked: int = 0  # The epoch of the latest holder that has looked at the spool, or found it unreachable.
    reconciled: int = 0  # The number of the latest restore after which the site has reported.


def records(db: sa.Connection) -> defaultdict[str, SpoolRecord]:
    rows = db.execute(sa.select(spools))
    return defaultdict(
        SpoolRecord, {site: msgspec.msgpack.decode(data, type=SpoolRecord) for site, data in rows}
    )


def save(db: sa.Connection, lease: leases.Lease, record: SpoolRecord) -> None:
    leases.fence(db, lease)
    sql.upsert(db, spools, [{"site": lease.name, "data": job_rows.encode(record)}])
    sql.wake(db, wakeups.HEALTH, wakeups.RESTORE)


def looked_at(db: sa.Connection) -> set[str]:
    """The sites whose present holder has looked for signs of a restore."""
    known, held = records(db), leases.holders(db)
    epochs = db.execute(sa.select(tables.leases.c.name, tables.leases.c.epoch))
    return {name for name, epoch in epochs if name in held and known[name].looked == epoch}


def unreported(db: sa.Connection, config: Config, recovery: Recovery) -> set[str]:
    """The sites whose spools have yet to be read after a restore."""
    known, names = records(db), (site.name for site in config.sites() if recovery.reconciling)
    return {name for name in names if known[name].reconciled != recovery.number}


def open_jobs(db: sa.Connection, site: str) -> list[JobRecord]:
    query = job_rows.ROWS.where(sa.text(tables.OPEN), jobs.c.site == site)
    return job_rows.select(db, query.order_by(jobs.c.id))


def open_jobs_in_any_schema(db: sa.Connection, site: str) -> list[JobRecord]:
    """As `open_jobs`, for a database that may not have been migrated. It is left as it is."""
    if sa.inspect(db).has_table(spools.name):
        return open_jobs(db, site)
    rows = db.execute(job_rows.ROWS.where(sa.text(tables.OPEN), jobs.c.site == site).order_by(jobs.c.id))
    return [
        job_rows.decode(pk, job_rows.encode(split_job(msgspec.msgpack.decode(data)))) for pk, data in rows
    ]


def unfinished(db: sa.Connection) -> list[JobRecord]:
    """The unfinished jobs of all sites, without those that are set aside after a restore."""
    return job_rows.select(db, job_rows.ROWS.where(*tables.UNFINISHED, sa.text(f"NOT ({tables.RESTORED})")))


def stranded(db: sa.Connection, config: Config) -> dict[str, list[JobRecord]]:
    """The unfinished jobs on sites, or waiting for clusters, that the settings no longer have for them."""
    served = [PLANNER, *(site.name for site in config.sites())]
    found = defaultdict(list)
    query = job_rows.ROWS.where(*tables.UNFINISHED).order_by(jobs.c.id)
    for job in job_rows.select(db, query.where(jobs.c.site.not_in(served))):
        found[job.site].append(job)
    waiting = (jobs.c.site == PLANNER, jobs.c.cluster.is_not(None))
    wanted = sa.select(jobs.c.tenant, jobs.c.cluster).where(*tables.UNFINISHED, *waiting).distinct()
    for tenant, cluster in db.execute(wanted).all():
        if cluster not in {site.cluster for site in config.sites(tenant)}:
            theirs = query.where(*waiting, jobs.c.tenant == tenant, jobs.c.cluster == cluster)
            found[cluster] += job_rows.select(db, theirs)
    return dict(found)
