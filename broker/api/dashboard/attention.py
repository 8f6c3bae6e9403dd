"""What a person should look at."""

import time
from collections.abc import Iterator
from functools import partial

import sqlalchemy as sa

from broker.config import Config
from broker.database import budgets, dashboard, inventories, reports, restrictions, sites
from broker.jobs import views
from broker.jobs.model import JobRecord
from broker.messages.dashboard import Attention, GetAttention, Problem
from broker.messages.requests import List
from broker.messages.states import State

_JOBS_NAMED = 5
_JOBS_COUNTED = 200
_DAY = 86400
_BUDGET_WARNING = 0.8


def attention(db: sa.Connection, config: Config, tenant: str, _: GetAttention) -> Attention:
    tenants = config.tenant_names(tenant)
    recently_lost = List(
        states=[State.LOST], ended_since=views.moment(time.time() - _DAY), limit=_JOBS_COUNTED
    )
    lost = [job for name in tenants for job in reports.page(db, name, recently_lost, None)]
    problems = [
        *_of_sites(db, config, tenants),
        *_of_budgets(db, config, tenants),
        *_of_restrictions(db, config, tenants),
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
        for pool in status.pools.values():
            if pool.problem:
                yield _warning("pool", f"The pool {pool.name} of {name} has a problem", pool.problem, cluster)
        if cluster not in seen and summary.totals and (down := summary.totals.nodes.get("down")):
            seen.add(cluster)
            yield _warning("nodes", f"{cluster} has {down:,} node{'s' * (down > 1)} down", None, cluster)


def _of_budgets(db: sa.Connection, config: Config, tenants: list[str]) -> Iterator[Problem]:
    """Check the present balance first, because the stored alert stays after jobs have freed the budget."""
    for name in tenants:
        tenant = config.tenant(name)
        if not (tenant and tenant.budget):
            continue
        status = budgets.status(db, name, tenant.budget, time.time())
        balances = [one for one in (status.core_hours, status.gpu_hours) if one]
        share = max((one.used + one.reserved) / one.limit if one.limit else 0 for one in balances)
        problem = partial(Problem, kind="budget", tenant=name)
        if share >= 1:
            detail = "its jobs have used or reserved all of it, so further ones wait"
            yield problem(severity="error", title=f"The budget of {name} is spent", detail=detail)
        elif share >= _BUDGET_WARNING:
            yield problem(severity="warning", title=f"The budget of {name} is at {int(100 * share)}%")
        elif status.alert == 100 and State.WAITING in dashboard.unfinished_counts(db, [name]):
            yield problem(severity="warning", title=f"Jobs of {name} have had to wait for its budget")


def _of_restrictions(db: sa.Connection, config: Config, tenants: list[str]) -> Iterator[Problem]:
    restricted = restrictions.read(db)
    for cluster in sorted({site.cluster for name in tenants for site in config.sites(name)}):
        if drain := restricted.drains.get(cluster):
            yield _warning("drain", f"{cluster} is drained", drain.reason, cluster)
    for name in tenants:
        if pause := restricted.pauses.get(name):
            title = f"{name} is paused"
            yield Problem(kind="pause", severity="warning", title=title, detail=pause.reason, tenant=name)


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
