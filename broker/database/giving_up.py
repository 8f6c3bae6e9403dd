"""Ending the jobs of a site that will not come back."""

import time

import sqlalchemy as sa

from broker.config import Config
from broker.database import commits, jobs, leases, restores, spools
from broker.jobs import restoring, submissions
from broker.jobs.model import PLANNER, JobRecord, Outcome, Phase
from broker.jobs.table import JobTable
from broker.messages.states import State


def affected(db: sa.Connection, config: Config, site: str) -> list[JobRecord]:
    """The site's unfinished jobs, and those that wait for such a cluster although it is gone."""
    waiting = [job for job in spools.stranded(db, config).get(site, ()) if job.site == PLANNER]
    return [job for job in spools.open_jobs(db, site) if not job.state.final] + waiting


def give_up(db: sa.Connection, config: Config, site: str) -> list[JobRecord]:
    """Returns the jobs as they now stand. Lease holders that had them start again from the store."""
    recovery = restores.state(db, "update")
    leases.interrupt(db, PLANNER)
    lease = leases.interrupt(db, site)
    in_settings = any(one.name == site for one in config.sites())
    table, given_up = JobTable(time.time), affected(db, config, site)
    finished = [job for job in spools.open_jobs(db, site) if job.state.final]
    set_aside = restores.set_aside(db)
    for job in (*given_up, *finished):
        table.add(job, jobs.tasks_of(db, job.pk) if job.counts else None)
        if not job.state.final:
            _end(table, job, site, may_have_run=job.pk in set_aside or job.phase is Phase.RETURNED)
        if job.state.final:
            # Should the site answer again, its holder still keeps the jobs from starting.
            job.measured = True
            table.set_phase(job, Phase.CLOSING if in_settings and job.paths else Phase.DONE)
    commits.write(db, lease, commits.Commit(table.journal))
    spools.save(db, lease, spools.SpoolRecord(reconciled=recovery.number))
    return given_up


def _end(table: JobTable, job: JobRecord, site: str, may_have_run: bool) -> None:
    if job.phase is Phase.COLLECTING or job.state is State.COLLECTING:
        outcome = Outcome(State.LOST, message=f"an operator gave up {site} before the outputs were stored")
    elif may_have_run or submissions.may_exist(job):
        outcome = Outcome(State.LOST, message=f"an operator gave up {site}, where it may have run")
    elif job.placement:
        restoring.start_afresh(table, job, None)
        return
    else:
        outcome = Outcome(State.REJECTED, message=f"an operator gave up {site} before it was submitted")
    job.has_outputs = False  # nothing can be collected
    table.end(job, job, outcome)
