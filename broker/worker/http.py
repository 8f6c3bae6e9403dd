"""/healthz, /readyz and /metrics."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import product
from typing import NamedTuple, TypeVar

import prometheus_client
import sqlalchemy as sa
from aiohttp import web
from msgspec.structs import asdict

from broker import metrics
from broker.amqp.connection import FAULTS
from broker.config import ALL_TENANTS, Config
from broker.database import budgets, leases, outbox, reports, restrictions, sites
from broker.database.engine import Database, DatabaseUnavailable
from broker.jobs.budgets import balances
from broker.jobs.model import PLANNER
from broker.jobs.phases import Phase
from broker.jobs.restrictions import Restrictions
from broker.messages.inventory import Health, PoolInfo
from broker.messages.operations import BudgetStatus
from broker.messages.states import State
from broker.services.job_faults import RECENT_FAULTS
from broker.web.listener import listening

_SCRAPE_TIMEOUT = 4
T = TypeVar("T")


@asynccontextmanager
async def serve(
    settings: Callable[[], Config],
    database: Database,
    missing: Callable[[], list[str]],
    warning: Callable[[], str | None],
    depths: Callable[[], Awaitable[Mapping[str, int]]],
) -> AsyncIterator[None]:
    """`missing` names what keeps the worker from being ready.

    A `warning` fails no probe, or one mistake in the settings would take every worker out of service.
    """
    config = settings()

    async def healthz(_: web.Request) -> web.Response:
        # A restart would not mend these, so the status stays 200.
        found = [warning(), *(f"{lease}: {text}" for lease, text in RECENT_FAULTS.warnings().items())]
        return web.Response(text="".join(["ok\n", *(f"warning: {text}\n" for text in found if text)]))

    async def readyz(_: web.Request) -> web.Response:
        if away := missing():
            return web.Response(status=503, text=f"waiting for {' and '.join(away)}\n")
        return web.Response(text="ok\n")

    async def scrape(_: web.Request) -> web.Response:
        config = settings()
        counts, queues = await asyncio.gather(
            _or_none(lambda: database.query(_read_counts, config), skip="the database" in missing()),
            _or_none(depths),
        )
        metrics.READY.set(not missing())
        _set_database_gauges(config, counts)
        _set_operator_gauges(config, counts)
        _set_queue_gauges(queues or {})
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus_client.generate_latest(), headers=headers)

    if config.http_listen is None:
        yield
        return
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", scrape)])
    async with listening(app, "http_listen", config.http_listen):
        yield


async def _or_none(read: Callable[[], Awaitable[T]], skip: bool = False) -> T | None:
    if not skip:
        with suppress(DatabaseUnavailable, *FAULTS):
            async with asyncio.timeout(_SCRAPE_TIMEOUT):
                return await read()
    return None


class _Counts(NamedTuple):
    jobs: list[tuple[str, str | None, str, str, int]]
    health: dict[str, Health]  # This has only the sites that a worker holds.
    backlog: tuple[int, float | None]
    by_site: dict[str, int]
    restricted: Restrictions
    budgets: dict[str, BudgetStatus]
    pools: list[tuple[str, PoolInfo]]  # The pools of the sites that a worker holds, each with its site.


def _read_counts(db: sa.Connection, config: Config) -> _Counts:
    held = leases.holders(db)
    statuses = {name: status for name, status in sites.statuses(db).items() if name in held}
    return _Counts(
        reports.open_counts(db),
        {name: status.health for name, status in statuses.items()},
        outbox.backlog(db),
        reports.unfinished_by_site(db),
        restrictions.read(db),
        {
            name: budgets.status(db, name, one.budget, time.time())
            for name, one in config.tenants.items()
            if one.budget
        },
        [(name, pool) for name, status in statuses.items() for pool in status.pools.values()],
    )


def _set_database_gauges(config: Config, counts: _Counts | None) -> None:
    """What cannot be read is left out or NaN. A stale value could hide other workers' true ones."""
    for gauge in (metrics.JOBS, metrics.JOBS_IN_DOUBT, metrics.SITE_UP, metrics.SITE_LOGIN_NEEDED):
        gauge.clear()
    _set_pool_gauges(counts.pools if counts else [])
    if counts is None:
        for gauge in (
            metrics.OUTBOX_BACKLOG,
            metrics.OUTBOX_AGE,
            metrics.JOBS_RESTORED,
            metrics.JOBS_UNFOLLOWED,
        ):
            gauge.set(math.nan)
        return
    for site in config.sites():
        health = counts.health.get(site.name)
        metrics.SITE_UP.labels(site.cluster, site.name).set(health == "up")
        metrics.SITE_LOGIN_NEEDED.labels(site.cluster, site.name).set(health == "login_needed")
        metrics.JOBS_IN_DOUBT.labels(site.cluster)
    for tenant in config.tenant_names(ALL_TENANTS):
        # Each series starts at zero. Otherwise `increase` would miss its first job, and graphs show gaps.
        for site, state in product(config.sites(tenant), State):
            (metrics.JOBS_ENDED if state.final else metrics.JOBS).labels(site.cluster, state, tenant)
    for tenant, cluster, state_name, phase, count in counts.jobs:
        metrics.JOBS.labels(cluster or "", state_name, tenant).inc(count)
        if phase == Phase.UNCONFIRMED:
            metrics.JOBS_IN_DOUBT.labels(cluster or "").inc(count)
    restored = (Phase.RESTORED, Phase.RETURNED)
    metrics.JOBS_RESTORED.set(sum(count for *_, phase, count in counts.jobs if phase in restored))
    served = {PLANNER, *(site.name for site in config.sites())}
    metrics.JOBS_UNFOLLOWED.set(sum(count for name, count in counts.by_site.items() if name not in served))
    unsent, oldest = counts.backlog
    metrics.OUTBOX_BACKLOG.set(unsent)
    metrics.OUTBOX_AGE.set(max(0, time.time() - oldest) if oldest else 0)


def _set_operator_gauges(config: Config, counts: _Counts | None) -> None:
    for gauge in (metrics.DRAINED, metrics.PAUSED, metrics.BUDGET_HOURS):
        gauge.clear()
    if counts is None:
        return
    for site in config.sites():
        metrics.DRAINED.labels(site.cluster, site.name).set(site.cluster in counts.restricted.drains)
    for tenant in config.tenant_names(ALL_TENANTS):
        metrics.PAUSED.labels(tenant).set(tenant in counts.restricted.pauses)
    for tenant, budget in counts.budgets.items():
        for _, resource, balance in balances(budget):
            for part, hours in asdict(balance).items():
                metrics.BUDGET_HOURS.labels(tenant, resource, part).set(hours)


def _set_pool_gauges(pools: list[tuple[str, PoolInfo]]) -> None:
    for gauge in (metrics.POOL_ALLOCATIONS, metrics.POOL_CPUS, metrics.POOL_JOBS, metrics.POOL_PROBLEM):
        gauge.clear()
    for site, pool in pools:
        metrics.POOL_PROBLEM.labels(site, pool.name).set(bool(pool.problem))
        for gauge, counts in (
            (
                metrics.POOL_ALLOCATIONS,
                {"running": pool.running_allocations, "queued": pool.queued_allocations},
            ),
            (metrics.POOL_CPUS, {"used": pool.used_cpus, "free": pool.free_cpus}),
            (metrics.POOL_JOBS, {"running": pool.running_jobs, "waiting": pool.waiting_jobs}),
        ):
            for state, count in counts.items():
                gauge.labels(site, pool.name, state).set(count)


def _set_queue_gauges(depths: Mapping[str, int]) -> None:
    metrics.DEAD_LETTERS.set(depths.get("dead", math.nan))
    metrics.QUEUE_DEPTH.clear()
    for queue in depths.keys() - {"dead"}:
        metrics.QUEUE_DEPTH.labels(queue).set(depths[queue])
