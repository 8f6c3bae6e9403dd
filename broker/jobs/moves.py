"""Moving a job that has not started to another cluster, under the same id.

The broker takes the run lock of each allocation that the old scheduler may have. If it gets them all, the job
can never start there, and leaves at once. The old site's polls then remove it from the scheduler, as they do
any job that may not run. If the job's wrapper took a lock first, the job stays.
"""

from collections.abc import Mapping

from broker.jobs import allocations, views
from broker.jobs.evidence import RunLock
from broker.jobs.model import BROKER, PLANNER, WITHDRAWN, Allocation, JobRecord, Move
from broker.jobs.phases import OPEN_PHASES, Phase
from broker.jobs.table import JobTable
from broker.jobs.transitions import STARTED_STATES
from broker.messages.events import JobUpdated
from broker.messages.job import Changes
from broker.messages.states import Code, Refusal, State


def is_move(job: JobRecord, changes: Changes) -> bool:
    return changes.cluster not in (None, job.cluster)


def placed_by_broker(job: JobRecord) -> bool:
    """Whether the broker chose the job's cluster, and no update has named one since."""
    return job.placement is not None and not any(changes.cluster for changes in job.changes)


def has_started(job: JobRecord) -> bool:
    """Whether it is too late to move the job.

    A failed attempt does not count, so a job that waits for its retry can still move. An array that has a
    failed task cannot.
    """
    locked = any(one.lock_holder not in (None, BROKER) for one in job.open_allocations)
    return locked or job.state in STARTED_STATES or bool((job.counts or {}).get(State.FAILED))


def check(job: JobRecord) -> None:
    if has_started(job):
        raise Refusal(Code.CONFLICT, f"the job has started on {job.cluster}, so it can no longer move")


def may_move_by_itself(job: JobRecord) -> bool:
    """Whether `max_queue_time` applies. A retry stays near its files unless it may go `elsewhere`."""
    if not placed_by_broker(job) or job.moving or job.cancelling or job.hold or has_started(job):
        return False
    if job.awaits_retry or (job.started and not (job.retry and job.retry.elsewhere)):
        return False
    return job.phase is Phase.READY or (job.phase is Phase.LIVE and job.state is State.QUEUED)


def begin(table: JobTable, job: JobRecord, move: Move) -> None:
    """Nothing more of the job is sent from now on. This must be committed before any lock is taken."""
    job.moving = move
    table.touch(job)
    if job.phase is not Phase.PLANNING:  # The planner would take it for a job that has just arrived.
        table.hand_off(job)


def locks_wanted(job: JobRecord) -> dict[str, str | None]:
    """For each run lock that the move depends on, who is to have it, or None to only look at it."""
    sent = [one for one in job.open_allocations if one.may_exist]
    if not has_started(job):
        return {one.uid: WITHDRAWN for one in sent}
    # An earlier call, whose answer was lost, may have locked the pieces of an array that had not started.
    return {one.uid: None for one in sent if job.counts and not (one.lock_holder or one.share)}


def is_fed(table: JobTable, job: JobRecord) -> bool:
    """Whether a pool's runner may have some of the job. The pool must take that back before the job moves."""
    return any(attempt.runner for one in job.pooled for _, attempt in table.live_attempts(job, one))


def apply_locks(table: JobTable, job: JobRecord, locks: Mapping[str, RunLock]) -> None:
    for allocation in job.open_allocations:
        if lock := locks.get(allocation.uid):
            allocations.apply_lock(table, job, allocation, lock)
            if allocation.lock_holder == BROKER and not job.cancelling:
                give_up_allocation(table, job, allocation)


def give_up_allocation(table: JobTable, job: JobRecord, allocation: Allocation) -> None:
    """Close an allocation whose run lock the broker has taken for a move.

    Nothing in it has begun or ever will, so its attempts are removed, and its job or tasks can be sent again.
    """
    for run, attempt in table.live_attempts(job, allocation):
        table.forget_attempt(job, run, attempt)
        if run.cancelling:
            table.hand_off_cancel(job)
    allocation.closed_at = table.clock()
    table.set_allocation_phase(job, allocation, Phase.DONE)


def settle(table: JobTable, job: JobRecord) -> None:
    """Complete the move, or call it off, if the time for either has come."""
    move = job.moving
    if move is None:
        return
    if job.outcome or job.cancelling or has_started(job):
        job.moving = None  # A request for the move is now applied again, and refused.
        table.touch(job)
        table.hand_off(job)
        if job.cancelling and not job.outcome:
            table.hand_off_cancel(job)
    elif not job.may_exist and not job.awaits_retry:
        _complete(table, job, move)


def _complete(table: JobTable, job: JobRecord, move: Move) -> None:
    old, changes = job.cluster, move.changes
    if job.state not in (State.ACCEPTED, State.WAITING):
        job.cause = None
    if job.phase is Phase.PLANNING:
        job.cluster = changes.cluster
        table.touch(job)
    else:
        leave(table, job, changes.cluster, move.placement or f"moving from {old} to {changes.cluster}")
    job.moving = None
    if move.control is None:
        job.placement, job.placed_queue = move.placement, changes.queue
        return
    job.changes += (changes,)
    table.changes.controls_done.append(move.control)
    event = JobUpdated(changes=changes, request_id=move.request_id, **views.about(job, table.clock()))
    table.announce(event, job, move.traceparent)


def leave(table: JobTable, job: JobRecord, cluster: str | None, why: str | None) -> None:
    """Give a job that cannot start here to the planner, which sends it to `cluster` or else chooses one."""
    assert not job.may_exist and job.phase in (*OPEN_PHASES, Phase.STAGING)
    job.cluster = cluster
    allocations.reset(table, job)
    for run in (*table.unended(job), job):
        table.move(job, run, State.WAITING, why)
    table.hand_over(job, PLANNER)
