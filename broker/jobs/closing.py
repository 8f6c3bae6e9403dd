"""What is left to do once an allocation or a job has ended: learning its usage, and marking it DONE."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from broker.jobs import endings, usage
from broker.jobs.model import Allocation, JobRecord, Owned, Task
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.records import Usage

# Accounting that has not told an allocation's usage so many seconds after its end never will.
USAGE_TIMEOUT = 600


def awaits_usage(table: JobTable, job: JobRecord, allocation: Allocation) -> bool:
    if job.measured or allocation.measured:
        return False
    return any(attempt.start and not attempt.usage for _, attempt in table.all_attempts(job, allocation))


def apply_usage(
    table: JobTable, job: JobRecord, allocation: Allocation, told: Callable[[int | None], Usage | None] | None
) -> None:
    """Apply accounting's answer. `told` looks up a native index, and is None if there is no accounting."""
    for run, attempt in table.all_attempts(job, allocation):
        numbering = allocation.numbering
        index = numbering.native(run.index) if numbering and isinstance(run, Task) else None
        if told and attempt.start and (found := told(index)):
            attempt.usage = found
            table.touch(job, run)
    if told is None or _usage_overdue(table, job, allocation):
        allocation.measured = True
        table.touch(job)
    table.hand_off(job, allocation)


def _usage_overdue(table: JobTable, job: JobRecord, allocation: Allocation) -> bool:
    return table.clock() > max(allocation.closed_at or 0, job.time) + USAGE_TIMEOUT


def usage_timeout_steps(table: JobTable, unmeasured: Iterable[Owned]) -> Iterator[None]:
    """Accounting has failed. Stop waiting for the usage of the allocations that have waited long enough."""
    for job, allocation in unmeasured:
        if awaits_usage(table, job, allocation) and _usage_overdue(table, job, allocation):
            apply_usage(table, job, allocation, None)
        yield


def announce_usage(table: JobTable, job: JobRecord) -> None:
    """Announce what a finished job has used, once accounting has been heard on all its allocations."""
    if job.phase is not Phase.CLOSING or job.measured:
        return
    if any(awaits_usage(table, job, one) for one in job.allocations if one.phase is Phase.CLOSING):
        return
    attempts = [attempt for run in table.runs(job) for attempt in run.attempts if attempt.start]
    if not attempts:
        return
    if job.counts and (known := [attempt.usage for attempt in attempts if attempt.usage]):
        job.array_usage = usage.total(known)
    job.measured = True
    table.touch(job)
    table.announce_usage(job)


def can_let_go(table: JobTable, job: JobRecord, allocation: Allocation) -> bool:
    """Whether a closed allocation has left the scheduler, and no submission of it can still arrive there."""
    never_taken = allocation.native_id is None and allocation.unconfirmed_until is None
    in_flight = table.clock() < (allocation.unconfirmed_until or 0)
    return (allocation.gone or never_taken) and not in_flight and not awaits_usage(table, job, allocation)


def let_go(table: JobTable, job: JobRecord) -> None:
    """Nothing more is to be done for this finished job, or for any of its allocations."""
    table.set_phase(job, Phase.DONE)
    endings.close_allocations(table, job)
    for allocation in job.allocations:
        if allocation.phase is not Phase.DONE:
            table.set_allocation_phase(job, allocation, Phase.DONE)


def without_details(job: JobRecord) -> JobRecord:
    """What stays of a job after retention, so that a repeat of its request still gets its final state."""
    kept = (
        "state", "seq", "previous", "time", "attempt", "outcome", "uid", "tenant", "job_id", "accepted_at",
        "phase", "site", "cluster", "policy",
    )  # fmt: skip
    bare = JobRecord(**{name: getattr(job, name) for name in kept})
    bare.outcome = job.outcome and replace(job.outcome, result=None, result_error=None)
    if last := job.allocation_of(job):
        bare.allocations = (Allocation(uid=last.uid, phase=Phase.DONE, native_id=job.shown_id(job)),)
    return bare
