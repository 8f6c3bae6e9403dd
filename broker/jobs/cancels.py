"""The rules for cancels. Every cancel comes in through `request`, and the site's canceller carries it out.

An allocation that has not started is cancelled by taking its run lock, after which it cannot run. The
scheduler is told to cancel it too. If it has started, or only some of its tasks are cancelled, the scheduler
must stop the work, and a poll must then show that it has ended. For a job in a pool, `pools/progress.py`
takes the canceller's place.
"""

from collections.abc import Iterable, Iterator

from broker.jobs import allocations, endings, submissions
from broker.jobs.model import BROKER, Allocation, JobRecord, Outcome, Owned, Task
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.states import Code, Refusal, State

CANCELLED = Outcome(State.CANCELLED, message="cancelled on request before it started")


def check_indexes(chosen: Iterable[int], tasks: Iterable[int] | None) -> None:
    if unknown := set(chosen).difference(tasks or ()):
        raise Refusal(Code.INVALID, f"`indexes`: the job has no task {min(unknown)}")


def request(table: JobTable, job: JobRecord, indexes: list[int] | None, traceparent: str | None) -> None:
    """Cancel a job, or these tasks of it. A job that no scheduler can have ends at once. Raises a Refusal."""
    if job.outcome:
        if job.phase is Phase.COLLECTING and job.retry and indexes is None:
            job.cancelling = True  # Its outcome stands, but a fault in its outputs must not start a retry.
            table.touch(job)
        return
    asked = (State.CANCELLED, traceparent) if traceparent else None
    if indexes is None:
        job.cancelling, job.asked = True, job.asked if job.cancelling else asked
        end_unsent(table, job)
    elif job.phase is not Phase.LIVE and not job.counts:
        job.dropped = tuple(sorted({*job.dropped, *indexes}))
    else:
        tasks = table.tasks.get(job.pk, {})
        check_indexes(indexes, tasks.keys())
        for index in indexes:
            if tasks[index].outcome is None:
                tasks[index].cancelling, tasks[index].asked = True, asked
                table.touch(job, tasks[index])
    table.touch(job)
    if job.outcome is None:
        table.hand_off_cancel(job)


def end_unsent(table: JobTable, job: JobRecord) -> None:
    """End all that is being cancelled and that the scheduler cannot have."""
    if job.outcome:
        return
    if not job.counts:
        if job.cancelling and not any(allocation.may_exist for allocation in job.open_allocations):
            endings.end(table, job, job, CANCELLED)
        return
    for allocation in job.open_allocations:
        if job.cancelling and not allocation.may_exist:
            endings.close_allocation(table, job, allocation)
        elif allocation.retry_at is not None:
            # A task that waits for its retry ends at once, and does not wait for the delay.
            tasks = table.tasks[job.pk]
            allocation.indexes = tuple(index for index in allocation.indexes if not tasks[index].cancelling)
            if not allocation.indexes:
                endings.close_allocation(table, job, allocation)
    for task in allocations.unsent_tasks(table, job):
        if job.cancelling or task.cancelling:
            endings.end(table, job, task, CANCELLED)


def locks_wanted(cancelled: Iterable[Owned]) -> dict[str, str]:
    """The run locks that the broker must take, by uid, so that these allocations can never start."""
    return {
        allocation.uid: BROKER
        for job, allocation in cancelled
        if job.cancelling and allocation.lock_holder is None and allocation.may_exist
        if allocation.phase is not Phase.POOLED  # Each of its attempts has a lock of its own.
    }


def too_late_for_lock(cancelled: Iterable[Owned]) -> list[str]:
    """The uids of the allocations that have started, and that the scheduler has yet to be told to cancel."""
    return [
        one.uid
        for job, one in cancelled
        if job.cancelling and one.lock_holder not in (None, BROKER) and not one.cancel_taken
    ]


def targets(table: JobTable, job: JobRecord, allocation: Allocation) -> list[tuple[int | None, Task | None]]:
    """What the scheduler is to remove of the allocation: tasks with their native indexes, or all of it."""
    if allocation.phase is not Phase.LIVE:
        return []
    if job.cancelling:
        return [(None, None)]
    return [
        (allocation.numbering.native(run.index), run)
        for run, _ in table.live_attempts(job, allocation)
        if isinstance(run, Task) and run.cancelling and allocation.numbering
    ]


def taken(table: JobTable, job: JobRecord, allocation: Allocation, task: Task | None, native_id: str) -> bool:
    """Record that the scheduler has accepted a cancel.

    Returns whether the script may have started, in which case a poll must show that it has ended. A cancel
    that is out of date or already recorded gives False.
    """
    if native_id != allocation.native_id or not allocation.open:
        return False
    # While the scheduler was being asked, the task may have ended here, or been taken back for a move.
    cancelled = task.latest if task else allocation
    if cancelled is None or cancelled.cancel_taken or (task and job.allocation_of(task) is not allocation):
        return False
    cancelled.cancel_taken = True
    table.acted_on(allocation)
    table.touch(job, task)
    return allocation.lock_holder != BROKER


def unstarted_task_steps(table: JobTable, job: JobRecord) -> Iterator[None]:
    """End the tasks of a cancelled array that can no longer start, one in each step.

    The last is left for `end_if_unstarted` or `end_unsent`, which end the array with it.
    """
    if not (job.cancelling and job.counts):
        return
    barred = [one for one in job.open_allocations if one.lock_holder == BROKER]
    tasks = [run for one in barred for run, _ in table.live_attempts(job, one)]
    for task in [*tasks, *allocations.unsent_tasks(table, job)][:-1]:
        yield
        if task.outcome is None:
            endings.end(table, job, task, CANCELLED)


def end_if_unstarted(table: JobTable, job: JobRecord, allocation: Allocation, timeout: float) -> bool:
    """End the allocation of a cancelled job if it can no longer start.

    Returns True if this call ended it and the scheduler may still have it, so that a poll must remove it.
    """
    may_exist = allocation.may_exist
    if not job.cancelling or not allocation.open or (may_exist and allocation.lock_holder != BROKER):
        return False
    if allocation.phase is Phase.SENDING:
        submissions.set_unconfirmed(table, job, allocation, timeout)
    endings.abandon(table, job, allocation, CANCELLED)
    return may_exist and not allocation.cancel_taken
