"""All the duties of a site's lease holder, for as long as it holds the lease."""

import asyncio
import copy
from collections.abc import Callable, Coroutine, Mapping
from functools import partial

from broker.config import Config
from broker.executors.filestore import FileStore
from broker.rules import homes, tries
from broker.rules.homes import Home
from broker.rules.tracked import Phase
from broker.sites import answers, control, home, logs
from broker.sites.cancel import Cancel
from broker.sites.closing import Closing
from broker.sites.collecting import Collecting
from broker.sites.context import Access, Context
from broker.sites.dispatch import Dispatch
from broker.sites.inventory import Lister
from broker.sites.inventory_stuck import Stuck
from broker.sites.ledger import Ledger, after_replay
from broker.sites.reconciling import Reconciling
from broker.sites.staging import Staging
from broker.sites.transfers import Transfers
from broker.sites.watch import Watch
from broker.store import spools
from broker.store.database import Database
from broker.store.leases import Lease
from broker.store.serials import Written

Duty = Callable[[], Coroutine[None, None, None]]


def _duties(
    context: Context, stores: Mapping[str, FileStore], reconciling: Reconciling, recorded: Home | None
) -> list[Duty]:
    """Made before the jobs are loaded, so that each duty hears of those that concern it."""
    dispatch, closing = Dispatch(context), Closing(context)
    transfers = Transfers(context, stores)
    transfers.serve(Phase.STAGING, Staging(context, transfers).stage)
    transfers.serve(Phase.COLLECTING, Collecting(context, transfers).collect)
    reader = logs.Reader(context)
    lister = Lister(context)
    handlers: dict[str, answers.Handler] = {"explain": lister.dry_run, "logs": reader.answer}

    async def when_ready(duty: Duty) -> None:
        await reconciling.ready.wait()
        await duty()

    async def transfer() -> None:
        collecting = context.ledger.in_phase[Phase.COLLECTING]
        if home.login_changed(context.site, recorded) or (collecting and recorded is None):
            await reconciling.ready.wait()
        await transfers.run()

    # These would draw wrong conclusions from the wrong spool, or from a store that is behind it.
    on_the_spool: list[Duty] = [
        dispatch.begin_sending,
        Watch(context).run,
        Cancel(context).run,
        lambda: control.run(context),
        closing.seal,
        closing.measure,
        closing.sweep,
    ]
    return [
        context.ledger.keep,
        context.mailbox.receive,
        context.mailbox.follow_moves,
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
        lambda: answers.run(context, handlers),
    ]


async def serve(
    config: Config,
    stores: Mapping[str, FileStore],
    access: Access,
    database: Database,
    written: Written,
    store_id: str,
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
        if unreported or any(map(tries.may_exist, await database.read(spools.open_jobs, lease.name))):
            access = copy.copy(access)
            access.site = home.with_recorded_spool(access.site, recorded)
    context = Context(config, access, Ledger(database, lease, written), store_id)
    reconciling = Reconciling(context, recovery, record)
    duties = _duties(context, stores, reconciling, recorded)
    if context.settings.spool != wanted:
        duties.append(partial(_leave_old_spool, context, reconciling, wanted, stop))
    await context.ledger.load()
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
    for job in context.ledger.in_phase[Phase.READY].values():
        if job.staged and (moved or job.workdir_root is None) and not tries.may_exist(job):
            job.staged = False
            context.ledger.touch(job)


async def _leave_old_spool(
    context: Context, reconciling: Reconciling, wanted: str, stop: asyncio.Event
) -> None:
    """End the service once the old spool has no job, so that it starts again with the new one."""
    await reconciling.ready.wait()
    jobs = context.ledger.jobs.values()
    context.log.warning(
        "the old spool stays in use until it has no job",
        spool=context.settings.spool,
        wanted=wanted,
        jobs=homes.named(home.sent(list(jobs))),
    )
    while any(map(tries.may_exist, jobs)):
        await asyncio.sleep(1)
    stop.set()
