"""After a restore: returning each job to the site that has it, or letting it start afresh if none can."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import sqlalchemy as sa
import structlog
from more_itertools import chunked

from broker.config import Config
from broker.database import commits, controls, jobs, restores, spools, sql, wakeups
from broker.database import sites as site_rows
from broker.database.engine import Database
from broker.database.leases import Lease
from broker.executors import launch_plan
from broker.executors.registry import executor_for
from broker.jobs import closing, endings, restoring
from broker.jobs.cancels import CANCELLED
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.jobs.restoring import LOST_REQUEST, Finding
from broker.jobs.table import JobTable
from broker.messages.job import Job
from broker.messages.states import Refusal
from broker.services.planner.requests import PAGE_JOBS, pages

log = structlog.get_logger()

_SEND_AGAIN = "the database was restored, and lacks this job's request; send the request again"


async def run(config: Config, database: Database, lease: Lease, number: int) -> None:
    decided: dict[int, tuple[bool, bool]] = {}
    awaited: set[str] | None = None
    down: set[str] = set()
    with database.wakeups.listen(wakeups.RESTORE, wakeups.HEALTH) as wakeup:
        while True:
            began = time.monotonic()
            before, awaited = awaited, await database.read(_unreported, config)
            were_down, down = down, await database.read(_unreachable)
            if (down ^ were_down) & awaited:
                decided.clear()
            if awaited != before:
                decided.clear()
                if not awaited and await database.write(restores.finish, number):
                    log.info("every site has been reconciled with the restored database")
            set_aside = await database.read(restores.set_aside)
            listing = time.monotonic() - began
            changed = sorted(pk for pk, facts in set_aside.items() if decided.get(pk) != facts)
            for page in chunked(changed, PAGE_JOBS):
                await database.write(_decide_page, config, lease, page, awaited)
            decided = set_aside
            # However many jobs wait for a site that is down, listing them takes a bounded share of the time.
            await asyncio.sleep(4 * listing)
            await wakeup.wait()


def _unreported(db: sa.Connection, config: Config) -> set[str]:
    return spools.unreported(db, config, restores.state(db))


def _unreachable(db: sa.Connection) -> set[str]:
    return {name for name, status in site_rows.statuses(db).items() if status.cause}


def _decide_page(
    db: sa.Connection, config: Config, lease: Lease, pks: Sequence[int], awaited: set[str]
) -> None:
    recovery = restores.state(db, "update")
    table = JobTable(time.time)
    found = jobs.by_pk(db, list(restores.among_set_aside(db, pks)))
    findings = restores.findings(db, [job.uid for job in found])
    cancelled, unreachable = controls.cancelled(db, pks), _unreachable(db)
    for page in pages(found):
        specs = jobs.requests(db, [job.pk for job in page])
        for job in page:
            restoring.set_aside(job)  # The restore changed only the column, and not the record.
            table.add(job)
            # `recovery.number` is the time at which the restore was noticed. A job accepted after that cannot
            # have made a move that the database lost, so it does not wait for unrelated sites.
            is_new = job.accepted_at >= recovery.number + 1
            _decide(
                table,
                config,
                job,
                specs[job.pk],
                findings.get(job.uid, {}),
                awaited,
                unreachable if is_new else (),
                job.pk in cancelled,
            )
            if job.phase is Phase.NEW:
                if job.counts:
                    indexes = _indexes(config, job, job.current(specs[job.pk]))
                    restoring.complete_tasks(table, job, jobs.tasks_of(db, job.pk), indexes)
                if recovery.journal_gap:
                    restoring.skip_seqs(table, job)
                restoring.step_back(table, job)
    commits.write(db, lease, commits.Commit(table.changes))
    restores.drop_findings(db, [job.uid for job in found if job.phase is not Phase.RESTORED])
    if table.in_phase[Phase.RETURNED]:
        sql.wake(db, wakeups.RESTORE)
    sql.wake(db, wakeups.EVERY_SITE)  # Control requests may wait for jobs that have now ended.


def _decide(
    table: JobTable,
    config: Config,
    job: JobRecord,
    spec: Job,
    findings: Mapping[str, Finding],
    awaited: Collection[str],
    not_needed: Collection[str],
    cancelled: bool,
) -> None:
    sites = {site.name: site for site in config.sites()}
    lost = spec == LOST_REQUEST
    if not lost:
        restoring.take_request(job, spec)
    findings = restoring.current_findings(table, job, findings)
    bound = job.site if restoring.is_bound(job) else None
    site = bound or next((name for name, one in findings.items() if one.certain), None)
    possible = [site] if site else _candidates(config, job, job.current(spec))
    # A move that the database has lost may have taken the job to any of the tenant's clusters.
    everywhere = {job.site} & sites.keys() if job.internal else {one.name for one in config.sites(job.tenant)}
    if site in findings and findings[site].stopped and not job.state.final:
        possible = sorted({*possible, *everywhere})
    elif site is None:
        possible = sorted({*possible, *everywhere.difference(not_needed)})
    if missing := sorted(name for name in possible if name in awaited or name not in sites):
        _wait(
            table,
            job,
            f"the database was restored; waiting to hear from {', '.join(missing)} what became of it",
        )
        return
    finished = job.state.final or any(one.finished for one in findings.values())
    # Without its request, a job can be followed only if it is under way and its end is all there is to do.
    withdrawn = site in findings and findings[site].withdrawn
    if lost and not finished and (site is None or withdrawn or job.has_outputs or job.counts):
        if cancelled and (not (site or findings) or (withdrawn and not job.counts)):
            endings.end(table, job, job, CANCELLED)
            closing.let_go(table, job)
        else:
            _wait(table, job, _SEND_AGAIN)
    elif site := site or next((name for name, one in findings.items() if one.possible), None):
        restoring.return_to(table, job, site, sites[site].cluster if site in sites else job.cluster)
    elif job.state.final:
        closing.let_go(table, job)
    elif job.cancelling or job.internal:  # A pool asks for a new allocation if it still needs one.
        endings.end(table, job, job, CANCELLED)
    else:
        claimed = max((one.submissions for one in findings.values()), default=0)
        restoring.start_afresh(table, job, job.current(spec).cluster, claimed)


def _indexes(config: Config, job: JobRecord, spec: Job) -> Sequence[int]:
    """A script's directives can make an array too, so a scheduler that takes the request must tell."""
    for site in config.sites(job.tenant):
        with suppress(Refusal):
            if indexes := launch_plan.validate(executor_for(site.settings), spec):
                return indexes
    return spec.array.values() if spec.array else ()


def _candidates(config: Config, job: JobRecord, spec: Job) -> list[str]:
    """The sites that the job could have gone to."""
    return [
        site.name
        for site in config.sites(job.tenant)
        if spec.cluster in (None, site.cluster) and spec.selector.items() <= site.settings.labels.items()
    ]


def _wait(table: JobTable, job: JobRecord, why: str) -> None:
    if not job.state.final:
        table.set_message(job, why)
