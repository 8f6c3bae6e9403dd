"""Removing the folders of long-finished jobs from the spool, and archiving their working directories."""

import asyncio
import time

from more_itertools import chunked

from broker.config import ALL_TENANTS
from broker.database import retention
from broker.services.site.context import Context
from broker.spool import archive, pools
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
                if runners := [job.uid for job in jobs if job.internal]:
                    await pools.remove(context.spool, runners)
                if not await context.spool.sweep(sorted(uids)):
                    break
                await database.write(retention.mark_swept, context.table.lease, [job.pk for job in jobs])
            if time.time() > strays_due:
                strays_due = time.time() + min(86400, keep)  # It looks at every folder, so it runs rarely.
                await _sweep_strays(context, time.time() - before)
                for tenant in context.config.tenant_names(ALL_TENANTS):
                    if any(site.name == context.site.name for site in context.config.sites(tenant)):
                        await _archive_workdirs(context, tenant, time.time() - before)
        except SshError as error:
            context.report_error("sweep the spool", error)


async def _sweep_strays(context: Context, age: float) -> None:
    """Remove the folders that the database does not lead to, such as those of jobs that went elsewhere."""
    for some in chunked(await context.spool.untouched(age), retention.BATCH):
        await context.spool.sweep([uid for uid in some if uid not in context.table.allocations])


async def _archive_workdirs(context: Context, tenant: str, age: float) -> None:
    """If the tenant has more than `max_workdirs` default working directories, move the oldest aside.

    Users rely on a directory's path, so it moves only if the database knows that its job is past retention.
    """
    spool, settings = context.spool, context.settings
    folder = spool.shells.login_info.absolute(spool.workdirs(tenant, settings.workdir_root))
    names = await archive.names(spool, folder)
    if (excess := len(names) - settings.max_workdirs) <= 0:
        return
    ended: dict[str, float] = {}
    for some in chunked(names, retention.BATCH):
        ended |= await context.database.read(retention.swept_among, tenant, some)
    # A job may name an earlier job's directory as its `workdir`, to go on from the files there.
    in_use = {
        job.paths.workdir.removeprefix(f"{folder}/").partition("/")[0]
        for job in context.table.jobs.values()
        if job.paths
    }
    oldest = sorted(ended.keys() - in_use, key=ended.__getitem__)[:excess]
    errors = [
        await archive.move(spool, folder, {job_id: ended[job_id] for job_id in some}, age)
        for some in chunked(oldest, retention.BATCH)
    ]
    if error := next(filter(None, errors), None):
        context.report_error("archive working directories", SshError(error))
