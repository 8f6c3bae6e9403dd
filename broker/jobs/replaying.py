"""Rebuilding jobs from the journal, the RabbitMQ stream that has a copy of every announced change of state.

After the database has gone back in time, what was announced stands, whatever else is found later.
"""

import re

import msgspec

from broker.jobs import allocations, restoring, retries
from broker.jobs.model import PLANNER, UID_LENGTH, Allocation, Attempt, JobRecord, Outcome, Policy, Progress
from broker.jobs.phases import Phase
from broker.jobs.transitions import PENDING_STATES, STARTED_STATES, UNSENT_STATES
from broker.messages.events import JobState, TaskState
from broker.messages.job import Changes
from broker.messages.states import State

_EVENT_KEY = re.compile(rf"([0-9a-f]{{{UID_LENGTH}}})(?:\.\d+)?-\d+")


def uid_in(event_key: str) -> str:
    match = _EVENT_KEY.fullmatch(event_key)
    return match[1] if match else ""


def job_of_event(event: JobState | TaskState, uid: str, has_outputs: bool) -> JobRecord:
    """A job that only the journal knows."""
    return JobRecord(
        uid=uid,
        tenant=event.tenant,
        job_id=event.job_id,
        labels=event.labels,
        accepted_at=event.time.timestamp(),
        has_outputs=has_outputs,
        state=State.ACCEPTED,
        phase=Phase.RESTORED,
        site=PLANNER,
    )


def replay(job: JobRecord, run: Progress, event: JobState | TaskState, site: str) -> None:
    """Put the job or task where the event says that it stood, and set the job aside."""
    if event.seq > run.seq:
        _step_back(job, run, event)
    run.state, run.seq, run.previous, run.attempt = event.state, event.seq, event.previous, event.attempt
    run.time, run.message, run.outcome = event.time.timestamp(), event.message, None
    if event.state.final:
        result = None if event.result is None else msgspec.json.encode(event.result).decode()
        ending = event.state, event.exit_code, event.signal, event.reason, event.message
        run.outcome = Outcome(*ending, result, event.result_error)
    job.phase, job.site, job.cluster = Phase.RESTORED, site, event.cluster
    job.admitted &= not job.state.final
    if isinstance(event, JobState):
        job.placement, job.counts, job.outputs = event.placement, event.tasks, event.outputs or job.outputs
        if event.tasks:
            job.array_usage = event.usage
        # If the job has to be sent again, it must be held or not as it last was.
        if event.state in (State.HELD, State.QUEUED, State.RUNNING):
            job.hold = event.state is State.HELD
    if run.cause and event.state in UNSENT_STATES:
        return  # The event's native id is that of the attempt that failed.
    if isinstance(event, TaskState) and not event.native_id:
        return  # A task that is in no allocation says nothing about those of its array.
    allocation = _allocation(job, event.native_id)
    if allocation is None or (isinstance(event, JobState) and event.tasks):
        return  # An array has no attempts of its own.
    # In a pool, an attempt has no native id until it runs.
    taken = event.state in (State.QUEUED, State.HELD, State.RUNNING)
    if not run.latest or (run.latest.outcome and run.cause and taken):
        run.attempts += (Attempt(allocation=allocation.uid, number=event.attempt, cluster=event.cluster),)
    attempt = run.attempts[-1]
    if attempt.outcome and run.cause and event.attempt >= attempt.number + max(1, attempt.start):
        return  # It ended while it waited for its retry.
    attempt.outcome, attempt.native_id = run.outcome, event.native_id
    if len(run.attempts) == 1:  # An event's usage is that of all attempts together.
        attempt.usage = event.usage
    start = event.attempt - attempt.number + 1
    if event.state is State.RUNNING and attempt.start < start:
        # The start time is left unknown. The event may be much later than the start, and `identity.py` would
        # then accept another job that had been given the same native id in between.
        attempt.start, attempt.started_at, attempt.exit = start, None, None
    elif event.state is State.QUEUED and event.previous in STARTED_STATES:
        attempt.requeued, attempt.exit = attempt.start, None


def _step_back(job: JobRecord, run: Progress, event: JobState | TaskState) -> None:
    """Follow a retry or a move, if the event shows one. The folders tell the rest, in `resuming.py`."""
    waits = event.state is State.WAITING
    if waits and event.attempt > run.attempt:
        run.cause = Outcome(State.FAILED, event.exit_code, event.signal, event.reason, event.message)
        retries.take_raised(job, run, event.raised)
        if event.previous is State.STAGING:
            job.policy = job.policy or Policy()
            job.policy.staging_retries += 1
        elif run.latest:
            run.latest.outcome = run.cause
            if run is job and job.allocations[-1].native_id:
                job.allocations += (Allocation(uid=allocations.uid_for(job.uid, len(job.allocations) + 1)),)
        return
    moved = waits and event.previous in PENDING_STATES
    if moved:
        run.attempts, run.cause = tuple(one for one in run.attempts if one.start or one.outcome), None
    if isinstance(event, JobState) and (moved or job.cluster not in (None, event.cluster)):
        if used := max((n for n, one in enumerate(job.allocations, 1) if one.native_id), default=0):
            job.allocations = tuple(restoring.after_leaving(job, used))
        job.staged = False
        if event.cluster and not event.placement:
            job.changes += (Changes(cluster=event.cluster),)


def _allocation(job: JobRecord, native_id: str | None) -> Allocation | None:
    """The allocation that an event names. An id that the job does not have replaces that of its latest one.

    Of an array with several allocations that may be the wrong one, which its folders then put right.
    """
    if native_id and (not job.allocations or job.allocations[-1].left):
        job.allocations += (Allocation(uid=allocations.uid_for(job.uid, len(job.allocations) + 1)),)
    here = [one for one in job.allocations if not one.left]
    if not here:
        return None
    allocation = next((one for one in reversed(here) if one.native_id == native_id), here[-1])
    allocation.native_id = native_id
    return allocation if native_id else None
