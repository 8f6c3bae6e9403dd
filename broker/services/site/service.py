"""All the duties of a site's lease holder, for as long as it holds the lease."""

import asyncio
import copy
from collections.abc import Callable, Coroutine, Mapping
from functools import partial

from broker.amqp.site_queues import Handlers, SiteQueues
from broker.config import Config
from broker.database import spools
from broker.database.engine import Database
from broker.database.leases import Lease
from broker.database.serials import Written
from broker.jobs import homes, submissions
from broker.jobs.homes import Home
from broker.jobs.model import Phase
from broker.messages.requests import Explain, Logs
from broker.services.site import controller, home, log_reader, queries
from broker.services.site.cancel import Canceller
from broker.services.site.context import Access, Context
from broker.services.site.finalizer import Finalizer
from broker.services.site.inventory_refresh import InventoryRefresher
from broker.services.site.poller import Poller
from broker.services.site.restore import Reconciling
from broker.services.site.stuck import Stuck
from broker.services.site.submitter import Submitter
from broker.services.site.transfers.inputs import Staging
from broker.services.site.transfers.outputs import Collecting
from broker.services.site.transfers.runner import Transfers
from broker.services.table import PersistentJobTable, after_replay
from broker.staging.stores.interface import FileStore

Duty = Callable[[], Coroutine[None, None, None]]


def _duties(
    context: Context,
    stores: Mapping[str, FileStore],
    queues: SiteQueues,
    reconciling: Reconciling,
    recorded: Home | None,
) -> list[Duty]:
    """Made before the jobs are loaded, so that each duty hears of those that concern it."""
    dispatch, closing = Submitter(context), Finalizer(context)
    transfers = Transfers(context, stores)
    transfers.serve(Phase.STAGING, Staging(context, transfers).stage)
    transfers.serve(Phase.COLLECTING, Collecting(context, transfers).collect)
    reader = log_reader.Reader(context)
    lister = InventoryRefresher(context)
    handlers: Handlers = {Explain: lister.dry_run, Logs: reader.answer}

    async def when_ready(duty: Duty) -> None:
        await reconciling.ready.wait()
        await duty()

    async def transfer() -> None:
        collecting = context.table.in_phase[Phase.COLLECTING]
        if home.login_changed(context.site, recorded) or (collecting and recorded is None):
            await reconciling.ready.wait()
        await transfers.run()

    # These would draw wrong conclusions from the wrong spool, or from a store that is behind it.
    on_the_spool: list[Duty] = [
        dispatch.begin_sending,
        Poller(context).run,
        Canceller(context).run,
        lambda: controller.run(context),
        closing.seal,
        closing.measure,
        closing.sweep,
    ]
    return [
        context.table.keep,
        context.arrivals.receive,
        context.arrivals.follow_moves,
        context.health.probe,
        context.health.report,
        reconciling.run,
        dispatch.admission.run,
        dispatch.run,
        *(partial(when_ready, duty) for duty in on_the_spool),
        lister.run,
        Stuck(context, lister).run,
        reader.run,
        transfer,
        lambda: queries.run(context, queues, handlers),
    ]


async def serve(
    config: Config,
    stores: Mapping[str, FileStore],
    queues: SiteQueues,
    access: Access,
    database: Database,
    written: Written,
    database_id: str,
    lease: Lease,
    stop: asyncio.Event,
) -> None:
    """A duty waits out the cluster's faults. Any other fault ends them all, to start again from the store."""
    if not (recovery := await after_replay(database, stop)):
        return
    record = (await database.read(spools.records))[lease.name]
    recorded, wanted = record.home, access.site.settings.spool
    if recorded and recorded.spool != wanted:
        unreported = recovery.reconciling and record.reconciled != recovery.number
        if unreported or any(map(submissions.may_exist, await database.read(spools.open_jobs, lease.name))):
            access = copy.copy(access)
            access.site = home.with_recorded_spool(access.site, recorded)
    context = Context(config, access, PersistentJobTable(database, lease, written), database_id)
    reconciling = Reconciling(context, recovery, record)
    duties = _duties(context, stores, queues, reconciling, recorded)
    if context.settings.spool != wanted:
        duties.append(partial(_leave_old_spool, context, reconciling, wanted, stop))
    await context.table.load()
    _stage_again_if_moved(context, recorded)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(duty()) for duty in duties]
        await stop.wait()
        await context.drain()
        for task in tasks:
            task.cancel()


def _stage_again_if_moved(context: Context, recorded: Home | None) -> None:
    """Inputs may have gone to another login, and the first release did not record where it put them."""
    moved = home.login_changed(context.site, recorded)
    for job in context.table.in_phase[Phase.READY].values():
        if job.staged and (moved or job.workdir_root is None) and not submissions.may_exist(job):
            job.staged = False
            context.table.touch(job)


async def _leave_old_spool(
    context: Context, reconciling: Reconciling, wanted: str, stop: asyncio.Event
) -> None:
    """End the service once the old spool has no job, so that it starts again with the new one."""
    await reconciling.ready.wait()
    jobs = context.table.jobs.values()
    context.log.warning(
        "the old spool stays in use until it has no job",
        spool=context.settings.spool,
        wanted=wanted,
        jobs=homes.named(home.sent(list(jobs))),
    )
    while any(map(submissions.may_exist, jobs)):
        await asyncio.sleep(1)
    stop.set()
