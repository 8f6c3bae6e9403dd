"""What a person should look at."""

import time
from collections.abc import Iterator

import sqlalchemy as sa

from broker.config import Config
from broker.database import dashboard, inventories, reports, sites
from broker.jobs import views
from broker.jobs.model import JobRecord
from broker.messages.dashboard import Attention, GetAttention, Problem
from broker.messages.requests import List
from broker.messages.states import State

_JOBS_NAMED = 5
_JOBS_COUNTED = 200
_DAY = 86400


def attention(db: sa.Connection, config: Config, tenant: str, _: GetAttention) -> Attention:
    tenants = config.tenant_names(tenant)
    recently_lost = List(
        states=[State.LOST], ended_since=views.moment(time.time() - _DAY), limit=_JOBS_COUNTED
    )
    lost = [job for name in tenants for job in reports.page(db, name, recently_lost, None)]
    problems = [
        *_of_sites(db, config, tenants),
        *_of_jobs("stuck", "cannot start", dashboard.stuck_jobs(db, tenants, _JOBS_COUNTED)),
        *_of_jobs("lost", "was lost", lost),
    ]
    return Attention(sorted(problems, key=lambda problem: problem.severity != "error"))


def _of_sites(db: sa.Connection, config: Config, tenants: list[str]) -> Iterator[Problem]:
    own = {site.name: site.cluster for name in tenants for site in config.sites(name)}
    statuses, summaries, seen = sites.statuses(db), inventories.summaries(db, list(own)), set[str]()
    for name, cluster in sorted(own.items()):
        status, summary = statuses.get(name, sites.SiteStatus()), summaries[name]
        if status.health in ("down", "login_needed"):
            title = f"{name} is down" if status.health == "down" else f"{name} wants a login"
            yield Problem(
                kind=status.health, severity="error", title=title, detail=status.cause, cluster=cluster
            )
        elif summary.error:
            yield _warning("listing", f"{name} could not be listed", summary.error, cluster)
        if status.warning:
            yield _warning("warning", f"{name} has a warning", status.warning, cluster)
        if cluster not in seen and summary.totals and (down := summary.totals.nodes.get("down")):
            seen.add(cluster)
            yield _warning("nodes", f"{cluster} has {down:,} node{'s' * (down > 1)} down", None, cluster)


def _warning(kind: str, title: str, detail: str | None, cluster: str) -> Problem:
    return Problem(kind=kind, severity="warning", title=title, detail=detail, cluster=cluster)


def _of_jobs(kind: str, fate: str, jobs: list[JobRecord]) -> Iterator[Problem]:
    for job in jobs[:_JOBS_NAMED]:
        title, detail = f"{job.job_id} {fate}", job.stuck if kind == "stuck" else job.message
        yield Problem(
            kind=kind, severity="warning", title=title, detail=detail, tenant=job.tenant, job_id=job.job_id
        )
    if len(jobs) > _JOBS_NAMED:
        in_all = f"At least {_JOBS_COUNTED}" if len(jobs) >= _JOBS_COUNTED else len(jobs)
        yield Problem(kind=kind, severity="warning", title=f"{in_all} jobs in all are {kind}")
