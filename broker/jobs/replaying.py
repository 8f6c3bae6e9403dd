"""Rebuilding jobs from the journal, the RabbitMQ stream that has a copy of every announced change of state.

After the database has gone back in time, what was announced stands, whatever else is found later.
"""

import re

import msgspec

from broker.jobs.model import PLANNER, UID_LENGTH, Allocation, Attempt, JobRecord, Outcome, Progress
from broker.jobs.phases import Phase
from broker.jobs.transitions import STARTED_STATES
from broker.messages.events import JobState, TaskState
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
    run.state, run.seq, run.previous, run.attempt = event.state, event.seq, event.previous, event.attempt
    run.time, run.message, run.outcome = event.time.timestamp(), event.message, None
    if event.state.final:
        result = None if event.result is None else msgspec.json.encode(event.result).decode()
        ending = event.state, event.exit_code, event.signal, event.reason, event.message
        run.outcome = Outcome(*ending, result, event.result_error)
    job.phase, job.site, job.cluster = Phase.RESTORED, site, event.cluster
    job.admitted &= not job.state.final
    allocation = _allocation(job, event.native_id)
    if isinstance(event, JobState):
        job.placement, job.counts, job.outputs = event.placement, event.tasks, event.outputs or job.outputs
        if event.tasks:
            job.array_usage = event.usage
            return  # An array has no attempts of its own.
    if allocation is None:
        return
    if not run.latest or run.latest.allocation != allocation.uid:
        run.attempts += (Attempt(allocation=allocation.uid, cluster=event.cluster),)
    attempt = run.attempts[-1]
    attempt.outcome, attempt.usage = run.outcome, event.usage
    if event.state is State.RUNNING and attempt.start < event.attempt:
        # The event may be far later than the start, so its time would vouch for a job that took the id since.
        attempt.start, attempt.started_at, attempt.exit = event.attempt, None, None
    elif event.state is State.QUEUED and event.previous in STARTED_STATES:
        attempt.requeued, attempt.exit = attempt.start, None


def _allocation(job: JobRecord, native_id: str | None) -> Allocation | None:
    """The allocation that an event names. An id that the job does not have replaces that of its first one."""
    if native_id and not job.allocations:
        job.allocations = (Allocation(uid=job.uid),)
    if not job.allocations:
        return None
    allocation = next((one for one in job.allocations if one.native_id == native_id), job.allocations[0])
    allocation.native_id = native_id
    return allocation if native_id else None
