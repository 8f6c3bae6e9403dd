"""Removing the folders of long-finished jobs from the spool."""

import asyncio
import time

from more_itertools import chunked

from broker.database import retention
from broker.services.site.context import Context
from broker.spool.directory import EXPIRY
from broker.ssh.login import SshError


async def run(context: Context) -> None:
    database = context.database
    keep, strays_due = context.config.retention_days * 86400, 0.0
    while True:
        await asyncio.sleep(min(600, keep / 2))
        # A submission's claim must outlast any delayed batch that could still send that submission again.
        before = time.time() - max(keep, 2 * EXPIRY)
        try:
            while jobs := await database.read(retention.to_sweep, context.site.name, before):
                uids = {one.uid for job in jobs for one in job.allocations} | {job.uid for job in jobs}
                if not await context.spool.sweep(sorted(uids)):
                    break
                await database.write(retention.mark_swept, context.table.lease, [job.pk for job in jobs])
            if time.time() > strays_due:
                strays_due = time.time() + min(86400, keep)  # It looks at every folder, so it runs rarely.
                await _sweep_strays(context, time.time() - before)
        except SshError as error:
            context.report_error("sweep the spool", error)


async def _sweep_strays(context: Context, age: float) -> None:
    """Remove the folders that the database does not lead to, such as those of jobs that went elsewhere."""
    for some in chunked(await context.spool.untouched(age), retention.BATCH):
        await context.spool.sweep([uid for uid in some if uid not in context.table.allocations])
