"""Ending the jobs of a site that will not come back."""

import time

import sqlalchemy as sa

from broker.config import ALL_TENANTS, Config
from broker.database import audit, commits, jobs, leases, restores, spools
from broker.jobs import giving_up, views
from broker.jobs.model import PLANNER, JobRecord
from broker.jobs.table import JobTable
from broker.messages.operations import AuditEntry


def affected(db: sa.Connection, config: Config, site: str) -> list[JobRecord]:
    """Return the unfinished jobs of `site`.

    If `site` names a cluster that is no longer in the settings, the jobs that wait for it are included.
    """
    waiting = [job for job in spools.stranded(db, config).get(site, ()) if job.site == PLANNER]
    return [job for job in spools.open_jobs(db, site) if not job.state.final] + waiting


def give_up(db: sa.Connection, config: Config, site: str, user: str) -> list[JobRecord]:
    """Returns the jobs as they now stand. Lease holders that had them start again from the database."""
    recovery = restores.state(db, "update")
    leases.interrupt(db, PLANNER)
    lease = leases.interrupt(db, site)
    in_settings = any(one.name == site for one in config.sites())
    table, given_up = JobTable(time.time), affected(db, config, site)
    finished = [job for job in spools.open_jobs(db, site) if job.state.final]
    set_aside = restores.set_aside(db)
    for job in (*given_up, *finished):
        table.add(job, jobs.tasks_of(db, job.pk) if job.counts else None)
        giving_up.give_up(table, job, site, set_aside=job.pk in set_aside, in_settings=in_settings)
    commits.write(db, lease, commits.Commit(table.changes))
    spools.save(db, lease, spools.SpoolRecord(reconciled=recovery.number))
    given_up = [job for job in given_up if not job.internal]
    entry = AuditEntry(
        time=views.moment(time.time()),
        tenant=ALL_TENANTS,
        user=user,
        via="database",
        operator=True,
        request={"type": "give-up", "site": site},
        jobs=len(given_up),
    )
    audit.add(db, [(entry, [(job.tenant, job.job_id) for job in given_up])])
    return given_up
