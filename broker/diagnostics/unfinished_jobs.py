"""Checking that the settings still lead to every unfinished job."""

import asyncio
from collections.abc import Awaitable, Collection
from contextlib import suppress

import sqlalchemy as sa

from broker.config import Config, Site
from broker.database import restores, spools, tables
from broker.database.engine import DatabaseUnavailable, open_database
from broker.diagnostics.findings import Report
from broker.diagnostics.servers import DatabaseId
from broker.executors.interface import SchedulerError
from broker.jobs import homes
from broker.jobs.homes import Home
from broker.jobs.model import JobRecord
from broker.services.site import home
from broker.services.site.context import Access
from broker.spool.directory import Spool
from broker.ssh.login import SshError


async def run(
    report: Report, settings: Config, checked: Awaitable[DatabaseId], clusters: Collection[str]
) -> None:
    if not (database_id := await checked):
        return
    database = open_database(settings.database_url)
    try:
        for name, jobs in (await database.read(spools.stranded, settings)).items():
            report.fail("site", homes.stranded(name, jobs), homes.remedy(name))
        recorded, awaited = await database.read(_recorded, settings)
        sites = [site for site in settings.sites() if not clusters or site.cluster in clusters]
        sent = [
            (site, home.sent(await database.read(spools.open_jobs_in_any_schema, site.name)))
            for site in sites
        ]
    except DatabaseUnavailable as error:
        report.fail("database", str(error), "Run the check again.")
        return
    finally:
        await database.close()
    for name in awaited:
        remedy = (
            f"Jobs that could have run there wait. If it is gone for good, run `hpc-broker give-up {name}`."
        )
        report.warn("restore", f"the database was restored, and {name} has yet to be reconciled", remedy)
    await asyncio.gather(
        *(
            _site(report, settings, database_id, site, recorded.get(site.name), jobs)
            for site, jobs in sent
            if jobs
        )
    )


def _recorded(db: sa.Connection, settings: Config) -> tuple[dict[str, Home | None], list[str]]:
    """Where jobs live, and the sites that a restore waits for. A check does not migrate the database."""
    if not sa.inspect(db).has_table(tables.spools.name):
        return {}, []
    found = {name: record.home for name, record in spools.records(db).items()}
    return found, sorted(spools.unreported(db, settings, restores.state(db)))


async def _site(
    report: Report,
    settings: Config,
    database_id: str,
    site: Site,
    recorded: Home | None,
    jobs: list[JobRecord],
) -> None:
    wanted, site = site.settings.spool, home.with_recorded_spool(site, recorded) if recorded else site
    access = Access(site)
    spool = Spool(site, access.shells, access.executor, database_id, settings.namespace, 0)
    spool.in_use = lambda: True  # This keeps a check from creating a spool that is missing.
    try:
        with suppress(SshError, SchedulerError):  # The cluster's own check says what is wrong.
            if why := await home.problem(site, spool, access.executor, spool.run, recorded, jobs):
                report.fail("spool", why, homes.remedy(site.name))
            elif recorded and recorded.path != access.shells.login_info.absolute(wanted):
                report.fail(
                    "spool",
                    f"{site.name} cannot change to {wanted} while {recorded.path} has {homes.named(jobs)}",
                    "Keep the old spool. Workers use it, for new jobs too, until a moment when it has none.",
                )
    finally:
        access.shells.close()
