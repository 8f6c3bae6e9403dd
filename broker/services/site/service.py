"""Running the services of a site for as long as its lease is held. `routing.py` says how they connect."""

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
from broker.jobs import homes
from broker.jobs.homes import Home
from broker.jobs.phases import Phase
from broker.jobs.transfers import stage_again_if_moved
from broker.messages.requests import Explain, Logs
from broker.services.site import home, log_reader, queries, sweeper
from broker.services.site.admission import Admission
from broker.services.site.canceller import Canceller
from broker.services.site.context import Access, Context
from broker.services.site.controller import Controller
from broker.services.site.finalizer import Finalizer
from broker.services.site.inventory_refresh import InventoryRefresher
from broker.services.site.limits import Limits
from broker.services.site.mover import Mover
from broker.services.site.poller import Poller
from broker.services.site.pools.feeder import Feeder
from broker.services.site.pools.intake import PoolIntake
from broker.services.site.restore import Reconciler
from broker.services.site.retrier import Retrier
from broker.services.site.routing import Router
from broker.services.site.stuck import Stuck
from broker.services.site.submitter import Submitter
from broker.services.site.transfers.inputs import Staging
from broker.services.site.transfers.outputs import Collecting
from broker.services.site.transfers.runner import Transfers
from broker.services.table import PersistentJobTable, after_replay
from broker.staging.stores.interface import FileStore

Service = Callable[[], Coroutine[None, None, None]]


def _services(
    context: Context,
    stores: Mapping[str, FileStore],
    queues: SiteQueues,
    reconciler: Reconciler,
    recorded: Home | None,
) -> list[Service]:
    admission, finalizer = Admission(context), Finalizer(context)
    canceller, controller, inventory = Canceller(context), Controller(context), InventoryRefresher(context)
    submitter = Submitter(context, Limits(context, admission, inventory))
    transfers = Transfers(context, stores)
    transfers.serve(Phase.STAGING, Staging(context, transfers).stage)
    transfers.serve(Phase.COLLECTING, Collecting(context, transfers).collect)
    retrier, mover = Retrier(context), Mover(context)
    intake, feeder = PoolIntake(context), Feeder(context, admission)
    router = Router(
        *(context, admission, transfers, submitter, canceller, controller, finalizer, inventory, retrier),
        *(mover, intake, feeder),
    )
    reader = log_reader.Reader(context)
    handlers: Handlers = {Explain: inventory.dry_run, Logs: reader.answer}

    async def when_ready(service: Service) -> None:
        await reconciler.ready.wait()
        await service()

    async def transfer() -> None:
        collecting = context.table.in_phase[Phase.COLLECTING]
        if home.login_changed(context.site, recorded) or (collecting and recorded is None):
            await reconciler.ready.wait()
        await transfers.run()

    # These would draw wrong conclusions from the wrong spool, or from a database that is behind it.
    on_the_spool: list[Service] = [
        submitter.begin_sending,
        Poller(context).run,
        intake.run,
        feeder.run,
        canceller.run,
        controller.run,
        retrier.run,
        mover.run,
        mover.watch_queue_times,
        mover.leave_drained_cluster,
        finalizer.seal,
        finalizer.measure,
        partial(sweeper.run, context),
    ]
    return [
        partial(context.table.keep, router.route),
        context.arrivals.receive,
        context.health.probe,
        context.health.report,
        context.health.watch_job_faults,
        reconciler.run,
        context.gate.run,
        partial(context.gate.budgets.run, inventory.size),
        admission.run,
        admission.recount,
        submitter.run,
        *(partial(when_ready, service) for service in on_the_spool),
        inventory.run,
        Stuck(context, inventory).run,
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
    """Services wait out the cluster's faults. Any other fault ends them all, to restart from the database."""
    if not (recovery := await after_replay(database, stop)):
        return
    record = (await database.read(spools.records))[lease.name]
    recorded, wanted = record.home, access.site.settings.spool
    if recorded and recorded.spool != wanted:
        unreported = recovery.reconciling and record.reconciled != recovery.number
        if unreported or any(job.may_exist for job in await database.read(spools.open_jobs, lease.name)):
            access = copy.copy(access)
            access.site = home.with_recorded_spool(access.site, recorded)
    context = Context(config, access, PersistentJobTable(database, lease, written), database_id)
    reconciler = Reconciler(context, recovery, record)
    services = _services(context, stores, queues, reconciler, recorded)
    if context.settings.spool != wanted:
        services.append(partial(_leave_old_spool, context, reconciler, wanted, stop))
    await context.gate.refresh()
    await context.table.load()
    stage_again_if_moved(context.table, home.login_changed(context.site, recorded))
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(service()) for service in services]
        await stop.wait()
        await context.drain()
        for task in tasks:
            task.cancel()


async def _leave_old_spool(
    context: Context, reconciler: Reconciler, wanted: str, stop: asyncio.Event
) -> None:
    """End the service once the old spool has no job, so that it starts again with the new one."""
    await reconciler.ready.wait()
    jobs = context.table.jobs.values()
    context.log.warning(
        "the old spool stays in use until it has no job",
        spool=context.settings.spool,
        wanted=wanted,
        jobs=homes.named(home.sent(list(jobs))),
    )
    while any(job.may_exist for job in jobs):
        await asyncio.sleep(1)
    stop.set()
