"""Ending attempts, allocations, tasks and jobs, each of which may end the next."""

from collections.abc import Collection

from msgspec.structs import replace

from broker.jobs.model import Allocation, JobRecord, Outcome, Progress, Task
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.jobs.transitions import STARTED_STATES, UNSENT_STATES
from broker.messages.states import FINAL_STATES, Reason, State


def end(table: JobTable, job: JobRecord, run: Progress, outcome: Outcome) -> None:
    """End a job or a task for good.

    An array ends with its last task. If the array is ended first, its unfinished tasks get the same outcome.
    """
    tasks = table.tasks.get(job.pk, {}).values()
    if outcome.state is State.REJECTED and run is job and any(task.latest for task in tasks):
        # The array has run before and is now rejected, as when no cluster can take its retry. It is too late
        # for `rejected`, so each task ends by its last attempt, or fails if it has had none.
        for one in table.unended(job):
            end(table, job, one, outcome if one.latest else _unlaunched(outcome))
        return
    if outcome.state is State.REJECTED and run.latest and run.latest.outcome:
        # It has run, so what counts is how that ended.
        outcome = remarked(run.latest.outcome, f"its retry was refused: {outcome.message}")
    elif outcome.state is State.REJECTED and run.state not in UNSENT_STATES:
        # The scheduler took an earlier submission, which a restore could not trace.
        outcome = _unlaunched(outcome)
    if run is not job:
        _end_task(table, job, run, outcome)
        end_array_if_over(table, job)
        return
    job.outcome = outcome
    for task in tasks:
        if task.outcome is None:
            _end_task(table, job, task, outcome)
    end_attempt(table, job, job, outcome)
    close_allocations(table, job)
    # A job that was requeued has run and may have outputs, although it is not running now.
    collectable = job.has_outputs and job.paths and job.state is not State.STAGING
    if collectable and (job.state in STARTED_STATES or any(one.started for one in table.runs(job))):
        table.set_phase(job, Phase.COLLECTING)
        table.move(job, job, State.COLLECTING)
        return
    in_spool = job.paths or any(one.phase is Phase.CLOSING for one in job.allocations)
    table.set_phase(job, Phase.CLOSING if in_spool else Phase.DONE)
    table.move(job, job, outcome.state, outcome.message)
    if not in_spool:
        table.announce_usage(job)  # It may have run at a site that it has left.


def _unlaunched(rejection: Outcome) -> Outcome:
    """What a rejection becomes for a job that a scheduler has had, which can no longer be `rejected`."""
    return Outcome(State.FAILED, reason=Reason.LAUNCH_FAILURE, message=rejection.message)


def remarked(outcome: Outcome, remark: str) -> Outcome:
    """The outcome with a remark added to its message."""
    return replace(outcome, message=f"{outcome.message}; {remark}" if outcome.message else remark)


def _end_task(table: JobTable, job: JobRecord, task: Progress, outcome: Outcome) -> None:
    task.outcome = outcome
    end_attempt(table, job, task, outcome)
    table.move(job, task, outcome.state, outcome.message)


def end_array_if_over(table: JobTable, job: JobRecord) -> None:
    if job.counts and FINAL_STATES.issuperset(job.counts) and job.pk in table.tasks:
        end(table, job, job, array_outcome(job, table.tasks[job.pk].values()))


def end_attempt(table: JobTable, job: JobRecord, run: Progress, outcome: Outcome) -> None:
    """End the live attempt of a job or a task, if it has one. An allocation closes with its last attempt.

    The job or task itself goes on. Unless it is ended too, it can be sent again in a new allocation.
    """
    attempt = run.latest
    if attempt is None or attempt.outcome:
        return
    attempt.outcome = outcome
    table.touch(job, run)
    if table.attempt_ended(run, attempt):
        owner, allocation = table.allocations.get(attempt.allocation, (None, None))
        if owner is job and allocation:
            close_allocation(table, job, allocation)


def close_allocation(table: JobTable, job: JobRecord, allocation: Allocation) -> None:
    """End an open allocation. If it never reached the spool, it needs no finalizer and is DONE at once."""
    if allocation.open:
        allocation.closed_at = table.clock()
        if allocation.share:
            allocation.gone = allocation.measured = True  # The scheduler never had it.
        in_spool = job.paths or allocation.native_id
        table.set_allocation_phase(job, allocation, Phase.CLOSING if in_spool else Phase.DONE)


def close_allocations(table: JobTable, job: JobRecord) -> None:
    for allocation in job.allocations:
        close_allocation(table, job, allocation)


def abandon(table: JobTable, job: JobRecord, allocation: Allocation, outcome: Outcome) -> None:
    """End what an allocation was to run, now that it is certain never to start."""
    tasks = table.tasks.get(job.pk)
    others = any(one.may_exist for one in job.allocations if one is not allocation)
    if not tasks or (job.cancelling and not others):
        end(table, job, job, outcome)
        return
    unlaunched = outcome
    if outcome.state is State.REJECTED:
        # The scheduler has taken other tasks of this array, so it is too late for `rejected`.
        unlaunched = _unlaunched(outcome)
    carried = [run for run, _ in table.live_attempts(job, allocation)]
    for task in (*carried, *(tasks[index] for index in allocation.indexes)):
        if task.outcome is None:
            end(table, job, task, outcome if task.latest and task.latest.outcome else unlaunched)
    close_allocation(table, job, allocation)


def array_outcome(job: JobRecord, tasks: Collection[Task]) -> Outcome:
    """How an array ended, once all its tasks have."""
    for state in (State.CANCELLED,) * job.cancelling + (State.FAILED, State.LOST, State.CANCELLED):
        ended = [task for task in tasks if task.state is state]
        if ended and (first := ended[0].outcome):
            message = f"{len(ended)} of {len(tasks)} tasks {state}, first task {ended[0].index}"
            message = f"{message}: {first.message}" if first.message else message
            return replace(first, message=message, result=None, result_error=None)
    return Outcome(State.COMPLETED, 0)
