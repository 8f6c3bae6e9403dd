"""/healthz, /readyz and /metrics."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress

import prometheus_client
import sqlalchemy as sa
from aiohttp import web

from broker import metrics
from broker.amqp.connection import FAULTS
from broker.config import Config, ConfigError
from broker.messages.states import FINAL_STATES
from broker.rules.tracked import Phase
from broker.store import leases, outbox, reports, sites
from broker.store.database import Database, StoreUnavailable

_SCRAPE_TIMEOUT = 4


@asynccontextmanager
async def serve(
    config: Config,
    database: Database,
    missing: Callable[[], list[str]],
    depths: Callable[[], Awaitable[Mapping[str, int]]],
) -> AsyncIterator[None]:
    """`missing` names what keeps the worker from being ready."""

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if away := missing():
            return web.Response(status=503, text=f"waiting for {' and '.join(away)}\n")
        return web.Response(text="ok\n")

    async def scrape(_: web.Request) -> web.Response:
        metrics.READY.set(not missing())
        # In an outage the last values stand, and `hpc_broker_ready` says why.
        with suppress(StoreUnavailable, *FAULTS):
            async with asyncio.timeout(_SCRAPE_TIMEOUT):
                if "the store" not in missing():
                    _set_gauges(config, *await database.read(_census))
                for queue, depth in (await depths()).items():
                    (metrics.DEAD_LETTERS if queue == "dead" else metrics.QUEUE_DEPTH.labels(queue)).set(
                        depth
                    )
        headers = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus_client.generate_latest(), headers=headers)

    if config.http_listen is None:
        yield
        return
    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", scrape)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    host, _, port = config.http_listen.rpartition(":")
    try:
        try:
            await web.TCPSite(runner, host.strip("[]") or None, int(port)).start()
        except (OSError, OverflowError) as error:
            raise ConfigError(f"http_listen: {error}") from None
        yield
    finally:
        await runner.cleanup()


Counts = list[tuple[str, str | None, str, str, int]]


def _census(db: sa.Connection) -> tuple[Counts, set[str], tuple[int, float | None]]:
    up = {name for name, status in sites.statuses(db).items() if status.health == "up"}
    return reports.open_counts(db), up & leases.holders(db).keys(), outbox.backlog(db)


def _set_gauges(config: Config, counts: Counts, up: set[str], backlog: tuple[int, float | None]) -> None:
    metrics.JOBS.clear()
    metrics.JOBS_IN_DOUBT.clear()
    for site in config.sites():
        metrics.SITE_UP.labels(site.cluster, site.name).set(site.name in up)
        metrics.JOBS_IN_DOUBT.labels(site.cluster).set(0)
        for ending in FINAL_STATES:
            metrics.JOBS_ENDED.labels(site.cluster, ending)  # from zero, or `increase` misses the first
    for _, cluster, state, phase, count in counts:
        metrics.JOBS.labels(cluster or "", state).inc(count)
        if phase == Phase.DOUBT:
            metrics.JOBS_IN_DOUBT.labels(cluster or "").inc(count)
    unsent, oldest = backlog
    metrics.OUTBOX_BACKLOG.set(unsent)
    metrics.OUTBOX_AGE.set(time.time() - oldest if oldest else 0)
