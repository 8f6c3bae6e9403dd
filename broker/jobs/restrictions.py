"""Drains and pauses, and what they mean for a job that has yet to be submitted."""

from msgspec import Struct

from broker.jobs import submissions
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.operations import Restriction


class Restrictions(Struct, frozen=True):
    drains: dict[str, Restriction] = {}  # By cluster.
    pauses: dict[str, Restriction] = {}  # By tenant.

    def drained(self, cluster: str | None) -> str | None:
        return _described(f"the cluster {cluster} is drained", self.drains.get(cluster or ""))

    def paused(self, tenant: str) -> str | None:
        return _described(f"the tenant {tenant} is paused", self.pauses.get(tenant))

    def obstacle(self, tenant: str, cluster: str | None) -> str | None:
        """Why the tenant's jobs may not be submitted to the cluster, if they may not."""
        if not self.drains and not self.pauses:
            return None
        return self.paused(tenant) or self.drained(cluster)


def _described(words: str, restriction: Restriction | None) -> str | None:
    if restriction is None:
        return None
    return f"{words}: {restriction.reason}" if restriction.reason else words


def can_be_kept(job: JobRecord) -> bool:
    """Whether a drain, a pause or a budget may keep the job back.

    A submission that is open must go on, because sending it again is the only way to get its result.
    """
    stopped = job.outcome or job.cancelling or job.moving
    return not stopped and not any(one.phase is Phase.SENDING for one in job.allocations)


def keep(table: JobTable, job: JobRecord, why: str) -> None:
    """Have the job wait. Unless a scheduler may have some of it, it gives up its place among active jobs."""
    if job.admitted and job.phase is Phase.READY and not job.may_exist:
        table.set_admitted(job, False)
    submissions.wait(table, job, why)


def let_go(table: JobTable, job: JobRecord, why: str) -> None:
    """The reason for the job's wait is gone, so the services take it up again."""
    if job.message == why:
        table.set_message(job, None)
    table.hand_off(job)
