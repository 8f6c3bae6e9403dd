"""Which jobs go to a pool, and the records of pools' allocations."""

from broker.config import Cluster, Site
from broker.jobs.model import IN_POOL, INTERNAL, Allocation, JobRecord, Policy, RunnerState, Share
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.records import Record
from broker.messages.states import State


def is_for_pools(job: JobRecord, settings: Cluster) -> bool:
    """Whether what is left to send of the job goes to the pools' intake rather than to the submitter.

    A job that names no pool goes there too if some pool has `take_jobs_under`. If the job then suits no
    such pool, `decline` passes it on to the submitter.
    """
    if job.pool:
        return True
    if job.internal or (job.policy and job.policy.unpooled):
        return False
    sent = [one for one in job.allocations if one.may_exist and not one.left]
    if sent:
        return sent[-1].share is not None
    return any(pool.take_jobs_under for pool in settings.pools.values())


def pool_so_far(job: JobRecord, allocation: Allocation) -> str | None:
    """The pool that the allocation must go to, if any. An array's tasks stay together."""
    if allocation.share and allocation.phase is Phase.SENDING:
        return allocation.share.pool
    shares = (one.share for one in reversed(job.allocations) if job.counts and not one.left)
    return job.pool or next((share.pool for share in shares if share), None)


def decline(table: JobTable, job: JobRecord) -> None:
    """No pool's `take_jobs_under` applies to the job, so it goes to the scheduler."""
    job.policy = job.policy or Policy()
    job.policy.unpooled = True
    for allocation in job.open_allocations:
        allocation.share = None
    table.touch(job)
    table.hand_off(job)


def set_share(allocation: Allocation, share: Share, max_running: int | None) -> None:
    """This is stored with the submission that has just been opened."""
    allocation.record = record_of(share)
    allocation.share, allocation.max_running, allocation.scope = share, max_running, IN_POOL


def record_of(share: Share, host: Record | None = None) -> Record:
    """What a job's status shows in place of the scheduler's record. `host` is that of its allocation."""
    host = host or Record()
    return Record(
        queue=host.queue,
        account=host.account,
        qos=host.qos,
        nodes=host.nodes,
        node_count=1,
        cpus=share.cpus,
        gpus=share.gpus or None,
        memory_bytes=share.memory or None,
        walltime_seconds=share.walltime,
    )


def new_allocation(uid: str, site: Site, now: float, size: Share | None) -> JobRecord:
    """The record of a pool's allocation. With no `size`, it is one that a restored database has lost."""
    return JobRecord(
        uid=uid,
        tenant=INTERNAL,
        job_id=uid,
        accepted_at=now,
        time=now,
        seq=1,
        state=State.ACCEPTED,
        phase=Phase.READY if size else Phase.RETURNED,
        site=site.name,
        cluster=site.cluster,
        policy=Policy(runner=RunnerState(size)) if size else None,
    )
