"""Running a job or a task again after a failure that its `retry` names.

A retry is a step back to `waiting`, and a new allocation that has `retry_at` set. That allocation is not sent
until the site's retrier has made sure that the failed attempt can neither start again nor still be running.
"""

from collections.abc import Callable, Sequence

from broker.jobs import allocations, endings, moves
from broker.jobs.evidence import SchedulerRow
from broker.jobs.model import Allocation, Attempt, JobRecord, Outcome, Progress, Task
from broker.jobs.phases import Phase
from broker.jobs.raising import CannotRaise
from broker.jobs.table import JobTable
from broker.messages import units
from broker.messages.job import Changes, Resources
from broker.messages.retry import Retry
from broker.messages.states import FINAL_STATES, Reason, State

# Returns more of the resource that a run has exhausted, or None if it needs no more. Raises CannotRaise.
Raiser = Callable[[JobRecord, Progress, Outcome], Resources | None]

_BY_DEFAULT = (Reason.NODE_FAILURE, Reason.PREEMPTED)
# Doubling takes a delay no further than so many seconds.
_LONGEST_DELAY = 3600
# Tasks that fail within so many seconds of each other are retried in one allocation, up to so many.
_GATHERING, _MOST_TASKS = 2, 2000


def covers(retry: Retry, outcome: Outcome) -> bool:
    """Only a failure is ever retried. A `lost` job may still be running, and a cancel is final."""
    if outcome.state is not State.FAILED:
        return False
    if outcome.reason == Reason.EXIT_CODE and outcome.exit_code in retry.exit_codes:
        return True
    return outcome.reason in (retry.on if retry.on or retry.exit_codes else _BY_DEFAULT)


def delay(retry: Retry, number: int) -> float:
    """How many seconds to wait before a retry, counted from 1."""
    first = units.parse_duration(retry.delay) if retry.delay else 0
    return float(min(first * 2 ** (number - 1), max(first, _LONGEST_DELAY)))


def end_or_retry(
    table: JobTable, job: JobRecord, run: Progress, outcome: Outcome, raiser: Raiser | None = None
) -> None:
    """The latest attempt of a job or a task has ended, or the job's inputs could not be staged."""
    if final := retry_if_asked(table, job, run, outcome, raiser):
        endings.end(table, job, run, final)


def retry_if_asked(
    table: JobTable, job: JobRecord, run: Progress, outcome: Outcome, raiser: Raiser | None = None
) -> Outcome | None:
    """Begin a retry and return None, or else return the outcome to end with."""
    policy, retry = job.policy, job.retry
    if not policy or not retry or not covers(retry, outcome) or job.cancelling or run.cancelling:
        return outcome
    staging = job.phase is Phase.STAGING
    number = len(run.attempts) + (policy.staging_retries + staging if run is job else 0)
    if number > retry.max:
        spent = "its one retry" if retry.max == 1 else f"all {retry.max} retries"
        return endings.remarked(outcome, f"it has had {spent}") if retry.max else outcome
    try:
        more = raiser(job, run, outcome) if raiser else None
    except CannotRaise as obstacle:
        return endings.remarked(outcome, f"not retried: {obstacle}")
    policy.staging_retries += staging
    seconds = delay(retry, number)
    take_raised(job, run, more)
    run.attempt += 1
    run.cause = outcome
    if not (job.counts or {}).get(State.FAILED):
        job.stderr_tail = None
    if job.phase is Phase.COLLECTING:
        job.outcome = job.outputs = None
        job.attempts[-1].outcome = outcome
    # A job that has run must have been released, perhaps outside the broker, so its retry is not sent held.
    # The hold stays if the job failed in staging, or if it is an array whose other tasks are being held.
    job.hold = job.hold if staging else bool(job.hold and job.counts)
    schedule(table, job, run, seconds)
    endings.end_attempt(table, job, run, outcome)
    if job.phase in (Phase.STAGING, Phase.COLLECTING):
        table.set_phase(job, Phase.READY)
    table.move(job, run, State.WAITING, _why(outcome, number, retry.max, more, seconds))
    return None


def _why(outcome: Outcome, number: int, most: int, more: Resources | None, seconds: float) -> str:
    text = f"{outcome.message or outcome.reason}; retry {number} of {most}"
    if more:
        text += f" with {more.memory} of memory" if more.memory else f" with a time limit of {more.walltime}"
    return f"{text}, in {seconds:g} s" if seconds else text


def take_raised(job: JobRecord, run: Progress, more: Resources | None) -> None:
    """A job's raised resources count as an update. A task's are its own, and leave its siblings alone."""
    if more:
        run.raised = more.over(run.raised) if run.raised else more
        if run is job:
            job.changes += (Changes(resources=more),)


def schedule(table: JobTable, job: JobRecord, run: Progress, seconds: float) -> None:
    """Have the run sent again, no sooner than so many seconds from now."""
    due = table.clock() + seconds
    if not isinstance(run, Task):
        unsent = next((one for one in job.allocations if one.phase is Phase.READY), None)
        allocation = unsent or allocations.add(table, job)
        allocation.retry_at = due
        table.hand_off(job, allocation)
        return
    tasks = table.tasks[job.pk]
    for allocation in reversed(job.allocations):
        if allocation.open and allocation.retry_at is not None and allocation.retry_at >= due:
            other = tasks[allocation.indexes[0]]
            if (other.attempt, other.raised) == (run.attempt, run.raised) and len(
                allocation.indexes
            ) < _MOST_TASKS:
                allocation.indexes += (run.index,)
                table.touch(job)
                return
    # The more allocations an array has, the longer each gathers tasks, so that their number stays small.
    gathering = max(_GATHERING, seconds / 4, len(job.allocations) - 5)
    allocations.add(table, job, [run.index]).retry_at = due + gathering


def failed_attempts(table: JobTable, job: JobRecord, retry: Allocation) -> list[tuple[Progress, Attempt]]:
    """The failed attempts at this site that must be over before this retry may be sent."""
    runs: list[Progress] = [table.tasks[job.pk][index] for index in retry.indexes]
    here = {one.uid for one in job.allocations if not one.left}
    return [(run, run.latest) for run in runs or [job] if run.latest and run.latest.allocation in here]


def unfinished_indexes(allocation: Allocation, rows: Sequence[SchedulerRow]) -> set[int | None]:
    """What the scheduler may still run of an allocation. None stands for all of it."""
    numbering = allocation.numbering
    return {
        numbering.index(native) if numbering else None
        for row in rows
        if not row.over
        for native in row.indexes or (None,)
    }


def goes_elsewhere(job: JobRecord) -> bool:
    """Whether the job is to be placed again.

    An array is at one site at a time, with one working directory. So it leaves only if the scheduler has none
    of its tasks, and none has left its results here.
    """
    if not (job.retry and job.retry.elsewhere and moves.placed_by_broker(job)):
        return False
    in_scheduler = any(one.may_exist for one in job.open_allocations)
    return not job.counts or (not in_scheduler and FINAL_STATES.isdisjoint(job.counts))


def is_due(job: JobRecord, retry: Allocation, now: float) -> bool:
    """Whether the retrier should now take up this retry.

    If the job is to leave the site, it first waits until the finalizer is done with the failed attempt and
    has its usage.
    """
    if job.moving or goes_elsewhere(job):
        if any(one.phase is Phase.CLOSING for one in job.allocations):
            return False
        if job.moving:
            return True
    return now >= (retry.retry_at or 0)


def release(table: JobTable, job: JobRecord, retry: Allocation) -> None:
    """The failed attempts are over for good, so the retry may be sent."""
    retry.retry_at, retry.indexes = None, tuple(sorted(retry.indexes))
    table.touch(job)
    if goes_elsewhere(job) and not (job.moving or job.may_exist or job.awaits_retry):
        assert job.policy
        job.policy.failed_on = job.cluster
        moves.leave(table, job, None, job.message)
    else:
        table.hand_off(job)


def as_sent(table: JobTable, job: JobRecord, allocation: Allocation) -> tuple[int, Resources | None]:
    """The attempt number that an unsent allocation will have, and any resources raised for its tasks."""
    tasks = table.tasks.get(job.pk)
    task = tasks[allocation.indexes[0]] if tasks and allocation.indexes else None
    return (task.attempt, task.raised) if task else (job.attempt, None)


def logs_renamed(table: JobTable, job: JobRecord, run: Progress, attempt: Attempt) -> None:
    attempt.logs_renamed = True
    table.touch(job, run)
