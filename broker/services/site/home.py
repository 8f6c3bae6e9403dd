"""Making sure that the spool and scheduler which the settings lead to are those that have the site's jobs."""

from collections.abc import Sequence

from msgspec.structs import replace

from broker.config import Site
from broker.executors.interface import Executor, RunCommand
from broker.jobs import homes
from broker.jobs.homes import Home
from broker.jobs.model import JobRecord, Owned
from broker.jobs.phases import Phase
from broker.spool import folders
from broker.spool.directory import Spool

_SAMPLE = 500


def sent(jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """The unfinished jobs that the scheduler may have."""
    return [job for job in jobs if not job.state.final and job.may_exist]


def with_recorded_spool(site: Site, recorded: Home) -> Site:
    """A job's wrapper writes to the spool that it was submitted with, whatever the settings say later."""
    return replace(site, settings=replace(site.settings, spool=recorded.spool))


def login_changed(site: Site, recorded: Home | None) -> bool:
    """Whether the settings name another host, port or user than the one that was recorded."""
    settings = site.settings
    return recorded is not None and (
        (settings.host, settings.port) != (recorded.host, recorded.port)
        or settings.user not in (None, recorded.user)
    )


def current(site: Site, spool: Spool) -> Home:
    """This is known only once a shell has been opened on the login node."""
    settings, login = site.settings, spool.shells.login_info
    return Home(settings.host, settings.port, settings.spool, login.user, login.absolute(settings.spool))


async def problem(
    site: Site,
    spool: Spool,
    executor: Executor,
    query: RunCommand,
    recorded: Home | None,
    jobs: Sequence[JobRecord],
) -> str | None:
    """Why the `sent` jobs cannot be followed from here. Another login node of their cluster will do.

    The first release recorded no home, so its jobs are judged by their folders alone.
    """
    async with spool.shells.shell():
        pass
    here = current(site, spool)
    if not jobs or here == recorded:
        return None
    submitted = [(job, one) for job in jobs for one in job.allocations if one.native_id]
    if recorded and (recorded.user, recorded.path) != (here.user, here.path):
        at_home = False
    elif submitted:
        at_home = await folders.has_any(spool, [one.uid for _, one in submitted[-_SAMPLE:]])
    else:
        at_home = bool((await folders.state(spool)).epochs)
    if at_home and recorded and recorded.host != here.host:
        at_home = await _same_scheduler(spool, executor, query, submitted)
    if at_home:
        return None
    was = f"went to {recorded}, and " if recorded else ""
    return f"{homes.named(jobs)} {was}cannot be found at {here}"


async def _same_scheduler(
    spool: Spool, executor: Executor, query: RunCommand, submitted: Sequence[Owned]
) -> bool:
    """Whether this login node's scheduler is the one that has the jobs.

    Two clusters may share a file system, so finding the jobs' folders does not prove that.
    """
    known = [one.native_id or "" for _, one in submitted if not one.share]
    rows = await executor.queue(query, spool.prefix, known)
    if any(row.tag and row.tag.startswith(spool.prefix) for row in rows):
        return True
    ended = {record.uid for record in await spool.wrapper_records() if record.exit}
    ended |= {attempt.allocation for job, _ in submitted for attempt in job.attempts if attempt.exit}
    return all(one.phase is not Phase.LIVE or one.uid in ended for _, one in submitted)
