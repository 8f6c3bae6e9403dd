"""All the duties of a site's lease holder, for as long as it holds the lease."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping

from broker.config import Config
from broker.executors.filestore import FileStore
from broker.rules.tracked import Phase
from broker.sites import answers, control, logs
from broker.sites.cancel import Cancel
from broker.sites.closing import Closing
from broker.sites.collecting import Collecting
from broker.sites.context import Access, Context
from broker.sites.dispatch import Dispatch
from broker.sites.inventory import Lister
from broker.sites.inventory_stuck import Stuck
from broker.sites.ledger import Ledger
from broker.sites.staging import Staging
from broker.sites.transfers import Transfers
from broker.sites.watch import Watch
from broker.store.database import Database
from broker.store.leases import Lease

Duty = Callable[[], Coroutine[None, None, None]]


def _duties(context: Context, stores: Mapping[str, FileStore]) -> list[Duty]:
    """Made before the jobs are loaded, so that each duty hears of those that concern it."""
    dispatch, closing = Dispatch(context), Closing(context)
    transfers = Transfers(context, stores)
    transfers.serve(Phase.STAGING, Staging(context, transfers).stage)
    transfers.serve(Phase.COLLECTING, Collecting(context, transfers).collect)
    reader = logs.Reader(context)
    lister = Lister(context)
    handlers: dict[str, answers.Handler] = {"explain": lister.dry_run, "logs": reader.answer}
    return [
        context.ledger.keep,
        context.mailbox.receive,
        context.mailbox.follow_moves,
        context.health.probe,
        context.health.report,
        dispatch.admission.run,
        dispatch.run,
        Watch(context).run,
        Cancel(context).run,
        lambda: control.run(context),
        closing.seal,
        closing.measure,
        closing.sweep,
        lister.run,
        Stuck(context, lister).run,
        reader.run,
        transfers.run,
        lambda: answers.run(context, handlers),
    ]


async def serve(
    config: Config,
    stores: Mapping[str, FileStore],
    access: Access,
    database: Database,
    store_id: str,
    lease: Lease,
    stop: asyncio.Event,
) -> None:
    """A duty waits out the cluster's faults. Any other fault ends them all, to start again from the store."""
    context = Context(config, access, Ledger(database, lease), store_id)
    duties = _duties(context, stores)
    await context.ledger.load()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(duty()) for duty in duties]
        await stop.wait()
        await context.drain()
        for task in tasks:
            task.cancel()
