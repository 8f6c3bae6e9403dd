"""One worker, from start to SIGTERM."""

import asyncio
import signal
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

import structlog

from broker.amqp import connection, internals, topology
from broker.amqp.site_queues import SiteQueues
from broker.api.service import Api
from broker.api.submits import Validator
from broker.config import Config, ConfigError, changes
from broker.consumers import relay, replay
from broker.consumers.intake import Intake
from broker.database import leases, schema, serials, spools, sql, tables
from broker.database.engine import open_database
from broker.executors import launch_plan, registry
from broker.executors.requirements_cache import RequirementsCache
from broker.jobs import homes
from broker.jobs.model import PLANNER
from broker.services.planner import service as planner
from broker.services.site import service
from broker.services.site.context import Access
from broker.staging.stores import settings
from broker.web.app import application
from broker.web.listener import listening
from broker.worker import http, janitor
from broker.worker.lease_manager import HANDOVER, LeaseManager, Service
from broker.worker.reloading import Reloader
from broker.worker.supervision import FATAL, causes, retry

log = structlog.get_logger()

# How long work in flight may take after SIGTERM. If another worker can take it over, stopping soon is better.
STOP_TIMEOUT_ALONE = 16
STOP_TIMEOUT_WITH_OTHERS = 0.8


class Worker:
    def __init__(self, config: Config, file: Path | None = None) -> None:
        """With a `file`, the worker takes up each change to it."""
        registry.check_settings(config)
        self._config = config
        self._stores = settings.open_all(config)
        self._database = open_database(config.database_url)
        self._access = {site.name: Access(site) for site in config.sites()}
        self._site_queues = SiteQueues(config, lambda site: self._database.query(leases.epoch, site))
        api = self._api = Api(
            config,
            self._database,
            self._site_queues,
            _validator(self._access),
            RequirementsCache(),
            self._stores,
        )
        self._reloader = Reloader(file, config, self._reconfigure)
        self._intake = Intake(config, self._database, api)
        self._event_log = api.events
        self._http_api: AbstractAsyncContextManager[None] = nullcontext()
        if config.api_listen:
            self._http_api = listening(application(config, api), "api_listen", config.api_listen)
        self._leases: LeaseManager | None = None
        self._written: serials.Written = {}
        self._migrated = False
        self._database_id = ""
        self.stop = asyncio.Event()

    async def run(self) -> None:
        try:
            async with http.serve(
                lambda: self._config,
                self._database,
                self._missing,
                lambda: self._reloader.problem,
                self._intake.depths,
            ):
                if database_id := await self._until_stopped():
                    async with self._http_api:
                        await self._work(database_id)
        finally:
            for access in self._access.values():
                access.shells.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(2):
                    await self._database.close()

    def _missing(self) -> list[str]:
        """What the worker waits for. Without the database it does not even connect to RabbitMQ."""
        if not (self._leases.reaches_database if self._leases else self._migrated):
            return ["the database"]
        return [] if self._intake.consuming else ["RabbitMQ"]

    async def _until_stopped(self) -> str | None:
        """Join the namespace, unless told to stop first."""
        joining = asyncio.create_task(retry("start", self._join, self.stop))
        stopped = asyncio.create_task(self.stop.wait())
        await asyncio.wait([joining, stopped], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        return None if joining.cancel() else joining.result()

    async def _join(self) -> str:
        """Migrate the database, tie the namespace to it, and return its id.

        This comes before any work on a site, because two databases could each run the same request.
        """
        self._migrated = False
        database_id = await self._database.write(schema.migrate)
        self._migrated = True
        async with connection.connect(self._config.amqp_url, "hpc-broker start") as amqp:
            await topology.claim(amqp, topology.Names(self._config.namespace), database_id)
            await replay.catch_up(self._config, self._database, amqp)
        # A spool remembers each signal by the id of its row, so no id may be reused, even after a restore.
        await self._database.write(sql.skip_ids, tables.controls)
        await self._check_no_job_is_stranded(self._config)
        self._database_id = database_id
        return database_id

    async def _check_no_job_is_stranded(self, config: Config) -> None:
        if stranded := await self._database.read(spools.stranded, config):
            reasons = (
                f"{homes.stranded(site, jobs)}. {homes.remedy(site)}" for site, jobs in stranded.items()
            )
            raise ConfigError(" ".join(reasons))

    async def _reconfigure(self, config: Config) -> None:
        """Take up new settings. Whatever can refuse them comes before the first change."""
        assert self._leases
        old, old_access = self._config, self._access
        registry.check_settings(config)
        stores = await asyncio.to_thread(settings.open_all, config)
        changed = changes.for_services(old) != changes.for_services(config)
        if changed:
            await self._check_no_job_is_stranded(config)
        access = {
            site.name: old_access[site.name].changed_to(site) if site.name in old_access else Access(site)
            for site in config.sites()
        }
        self._intake.reconfigure(config)
        self._config, self._stores, self._access = config, stores, access
        self._api.reconfigure(config, _validator(access), RequirementsCache(), stores)
        self._site_queues.reconfigure(config)
        # Services read their settings as they start, and starting again from the database is always safe.
        outdated = [relay.LEASE, PLANNER, janitor.LEASE] if changed else []
        for name, before in old_access.items():
            if name not in access or changes.for_services(old, name) != changes.for_services(config, name):
                outdated.append(name)
            if name not in access or access[name].shells is not before.shells:
                asyncio.get_running_loop().call_later(HANDOVER, before.close)
        self._leases.replace(self._services(self._database_id), outdated)

    def _services(self, database_id: str) -> list[dict[str, Service]]:
        config, database = self._config, self._database
        sites: dict[str, Service] = {
            name: partial(
                service.serve,
                config,
                self._stores,
                self._site_queues,
                access,
                database,
                self._written,
                database_id,
            )
            for name, access in self._access.items()
        }
        singles: dict[str, Service] = {
            relay.LEASE: partial(relay.run, config, database, self._written),
            PLANNER: partial(planner.serve, config, database, self._written),
            janitor.LEASE: lambda _, stop: janitor.run(config, database, stop),
        }
        return [sites, singles]

    def _given_up(self, lease: str) -> None:
        if access := self._access.get(lease):
            access.close()

    def _pinned(self) -> set[str]:
        return {name for name, access in self._access.items() if access.relayed_login.binds_site}

    async def _work(self, database_id: str) -> None:
        stop = self.stop
        manager = self._leases = LeaseManager(
            self._database, self._written, self._services(database_id), self._given_up, self._pinned
        )
        log.info(
            "worker started",
            worker=manager.name,
            namespace=self._config.namespace,
            rabbitmq=connection.address(self._config.amqp_url),
            database=self._database.address,
        )
        async with asyncio.TaskGroup() as group:
            following = group.create_task(retry("event streams", self._event_log.run, stop))
            wakeups = group.create_task(retry("wake-ups", self._database.listen, stop))
            site_queues = group.create_task(retry("site queues", self._site_queues.run, stop))
            renewing = group.create_task(retry("leases", manager.run, stop))
            consuming = group.create_task(retry("intake", partial(self._intake.run, database_id, stop), stop))
            reloading = group.create_task(self._reloader.run())
            await stop.wait()
            log.info("worker stopping", worker=manager.name)
            reloading.cancel()
            renewing.cancel()
            timeout = STOP_TIMEOUT_WITH_OTHERS if manager.others else STOP_TIMEOUT_ALONE
            # A batch that is being stored takes moments, and its events should go out before the relay stops.
            await asyncio.wait([consuming], timeout=timeout / 8)
            await manager.hand_back(relay.LEASE, timeout)
            consuming.cancel()
            site_queues.cancel()
            following.cancel()
            wakeups.cancel()
        log.info("worker stopped", worker=manager.name)


def _validator(access: Mapping[str, Access]) -> Validator:
    return lambda site, job: launch_plan.trial(access[site.name].executor, job).max_running


async def run(config: Config, file: Path | None = None) -> None:
    """Raises a ConfigError for what an operator must mend."""
    internals.tolerate_undecodable_properties()
    worker = Worker(config, file)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, worker.stop.set)
    try:
        await worker.run()
    except* FATAL as group:
        raise ConfigError(str(next(causes(group)))) from None
