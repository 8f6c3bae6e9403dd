"""Giving a job to a site, taking it back, and reporting that it can never start there."""

from broker.jobs import moves, views
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.events import JobStuck


def choose_cluster(job: JobRecord, cluster: str, queue: str | None, why: str) -> None:
    job.cluster, job.placed_queue, job.placement = cluster, queue, why


def send_to(table: JobTable, job: JobRecord, site: str) -> None:
    """Its wait at the planner is over, so the message that explained the wait is cleared."""
    table.set_message(job, None)
    table.hand_over(job, site)


def can_withdraw(job: JobRecord) -> bool:
    """Whether the broker chose the job's cluster, and no submission can have made a job there."""
    unsent = job.phase in (Phase.READY, Phase.STAGING) and not job.may_exist and not job.counts
    return unsent and moves.placed_by_broker(job) and not (job.native_id or job.moving or job.awaits_retry)


def withdraw(table: JobTable, job: JobRecord, cause: str) -> None:
    """Give the job back to the planner, to be placed again."""
    moves.leave(table, job, None, f"leaving {job.cluster}: {cause}")


def set_stuck(table: JobTable, job: JobRecord, why: str | None) -> bool:
    """Record why a job can never start, or that it now can. Returns whether this made an event."""
    changed = bool(why) and not job.stuck
    if why and changed:
        table.announce(JobStuck(message=why, **views.about(job, table.clock())), job)
    if why != job.stuck:
        job.stuck = why
        table.touch(job)
    return changed
